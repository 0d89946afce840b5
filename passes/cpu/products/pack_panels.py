"""The `pack-panels` pass."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Space, Tensor, dense_strides
from npucc.dialects.tile import Statement, TileKernel, TileOp, filling, replace_ops
from npucc.passes.analysis.roles import packed_width, product_of, with_value
from npucc.passes.base import TilePass
from npucc.passes.cpu.products.panels import PanelMaker, Panels, factors_of


@dataclass(frozen=True)
class PackPanels(TilePass):
    """Copies a block of a product's right operand into the scratchpad, just before its use.

        contract %y[d0, d1] <9x32> over 8 {        map %p[d0, d1, d2] <2x8x16> {
          %x[d0, d2], %w[d1, d2] }            ->     %w[16 * d0 + d2, d1] }
                                                   contract %y[d0, d1] <9x32> over 8 {
                                                     %x[d0, d2], %p[d1 floordiv 16, d2, d1 mod 16] }

    Nothing is kept between calls, so a weight that has changed is seen. For a unit of floats,
    levels are dequantized as they are copied.
    """

    target: Target

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        return replace_ops(kernel.body, self._packed)

    def _packed(self, op: TileOp) -> list[TileOp]:
        if (found := product_of(op, self.target)) is None or packed_width(*found):
            return [op]
        roles, unit = found
        maker, copies = PanelMaker(roles, unit, op.where, roles.depth, op.depth), list[TileOp]()

        def packed(value: Scalar, panels: Panels, dtype: DType) -> TileOp:
            copy = Tensor(panels.shape, dtype, dense_strides(panels.shape), space=Space.SCRATCH)
            fill = filling(copy, panels.value, op.depth, panels.where)
            copies.append(replace(fill, origins=op.origins))
            return with_value(op, value, panels.read(copy))

        for access in factors_of(op, roles) if op.is_scaled else ():
            op = packed(scalar.load(access), maker.of_factor(access), access.tensor.dtype.compute)
        value, dtype = scalar.load(roles.right), roles.right.tensor.dtype
        if unit.k == 1:
            value, dtype = roles.factors[1], op.result.dtype
        op = packed(value, maker.of_operand(value), dtype)
        return [*copies, op]
