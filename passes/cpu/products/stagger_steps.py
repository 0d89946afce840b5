"""The `stagger-steps` pass."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.index import Index, axes_of, product
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor, dense_strides
from npucc.dialects.tile import Statement, TileKernel, TileOp, filling, replace_ops
from npucc.passes.analysis.roles import product_of, slowest_first, with_operand
from npucc.passes.base import TilePass
from npucc.passes.cpu.memory import LINE_BYTES

_CROWDED_BYTES = 2048  # lines that are a multiple of this apart fall in a few sets of every cache
_FEWEST_USES = 4  # register blocks that read each element
_FEWEST_STEPS = 64


@dataclass(frozen=True)
class StaggerSteps(TilePass):
    """Copies a block of a product's left operand whose steps of the depth would evict each other.

        contract %y[d0, d1] <32x64> over 256 {       map %c[d0, d1] <256x32> {
          %x[d2, d0], %w[d2, d1] }              ->     %x[d0, d1] }
                                                     contract ... { %c[d2, d0], %w[d2, d1] }
        with %x : 256x1024                           with %c : 256x48

    The gradient of a wide layer's weights is such a product. In the copy, steps are an odd number
    of cache lines apart.
    """

    target: Target

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        return replace_ops(kernel.body, self._staggered)

    def _staggered(self, op: TileOp) -> list[TileOp]:
        if (found := product_of(op, self.target)) is None or not found[0].depth:
            return [op]
        roles, unit = found
        left, dtype = roles.left, roles.left.tensor.dtype
        order = slowest_first(sorted(left.axes & roles.extents.keys()), left)
        shape = tuple(roles.extents[position] for position in order)
        step = left.address.stride(roles.inner)
        columns = product(roles.extents[position] for position in roles.columns).hint
        pays = (
            step is not None
            and step.hint * dtype.bytes % _CROWDED_BYTES == 0
            and roles.extents[roles.inner].hint >= _FEWEST_STEPS
            and columns >= _FEWEST_USES * unit.width(roles.extents[roles.vector].constant)
        )
        is_simple = (
            scalar.load(left) in roles.factors
            and not left.guards
            and all(extent.constant for extent in shape)
            and all(len(index.axes.intersection(order)) < 2 for index in left.indices)
        )
        if not (pays and is_simple and order[-1] in roles.rows):
            return [op]
        line = LINE_BYTES // dtype.bytes
        pitch = Index.of((shape[-1].ceil_div(line).hint | 1) * line)
        padded = (*shape[:-1], pitch)
        copy = Tensor(padded, dtype, dense_strides(padded), space=Space.SCRATCH)
        axes = dict(zip(order, axes_of(shape, op.depth)))
        own = {*order, *range(op.depth)}
        where = (condition.substitute(axes) for condition in op.where if condition.axes <= own)
        fill = filling(copy, scalar.substitute(scalar.load(left), axes), op.depth, where)
        fill = replace(fill, parallel=shape, at=tuple(axes.values()), origins=op.origins)
        read = Access(copy, tuple(map(roles.axis, order)))
        return [fill, with_operand(op, left, read)]
