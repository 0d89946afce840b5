"""The `share-sorts` pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO, Index, axes_of, product, within
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Shape
from npucc.passes.base import GraphPass
from npucc.passes.graph.inline_maps import InlineMaps
from npucc.passes.lowering.array import Array, as_shape, emit, positions, recording, where
from npucc.passes.lowering.indexing import lookup
from npucc.passes.schedule.blocks import round_up

_SHORTEST_RUN = 2**16
_BLOCK = 512
_PROBE_BITS = 4  # that each stage of the search settles


@dataclass(frozen=True)
class ShareSorts(GraphPass):
    """Gives the idle cores runs of a long row to sort, and then blocks of their merge.

        %y = sort<2x262144> { ... }   ->   %runs = sort<2x2x131072> { ... }
                                           %taken = reduce<513> max over 16 { ... }   five times
                                           %y = sort<2x512x512> { %runs[... %taken ...] }

    A search finds how many of the records before each block come from the first run.
    """

    target: Target
    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        stages = [each for stage in graph.stages for each in self._shared(stage)]
        if len(stages) == len(graph.stages):
            return graph
        return InlineMaps(self.weights).transform(graph.with_stages(stages))

    def _shared(self, sort: Stage) -> list[Stage]:
        if sort.kind is not Kind.SORT or sort.along != (0, sort.result.rank - 1):
            return [sort]
        _, *rows, length = sort.extents
        idle = self.target.core.count // max(1, product(rows).hint)
        if (rounds := min(idle, (length.constant or 0) // _SHORTEST_RUN).bit_length() - 1) < 1:
            return [sort]
        run, stages = round_up(length.hint / 2**rounds, _BLOCK), list[Stage]()
        with recording(stages):
            records = _sorted_runs(sort, as_shape([*rows, 2**rounds, run]))
            for level in range(rounds):
                records = _merged(records, run << level)
        *at, place = sort.axes
        value = records[(*at, place // _BLOCK, place % _BLOCK)]
        stages.append(replace(sort, kind=Kind.MAP, values=(value,), along=()))
        return [replace(stage, origins=sort.origins) for stage in stages]


def _sorted(shape: Shape, words: Sequence[scalar.Scalar]) -> Array:
    return emit(Kind.SORT, as_shape([len(words), *shape]), DType.I32, *words, along=(0, len(shape)))


def _sorted_runs(sort: Stage, shape: Shape) -> Array:
    """The last is filled up with a record that none comes after."""
    *row, number, own = axes_of(shape, first=1)
    place, last = number * shape[-1] + own, sort.along[1]
    inside = within(place, sort.extents[last])
    fills = [scalar.const(DType.I32.highest, DType.I32)] * len(sort.values)
    if inside and len(fills) > 2:  # the sorter is much faster if the first word never varies
        rows = sort.extents[1:]
        first = scalar.substitute(sort.values[0], dict(enumerate(axes_of(rows), 1)))
        fills[0] = Array.of(rows, first).max(-1)[(*row, ZERO)]
    words = (scalar.substitute(word, {last: place}) for word in sort.values)
    return _sorted(shape, [scalar.guarded(inside, *pair) for pair in zip(words, fills)])


def _merged(records: Array, run: int) -> Array:
    """The last two dims of `records` hold sorted runs, which become half as many."""
    count, *rows, outer, inner = records.shape
    pairs, blocks = outer.hint * inner.hint // (2 * run), 2 * run // _BLOCK

    def record(place: Array) -> list[Array]:
        row, at = place.axes[: len(rows)], (place / inner, place - place / inner * inner)
        words = (
            lookup(records, (Index.of(word), *row, at[0].value, at[1].value))
            for word in range(count.hint)
        )
        return [Array.of(place.shape, word) for word in words]

    shape = as_shape([*rows, pairs, blocks + 1, 2**_PROBE_BITS])
    *_, pair, block, probe = axes_of(shape)
    first, before = positions(shape, pair * 2 * run), positions(shape, block * _BLOCK)
    taken = least = (before - run).maximum(0)
    for level in reversed(range(0, run.bit_length(), _PROBE_BITS)):
        more = (taken + positions(shape, probe * 2**level)).minimum(before.minimum(run))
        own = record(first + (more - 1).maximum(0))
        other = record(first + run + (before - more).minimum(run - 1))
        taken = where(_is_in_order(own, other), more, least).max(-1)
    taken = taken.reshape(shape[:-1])

    *row, block, own_place = axes_of(shape := as_shape([*rows, pairs * blocks, _BLOCK]))
    start, end = (
        Array.of(shape, taken[(*row, block // blocks, block % blocks + n)]) for n in (0, 1)
    )
    step, first = positions(shape, own_place), positions(shape, block // blocks * 2 * run)
    in_second = positions(shape, run + block % blocks * _BLOCK + own_place) - end
    place = (first + where(start + step < end, start + step, in_second)).stored()
    return _sorted(shape, [word[axes_of(shape, first=1)] for word in record(place)])


def _is_in_order(earlier: Sequence[Array], later: Sequence[Array]) -> Array:
    result = earlier[-1] <= later[-1]
    for first, second in zip(earlier[-2::-1], later[-2::-1]):
        result = (first < second) | (first.eq(second) & result)
    return result
