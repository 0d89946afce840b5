"""What to prefetch, and which outputs to write past the caches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from npucc.dialects.index import Axis, Index
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor
from npucc.dialects.tile import TileOp
from npucc.passes.analysis.cost import instructions

Prefetches = dict[Tensor, list[Access]]
_UNCACHED_BYTES = 16 << 20  # with its inputs, more than a last-level cache holds


def plan_prefetches(ops: Sequence[TileOp], target: Target) -> Prefetches:
    """By an op's result, the accesses of other ops that it prefetches at its own points.

    A tile's busiest loop asks for what comes next. Its stages would otherwise take turns: waiting
    for inputs, computing while memory idles, and waiting again for the lines of the outputs.
    """
    heavy = [op for op in ops if op.kind in (Kind.MAP, Kind.REDUCE) and op.depth and op.extents]
    size = max((_points(op) for op in heavy), default=0)
    heavy = [op for op in heavy if _points(op) == size]
    if len(heavy) < 2 or size * 4 > target.scratchpad.capacity // 3:
        return {}
    first, *later = heavy
    later = [op for op in later if op.extents == first.extents]
    if not later:
        return {}
    host = max(later, key=lambda op: instructions(op.nodes))
    inputs = {access.tensor: access for access in first.reads if _streams(access, first)}
    wanted = [_on_next_tile(access, first.depth) for access in inputs.values()]
    wanted += [op.write for op in later[later.index(host) + 1 :] if _streams(op.write, op)]
    streamed = streamed_outputs(ops, target)
    return {host.result: [access for access in wanted if access.tensor not in streamed]}


def streamed_outputs(ops: Sequence[TileOp], target: Target) -> set[Tensor]:
    """The outputs that no cache would hold, and that maps write in whole aligned vectors."""
    used = {tensor for op in ops for tensor in op.operands}
    used |= {op.result for op in ops if op.kind is not Kind.MAP or op.result.tied}
    return {
        op.result
        for op in ops
        if op.result not in used
        and op.result.volume.hint * op.result.dtype.bytes >= _UNCACHED_BYTES
        and all(
            stride == 1 or stride % (target.core.vector_bytes // 4) == 0
            for stride in op.result.layout
        )
    }


def _points(op: TileOp) -> int:
    return math.prod(extent.hint for extent in op.extents)


def _streams(access: Access, op: TileOp) -> bool:
    own = {position for axis in op.axes for position in axis.axes}
    plain = not access.lookups and not access.address.quotients
    return access.tensor.space is Space.GLOBAL and plain and own <= access.address.axes


def _on_next_tile(access: Access, depth: int) -> Access:
    outer = [a for a in access.address.parts if isinstance(a, Axis) and a.position < depth]
    step = {a.position: Index.of(a) + 1 for a in sorted(outer, key=lambda a: a.position)[-1:]}
    return replace(access, indices=tuple(index.substitute(step) for index in access.indices))
