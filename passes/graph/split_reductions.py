"""The `split-reductions` pass."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Set
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, axes_of, axis, product, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.passes.analysis.locality import hints, main_walk, memory_order, points
from npucc.passes.analysis.softmax import seen_through, weights_of
from npucc.passes.base import GraphPass
from npucc.passes.graph.partial_sums import cut_of
from npucc.passes.schedule.attention import Attention

_CHUNK_POINTS = 4096  # small enough to be read twice from the nearest cache
_CHUNK_ROWS = 64  # so the partial results are a small share of what was read
_CHUNKS_PER_CORE = 4
_SHORT_RUN = 32
_SEARCHED_CHUNK, _SEARCHED_CHUNKS = (
    512,
    8,
)  # points that an argmax reads twice, of this many times more
_LONGEST_COLUMN = 8192  # a longer sum down a column would lose accuracy


@dataclass(frozen=True)
class SplitReductions(GraphPass):
    """Cuts a long reduction into chunks and a merge, and expands `spread` into two sums.

        %s = reduce<> sum over 8192 {        %p = reduce<2> sum over 4096 { %x[4096 * d0 + d1] }
               %x[d0] }                 ->   %s = reduce<> sum over 2 { %p[d0] }

    That gives every core work when there are few results. A variance takes the deviations from
    each chunk's own mean while the chunk is near, so it reads memory once and does not cancel.
    A softmax likewise sums each chunk's weights under that chunk's own maximum, and an argmax
    finds that maximum in its chunk.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        spreads = {_subject(s) for s in graph.stages if s.combiner is Combiner.SPREAD}
        # Chunks would walk the keys that a mask hides, so `split-keys` cuts such attention.
        found = (Attention.around(stage, graph) for stage in graph.stages)
        masked = (each for each in found if each and each.weights.is_masked)
        whole = {stage for each in masked for stage in (each.weights.top, *each.sums)}
        whole |= {s for s in graph.stages if cut_of(s, graph, self.target)}  # `fuse` cuts those
        located = {each: self._located(each, graph) for each in graph.stages}
        searched = {found[0] for found in located.values() if found}

        def split(stage: Stage) -> Iterable[Stage]:
            if stage in whole:
                return [stage]
            if found := located[stage]:
                return _search_one_chunk(stage, *found)
            if stage in searched:
                tops, _ = _chunked(stage, stage.result.rank, _SEARCHED_CHUNK)
                return [tops, _merging(stage, tops)]
            return (
                self._sum_of_weights(stage, graph)
                or self._place_of_extreme(stage, graph)
                or self._split(self._folded(stage, graph, spreads), _subject(stage) in spreads)
            )

        stages = map(split, graph.stages)
        return graph.with_stages(stage for group in stages for stage in group)

    def _folded(self, stage: Stage, graph: Graph, spreads: Set[Hashable]) -> Stage:
        """A sum of more than the caches hold, over the two halves of its slowest axis at once.

        A core's prefetcher keeps only so many requests under way for each run of addresses.
        """
        target, rank = self.target, stage.result.rank
        is_sum = (stage.kind, stage.combiner, stage.where) == (Kind.REDUCE, Combiner.SUM, ())
        if not is_sum or not target.scratchpad.streams or len(stage.reads) != 1:
            return stage
        tensor, steps = stage.operands[0], main_walk(stage, stage.reads).steps
        is_far = points(stage) * tensor.dtype.bytes >= target.memories[-1].capacity
        if not is_far or tensor in graph.producers or _subject(stage) in spreads:
            return stage
        step, position = max((each for each in steps if each[1] >= rank), default=(0, rank))
        if not step or not (length := stage.extents[position].constant):
            return stage
        half = -(-length // 2)
        if step * half * tensor.dtype.bytes < target.memories[-1].capacity // 8 or length == 1:
            return stage
        first = axis(position, half)
        near, far = (scalar.substitute(stage.term, {position: at}) for at in (first, first + half))
        reduced = (
            Index.of(half) if n == position else x for n, x in enumerate(stage.reduced, rank)
        )
        value = near + scalar.guarded(within(first + half, length), far, 0)
        return replace(stage, values=(value,), reduced=tuple(reduced))

    def _sum_of_weights(self, stage: Stage, graph: Graph) -> list[Stage]:
        """A softmax's denominator, from chunks that need not wait for the whole row's maximum."""
        if (stage.kind, stage.combiner, len(stage.reduced)) != (Kind.REDUCE, Combiner.SUM, 1):
            return []
        rank, term = stage.result.rank, seen_through(stage.term, graph.producers)
        weights = weights_of(
            Stage(Kind.MAP, Tensor(stage.extents, term.dtype), (term,)), graph.producers
        )
        if weights is None or weights.axis != rank:
            return []
        scores = replace(stage, values=(weights.score,), combiner=Combiner.MAX)
        if (cut := self._cut(scores, read_twice=False)) is None:
            return []
        tops, _ = _chunked(scores, *cut)
        sums = _summing(tops, scalar.exp_below(tops.term, scalar.load(tops.write)))
        own = (axis(rank, tops.extents[0]), *stage.write.indices)
        scale = scalar.apply("exp", scalar.read(tops.result, own) - weights.shift)
        total = scalar.read(sums.result, own) * scale
        return [tops, sums, replace(stage, values=(total,), reduced=tops.extents[:1])]

    def _located(self, stage: Stage, graph: Graph) -> tuple[Stage, Access] | None:
        """The extreme of long, plain rows that `stage` finds the place of, and their read.

        Only where a core reads global memory where it lies does a lookup cost no more than a load.
        """
        if not self.target.scratchpad.spills or (extreme := _extreme_of(stage, graph)) is None:
            return None
        along, length = stage.axes[-1], product(stage.reduced).constant or 0
        read = scalar.plain_read(extreme.term)
        if read is None or len(stage.reduced) > 1 or length < _SEARCHED_CHUNKS * _SEARCHED_CHUNK:
            return None
        is_place = stage.combiner is Combiner.MIN and stage.term.args[1].detail == along
        is_row = along in read.indices and read.address.stride(stage.result.rank) == 1
        return (extreme, read) if is_place and is_row else None

    def _place_of_extreme(self, stage: Stage, graph: Graph) -> list[Stage]:
        """Where a row's extreme first occurs, from where each chunk's own does."""
        extreme = _extreme_of(stage, graph)
        if extreme is None or (cut := self._cut(extreme, False)) is None:
            return []
        (_, place, otherwise), rank = stage.term.args, stage.result.rank
        tops, _ = _chunked(extreme, *cut)
        places, _ = _chunked(replace(stage, values=(place,)), *cut)
        value = scalar.select(_matches(tops.term, scalar.load(tops.write)), places.term, otherwise)
        places = replace(
            places, result=replace(tops.result, dtype=stage.result.dtype), values=(value,)
        )
        own = (axis(rank, tops.extents[0]), *stage.write.indices)
        is_best = _matches(scalar.read(tops.result, own), scalar.load(extreme.write))
        first = scalar.select(is_best, scalar.read(places.result, own), otherwise)
        return [tops, places, replace(stage, values=(first,), reduced=tops.extents[:1])]

    def _split(self, stage: Stage, read_twice: bool) -> Iterator[Stage]:
        cut = self._cut(stage, read_twice) if stage.kind is Kind.REDUCE else None
        if cut is None:
            count = _number(product(stage.reduced), stage.result.dtype)
            yield from _two_passes(stage, count) if stage.combiner is Combiner.SPREAD else [stage]
            return
        chunked, count = _chunked(stage, *cut)
        chunks = chunked.result.shape[:1]
        own = (axis(stage.result.rank, chunks[0]), *stage.write.indices)
        merge = _merging(stage, chunked)
        if stage.combiner is not Combiner.SPREAD:
            yield from self._split(chunked, read_twice)
            yield from self._split(merge, read_twice=False)
            return

        # Chan's rule: the spread within the chunks, plus that of their means.
        sums = _summing(chunked)
        total = _summing(merge, scalar.read(sums.result, own))
        yield from self._split(sums, read_twice)
        if self._cut(chunked, read_twice) is None:
            yield from _two_passes(chunked, count)
        else:
            yield from self._split(chunked, read_twice)
        yield total
        count = scalar.substitute(count, {0: own[0]})
        everything = _number(product(stage.reduced), stage.result.dtype)
        mean = scalar.read(total.result, stage.write.indices) / everything
        shift = scalar.read(sums.result, own) / count - mean
        yield replace(merge, values=(merge.term + count * shift * shift,), combiner=Combiner.SUM)

    def _cut(self, stage: Stage, read_twice: bool) -> tuple[int, int] | None:
        """The reduced axis to cut and the chunk size, if cutting is worth it."""
        target, rank, extents = self.target, stage.result.rank, hints(stage.extents)
        walked = main_walk(stage, stage.reads).axes
        reduced = [position for position in walked if position >= rank]
        if not reduced or stage.where:
            return None
        length = math.prod(extents[rank:])
        slow = points(stage) * 4 / target.bytes_per_cycle > 8 * target.launch_cycles
        # A short run between results, as a channels-last group is, joins them as more columns.
        short = extents[reduced[0]] <= min(_SHORT_RUN, length // _CHUNK_ROWS)
        if slow and short and walked[0] == reduced[0] and walked[1:2] != reduced[1:2]:
            return reduced[0], 1

        # A core takes a strip of `width` neighbouring results, so that it reads whole bursts.
        columns = math.prod(extents[position] for position in walked[: walked.index(reduced[0])])
        width = min(columns, target.run_bytes // 4)
        strips = math.prod(extents[:rank]) // columns * (columns // width)
        idle = strips < 0.8 * math.ceil(strips / target.core.count) * target.core.count
        too_long = read_twice and length * width * 4 > target.scratchpad.capacity // 2
        inexact = columns > 1 and length > _LONGEST_COLUMN and stage.combiner is Combiner.SUM
        rows = max(_CHUNK_ROWS, _CHUNK_POINTS // width)
        if not ((idle and slow) or too_long or inexact) or length < 2 * rows:
            return None
        if width >= _CHUNK_POINTS // _CHUNK_ROWS * 2 and target.scratchpad.spills:
            # Each partial row moves from one core's cache to another's, so few are best.
            cached = target.scratchpad.capacity // 2 // (4 * width)
            rows = max(rows, min(cached, length * strips // (_CHUNKS_PER_CORE * target.core.count)))
            rows = min(rows, length // 2)
        extent = stage.extents[reduced[-1]]
        size = max(1, rows * extents[reduced[-1]] // length)
        even = (n for n in range(size, size // 2, -1) if (extent.constant or 1) % n == 0)
        return reduced[-1], next((n for n in even if n % 8 == 0 or size < 64), size)


def _merging(stage: Stage, chunked: Stage) -> Stage:
    """`stage`, from the results of its chunks."""
    chunks = chunked.result.shape[:1]
    own = (axis(stage.result.rank, chunks[0]), *stage.write.indices)
    return replace(stage, values=(scalar.read(chunked.result, own),), reduced=chunks, where=())


def _search_one_chunk(stage: Stage, extreme: Stage, read: Access) -> list[Stage]:
    """Where a row's extreme first occurs, by looking only in the first chunk that has it."""
    rank, dtype, otherwise = stage.result.rank, stage.result.dtype, stage.term.args[2]
    tops, _ = _chunked(extreme, rank, _SEARCHED_CHUNK)
    merge, best = _merging(extreme, tops), scalar.load(extreme.write)
    # The last chunk moves back to end with the row.
    start = scalar.index_value(merge.axes[-1] * _SEARCHED_CHUNK, dtype)
    last = stage.reduced[0].hint - _SEARCHED_CHUNK
    value = scalar.select(_matches(merge.term, best), scalar.apply("min", start, last), last)
    chunk = replace(stage, result=_like(stage.result), values=(value,), reduced=merge.reduced)
    first, step = scalar.load(chunk.write), axis(rank, _SEARCHED_CHUNK)
    moved = read.map_indices(lambda index: index.substitute({rank: step}))
    element = scalar.load(replace(moved, lookups=(read.indices.index(stage.axes[-1]),)), first)
    value = scalar.select(
        _matches(element, best), first + scalar.index_value(step, dtype), otherwise
    )
    return [tops, chunk, replace(stage, values=(value,), reduced=(Index.of(_SEARCHED_CHUNK),))]


def _extreme_of(stage: Stage, graph: Graph) -> Stage | None:
    """The maximum or minimum whose points `stage` selects, to combine something of theirs."""
    if stage.kind is not Kind.REDUCE or stage.term.op != "select" or stage.where:
        return None
    test, _, otherwise = stage.term.args
    if otherwise is not stage.combiner.identity(stage.result.dtype):
        return None
    sources = (graph.producers.get(tensor) for tensor in stage.operands)
    return next((each for each in sources if each and _is_matched(each, stage, test)), None)


def _matches(value: Scalar, extreme: Scalar) -> Scalar:
    return value.eq(extreme) | value.ne(value) if value.dtype.is_float else value.eq(extreme)


def _is_matched(extreme: Stage, stage: Stage, test: Scalar) -> bool:
    """Whether `test` finds the points of `stage` that have the value of a maximum or minimum."""
    is_extreme = extreme.kind is Kind.REDUCE and extreme.combiner in (Combiner.MAX, Combiner.MIN)
    alike = (extreme.extents, extreme.reduced, extreme.where) == (stage.extents, stage.reduced, ())
    return is_extreme and alike and test is _matches(extreme.term, scalar.load(extreme.write))


def _subject(stage: Stage) -> Hashable:
    return stage.values, stage.extents, stage.result.rank


def _number(index: Index, dtype: DType) -> Scalar:
    return scalar.index_value(index).cast(dtype)


def _chunked(stage: Stage, position: int, size: int) -> tuple[Stage, Scalar]:
    """`stage` with the chunks of one reduced axis as a new first dim, and the points in a chunk."""
    rank, extent, dtype = stage.result.rank, stage.extents[position], stage.result.dtype
    extents = [extent.ceil_div(size), *stage.extents]
    extents[position + 1] = Index.of(size)
    chunk, *axes = axes_of(extents)
    axes[position] += chunk * size
    shape = tuple(extents[: rank + 1])
    ragged = within(axes[position], extent)
    chunked = replace(
        stage.substitute(dict(enumerate(axes))),
        result=Tensor(shape, dtype),
        reduced=tuple(extents[rank + 1 :]),
        where=ragged,
    )
    strides = dense_strides(shape, memory_order(chunked))
    chunked = replace(chunked, result=Tensor(shape, dtype, strides))
    rows = _number(Index.of(size), dtype)
    if ragged:
        rows = scalar.apply("min", scalar.index_value(extent - chunk * size), size).cast(dtype)
    others = product(x for n, x in enumerate(stage.extents) if rank <= n != position)
    return chunked, rows * _number(others, dtype)


def _like(tensor: Tensor) -> Tensor:
    return Tensor(tensor.shape, tensor.dtype, dense_strides(tensor.shape, tensor.order))


def _summing(stage: Stage, value: Scalar | None = None) -> Stage:
    values = stage.values if value is None else (value,)
    return replace(stage, result=_like(stage.result), values=values, combiner=Combiner.SUM)


def _two_passes(stage: Stage, count: Scalar) -> list[Stage]:
    total, own = _summing(stage), stage.write.indices
    value = scalar.read(total.result, own) / count
    mean = Stage(Kind.MAP, _like(stage.result), (value,), origins=stage.origins)
    deviation = stage.term - scalar.read(mean.result, own)
    return [total, mean, replace(stage, values=(deviation * deviation,), combiner=Combiner.SUM)]
