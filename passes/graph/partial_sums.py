"""Lets a sum down the columns share a kernel with stages that reduce the same rows.

    %r = reduce<64> over 8 { %x[d0, d1] }       %r = reduce<4x16> over 8 { %x[16 * d0 + d1, d2] }
    %c = reduce<8> over 64 { %x[d1, d0] }  ->   %p = reduce<4x8> over 16 { %x[16 * d0 + d2, d1] }
                                                %c = reduce<8> over 4 { %p[d1, d0] }

Both then share the chunks of rows, so memory is read once, as for the gradients of a norm's input
and weights. The chunks are fixed while compiling, and so is the order of the additions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import ONE, Index, axes_of, conditions, within
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Shape, Tensor, dense_strides
from npucc.passes.analysis.locality import hints, main_walk, memory_order, points, touched
from npucc.passes.graph.reshaping import Replacements

_FEWEST_ROWS, _MOST_ROWS = 8, 64  # of a chunk; with fewer, the partial sums cost what they save
_BYTES_HELD = 16  # for each point of a chunk: two inputs, an intermediate and a result
_MAPS_BETWEEN = 2

Members = Mapping[Stage, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class PartialSum(Stage):
    """Its axis `chunks` and its first reduced axis together walk what were `rows` of one axis."""

    chunks: int = 0
    rows: Index = ONE

    def as_rows(self, index: Index) -> Index:
        """`index`, with one axis for all the rows in the place of the chunks."""
        row, size = axes_of([self.rows], self.chunks)[0], self.reduced[0]
        return index.substitute({self.chunks: row // size, self.result.rank: row % size})


def cut_of(stage: Stage, graph: Graph, target: Target) -> tuple[list[int], int] | None:
    """The reduced axes that a partial sum keeps, slowest first, and the last one's chunk size."""
    if stage.kind is not Kind.REDUCE or stage.combiner is not Combiner.SUM or stage.where:
        return None
    rank, extents = stage.result.rank, hints(stage.extents)
    walked = main_walk(stage, stage.reads).axes
    rows = [position for position in reversed(walked) if position >= rank]
    if not rows or walked[0] >= rank or len(rows) < len(stage.reduced):
        return None
    columns = math.prod(extents[n] for n in walked[: walked.index(rows[0])] if n < rank)
    fitting = target.scratchpad.capacity // target.scratchpad.copies // (_BYTES_HELD * columns)
    size = max(
        _FEWEST_ROWS, min(_MOST_ROWS, fitting, points(stage) // columns // target.core.count)
    )
    while rows and size >= extents[rows[-1]]:
        size //= extents[rows.pop()]
    dims = (
        (access.tensor, dim)
        for access in _streamed(stage)
        for dim, index in enumerate(access.indices)
        if rows and rows[-1] in index.axes
    )
    if not any(_has_rows_reduced(*place, graph, _MAPS_BETWEEN) for place in dims):
        return None
    if any(
        _is_reduced(a.tensor, graph, _MAPS_BETWEEN)
        for a in stage.reads
        if a.axes and a.axes.isdisjoint(rows)
    ):
        return None  # it needs all the rows first, as a softmax down the columns does
    extent = stage.extents[rows[-1]].constant
    even = (n for n in range(size, size // 2, -1) if extent and extent % n == 0)
    return rows, next(even, size)


def _streamed(stage: Stage) -> Iterator[Access]:
    return (a for a in stage.reads if touched(stage, a) >= points(stage) and not a.lookups)


def _is_reduced(tensor: Tensor, graph: Graph, maps: int) -> bool:
    """Whether it is a reduction's result, if through some maps."""
    if (source := graph.producers.get(tensor)) is None or source.kind is not Kind.MAP:
        return source is not None and source.kind is Kind.REDUCE
    return bool(maps) and any(_is_reduced(each, graph, maps - 1) for each in source.operands)


def _has_rows_reduced(tensor: Tensor, dim: int, graph: Graph, maps: int) -> bool:
    """Whether a reduction reads all of the tensor, if through some maps, and keeps this dim."""
    for reader in graph.consumers[tensor]:
        for access in (each for each in _streamed(reader) if each.tensor is tensor):
            axes = access.indices[dim].axes
            if not axes or max(axes) >= reader.result.rank:
                continue
            if reader.kind is Kind.REDUCE:
                return True
            onwards = (_has_rows_reduced(reader.result, n, graph, maps - 1) for n in axes)
            if reader.kind is Kind.MAP and maps and any(onwards):
                return True
    return False


def in_two_steps(stage: Stage, kept: Sequence[int], size: int) -> tuple[PartialSum, Stage]:
    """The sums of each chunk, and the stage that adds those up."""
    rank, cut, rows = stage.result.rank, kept[-1], stage.extents[kept[-1]]
    inner = [n for n in range(rank, len(stage.extents)) if n not in kept]
    outer = (*(stage.extents[n] for n in kept[:-1]), rows.ceil_div(size))
    shape = (*outer, *stage.result.shape)
    reduced = (Index.of(size), *(stage.extents[n] for n in inner))
    new = axes_of((*shape, *reduced))
    axes = dict(zip((*kept, *range(rank)), new)) | dict(zip(inner, new[len(shape) + 1 :]))
    axes[cut] = axes[cut] * size + new[len(shape)]
    values, result = stage.substitute(axes).values, Tensor(shape, stage.result.dtype)
    partial = PartialSum(
        *(Kind.REDUCE, result, values, reduced),
        where=within(axes[cut], rows),
        origins=stage.origins,
        chunks=len(outer) - 1,
        rows=rows,
    )
    result = replace(result, strides=dense_strides(shape, memory_order(partial)))
    total = scalar.read(result, (*axes_of(outer, rank), *stage.write.indices))
    return replace(partial, result=result), replace(stage, values=(total,), reduced=outer)


def refusal(members: Members) -> str | None:
    if not (cuts := _cuts(members)):
        return None
    if len(cuts) > 1:
        return "they cut the rows into different chunks"
    if any(stage.tied or stage.along for stage in members):
        return "a stage's rows cannot be cut into chunks"
    return None


def in_chunks(members: Members) -> tuple[Members, dict[Tensor, Tensor]]:
    """Stages that all walk the chunks of the partial sums among them, and their new results.

    The rows that a ragged last chunk lacks are neither read nor written.
    """
    if not (cuts := _cuts(members)):
        return members, {}
    ((number, size),) = cuts
    replacements, chunked = Replacements(), {}
    for original, shared in members.items():
        stage, position = replacements.update(original), shared[number]
        if not (isinstance(stage, PartialSum) and stage.chunks == position):
            factors: list[Shape] = [(extent,) for extent in stage.extents]
            rows = stage.extents[position]
            factors[position] = rows.ceil_div(size), size
            stage = replacements.refactor(stage, factors)
            ragged = within(stage.axes[position] * size + stage.axes[position + 1], rows)
            stage = replace(stage, where=conditions((*stage.where, *ragged)))
            shared = tuple(n + (n > position) for n in shared)
        chunked[Stage(**{each.name: getattr(stage, each.name) for each in fields(Stage)})] = shared
    return chunked, replacements.tensors


def _cuts(members: Members) -> set[tuple[int, Index]]:
    """Each shared axis, by its number, that stands for chunks, and the size of those."""
    return {
        (shared.index(stage.chunks), stage.reduced[0])
        for stage, shared in members.items()
        if isinstance(stage, PartialSum) and stage.chunks in shared
    }
