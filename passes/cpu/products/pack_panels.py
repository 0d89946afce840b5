"""The `pack-panels` pass."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor, dense_strides
from npucc.dialects.tile import Statement, TileKernel, TileOp, filling, replace_ops
from npucc.passes.analysis.roles import packed_width, product_of, with_operand
from npucc.passes.base import TilePass
from npucc.passes.cpu.products.panels import panels_of


@dataclass(frozen=True)
class PackPanels(TilePass):
    """Copies a block of a product's right operand into the scratchpad, just before its use.

        contract %y[d0, d1] <9x32> over 8 {        map %p[d0, d1, d2] <2x8x16> {
          %x[d0, d2], %w[d1, d2] }            ->     %w[16 * d0 + d2, d1] }
                                                   contract %y[d0, d1] <9x32> over 8 {
                                                     %x[d0, d2], %p[d1 floordiv 16, d2, d1 mod 16] }

    Nothing is kept between calls, so a weight that has changed is seen.
    """

    target: Target

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        return replace_ops(kernel.body, self._packed)

    def _packed(self, op: TileOp) -> list[TileOp]:
        if (found := product_of(op, self.target)) is None or packed_width(*found):
            return [op]
        roles, unit = found
        panels = panels_of(roles, unit, op.where, roles.depth, op.depth)
        dtype = roles.right.tensor.dtype if unit.k > 1 else op.result.dtype
        packed = Tensor(panels.shape, dtype, dense_strides(panels.shape), space=Space.SCRATCH)
        return [
            replace(filling(packed, panels.value, op.depth, panels.where), origins=op.origins),
            with_operand(op, roles.right, Access(packed, panels.indices)),
        ]
