"""The `spread-operands` pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.ascend.chip import REPEAT
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Access, dense_strides
from npucc.passes.analysis.locality import main_walk, points, touched
from npucc.passes.analysis.roles import slowest_first
from npucc.passes.base import GraphPass
from npucc.passes.graph.store_operands import stored
from npucc.passes.schedule.footprint import WORD
from npucc.passes.schedule.merge_axes import evenly_spaced

_LEAST_REUSE = 16  # of each element of a copy


@dataclass(frozen=True)
class SpreadOperands(GraphPass):
    """Repeat a small operand along a short row, if it alone keeps that row from joining the next.

        map<4096x8x4> {                          %m = map<8x4> { %mean[d0] }
          %x[d0, d1, d2] - %mean[d1] }      ->   map<4096x8x4> { %x[d0, d1, d2] - %m[d1, d2] }

    `merge-axes` then gives a channels-last group norm rows of all channels, and not of a group's.
    """

    def transform(self, graph: Graph) -> Graph:
        return graph.with_stages(new for stage in graph.stages for new in _spread(stage))


def _spread(stage: Stage) -> Iterator[Stage]:
    walked = main_walk(stage, stage.reads).axes
    if stage.kind is not Kind.MAP or len(walked) < 3:
        yield stage
        return
    inner, outer = walked[:2]
    length = stage.extents[inner]
    apart = [x for x in stage.reads if not evenly_spaced(x.address, (outer, inner), length)]
    if length.hint * WORD >= REPEAT or not all(_is_small(stage, x, inner) for x in apart):
        yield stage
        return
    copies: dict[Access, Access] = {}
    for access in dict.fromkeys(map(_unguarded, apart)):
        axes = [*slowest_first(access.axes - {outer}, access), outer, inner]
        strides = dense_strides([stage.extents[position] for position in axes])
        copy, read = stored(stage, scalar.load(access), access.tensor.dtype, axes, strides)
        copies[access] = read.detail
        yield copy
    yield stage.map_accesses(lambda access: copies.get(_unguarded(access), access))


def _unguarded(access: Access) -> Access:
    return replace(access, guards=())


def _is_small(stage: Stage, access: Access, inner: int) -> bool:
    """Whether it is the same along the row, safe to read anywhere, and worth a copy."""
    is_safe = not access.lookups and all(map(Index.below, access.indices, access.tensor.shape))
    size = touched(stage, access) * stage.extents[inner].hint
    return is_safe and inner not in access.axes and size * _LEAST_REUSE <= points(stage)
