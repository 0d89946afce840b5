"""The `split-sorts` pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, axes_of, dot, product, unflatten, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor, dense_strides
from npucc.passes.base import GraphPass
from npucc.passes.schedule.blocks import round_up
from npucc.passes.schedule.sorts import piece_length

_FEWEST_PARTS = 6  # each record is sorted four times
_GRANULE = 8  # records that one part passes to another, so that they fill whole blocks
_HIGHEST = scalar.const(DType.I32.highest, DType.I32)

Word = Callable[[Index, Sequence[Index], Index], Scalar]
"""From its number in a record, its row, and its place in that."""


@dataclass(frozen=True)
class SplitSorts(GraphPass):
    """Shares out a few rows that are too long for a scratchpad, by Leighton's columnsort.

        %y = sort<2x4096> { ... }   ->   %a = sort<2x13x416> { ... }       each part by itself
                                         %b = sort<2x13x416> { %a }        dealt out in turn
                                         %c = sort<2x13x416> { %b }        gathered back
                                         %d = sort<2x14x416> { %c }        shifted by half a part
                                         %y = map<2x4096> { %d }

    That sorts any row whose `s` parts are each a multiple of `s` long, and `2 (s - 1)^2` or more.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        return graph.with_stages(each for stage in graph.stages for each in self._split(stage))

    def _split(self, stage: Stage) -> list[Stage]:
        is_sort = stage.kind is Kind.SORT and stage.along == (0, stage.result.rank - 1)
        if not is_sort or self.target.scratchpad.spills or not piece_length(stage, self.target):
            return [stage]
        _, *rows, length = stage.extents
        idle = self.target.core.count // max(1, product(rows).hint)
        parts = min(idle - 1, int(((length.constant or 0) / 2) ** (1 / 3)) + 1)
        return _in_parts(stage, parts) if parts >= _FEWEST_PARTS else [stage]


def _in_parts(sort: Stage, parts: int) -> list[Stage]:
    count, *rows, length = sort.extents
    size = round_up(max(length.hint / parts, 2 * (parts - 1) ** 2), _GRANULE * parts)
    share, stages = size // parts, list[Stage]()

    def added(kind: Kind, row_shape: Sequence[int], word: Word) -> Word:
        """A stage whose rows have this shape, and the way to read them."""
        shape = (count, *rows, *map(Index.of, row_shape))
        (own, *axes), inner = axes_of(shape), shape[1 + len(rows) :]
        numbers = map(Index.of, range(count.hint)) if kind is Kind.SORT else [own]
        flat = dot(axes[len(rows) :], dense_strides(inner))
        values = tuple(word(number, axes[: len(rows)], flat) for number in numbers)
        result = Tensor(shape, DType.I32, dense_strides(shape))
        along = (0, len(shape) - 1) if kind is Kind.SORT else ()
        stages.append(Stage(kind, result, values, along=along, origins=sort.origins))
        return lambda number, row, at: scalar.read(result, (number, *row, *unflatten(at, inner)))

    def given(number: Index, row: Sequence[Index], at: Index) -> Scalar:
        word = scalar.substitute(sort.values[number.hint], {len(rows) + 1: at})
        return scalar.guarded(within(at, length), word, _HIGHEST)

    def dealt(number: Index, row: Sequence[Index], at: Index) -> Scalar:
        return first(number, row, at % size * parts + at // size)

    def gathered(number: Index, row: Sequence[Index], at: Index) -> Scalar:
        return second(number, row, at // share % parts * size + at // size * share + at % share)

    def shifted(number: Index, row: Sequence[Index], at: Index) -> Scalar:
        at -= size // 2
        end = scalar.select(scalar.holds(at), _HIGHEST, DType.I32.lowest)
        return scalar.guarded(within(at, parts * size), third(number, row, at), end)

    first = added(Kind.SORT, (parts, size), given)
    second = added(Kind.SORT, (parts, size), added(Kind.MAP, (parts, size), dealt))
    third = added(Kind.SORT, (parts, size), added(Kind.MAP, (parts, parts, share), gathered))
    last = added(Kind.SORT, (parts + 1, size), shifted)
    number, *row, place = sort.axes
    value = last(number, row, place + size // 2)
    return [*stages, replace(sort, kind=Kind.MAP, values=(value,), along=())]
