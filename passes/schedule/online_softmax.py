"""The `online-softmax` pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, axes_of, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.passes.analysis.cost import instructions
from npucc.passes.analysis.softmax import Weights, weights_of
from npucc.passes.base import GraphPass
from npucc.passes.levels import KERNELS
from npucc.passes.schedule.search import best_tiling

_CHUNKS = (512, 256, 128, 64, 32)


@dataclass(frozen=True)
class OnlineSoftmax(GraphPass):
    """Takes a softmax and the sums that it weighs a chunk at a time, in one loop that they share.

        %m = reduce<8> max over 4096 { %s }      %mc = reduce<8x16> max over 256 { %s }
        %w = map<8x4096> { exp(%s - %m) }   ->   %w  = map<8x4096> { exp(%s - %mc[d0, d1 / 256]) }
        %y = contract<8x4> over 4096 { %w, %v }  %yc = contract<8x4x16> over 256 { %w, %v }
                                                 %y  = reduce<8x4> scaled_sum over 16 { %mc, %yc }

    What makes the scores joins the loop, so they are never held whole. `tile` leaves out the turns
    whose chunks a mask hides. The scheduler's costs choose the chunk.
    """

    takes = (KERNELS,)
    target: Target

    def transform(self, graph: Graph) -> Graph:
        if graph.shared is None or any(stage.tiles or stage.loop for stage in graph.stages):
            return graph
        found = (
            _Attention.around(weights_of(stage, graph.producers), graph) for stage in graph.stages
        )
        if (attention := next(filter(None, found), None)) is None:
            return graph
        longest = attention.keys.limit
        best, least = graph, None
        for chunk in _CHUNKS:
            whole = attention.keys.constant is not None and longest is not None and longest <= chunk
            if whole and least is not None:
                continue
            kernel = graph if whole else attention.in_chunks(chunk)
            cost = best_tiling(kernel, self.target).rank(self.target)
            if least is None or cost < least:
                best, least = kernel, cost
            elif not least[0]:
                break
        return best


@dataclass(frozen=True)
class _Attention:
    """In a kernel whose shared axes are a softmax's rows, so that the keys are the next axis."""

    graph: Graph
    weights: Weights
    copies: list[Stage]
    """Maps that only convert the weights."""
    sums: list[Stage]
    sources: dict[Stage, int]
    """The stages that make only scores or values, each with its axis along the keys."""

    @staticmethod
    def around(weights: Weights | None, graph: Graph) -> _Attention | None:
        if weights is None or not weights.axis == weights.top.result.rank == graph.shared:
            return None
        copies, sums, waiting = [], [], [weights.stage]
        while waiting:
            source = waiting.pop()
            if source.result in graph.outputs:
                return None
            for reader in graph.consumers[source.result]:
                if _is_copy(reader, source):
                    copies.append(reader)
                    waiting.append(reader)
                elif _is_weighted_sum(reader, source):
                    sums.append(reader)
                else:
                    return None
        if len({*sums}) < len(sums):  # a product of two forms of the weights
            return None
        later = _downstream(weights.top, graph) - {weights.stage, *copies}
        if any(graph.producers.get(t) in later for each in sums for t in each.operands):
            return None
        looped = dict.fromkeys([weights.top, weights.stage, *copies], weights.axis)
        looped |= {stage: stage.result.rank for stage in sums}
        sources = _sources(looped, graph, later)
        return _Attention(graph, weights, copies, sums, sources) if sums else None

    @property
    def keys(self) -> Index:
        return self.weights.top.reduced[0]

    def in_chunks(self, chunk: int) -> Graph:
        weights, rows = self.weights, self.weights.axis
        loop = [replace(stage, loop=(axis, chunk)) for stage, axis in self.sources.items()]
        score, like = weights.score, weights.stage.result
        if instructions(scalar.walk(score)) > 1:  # too much to compute twice
            scores = Tensor(like.shape, score.dtype, like.strides)
            loop.append(replace(weights.stage, result=scores, values=(score,), loop=(rows, chunk)))
            score = _element(loop[-1])
        tops = self._per_chunk(replace(weights.top, values=(score,)), chunk)
        *row, key = weights.stage.axes
        value = scalar.exp_below(score, scalar.read(tops.result, [*row, key // chunk]))
        loop += [tops, replace(weights.stage, values=(value,), loop=(rows, chunk))]
        loop += (replace(stage, loop=(rows, chunk)) for stage in self.copies)
        parts = [self._per_chunk(stage, chunk) for stage in self.sums]
        merges = [self._merge(part, tops) for part in parts]
        top = replace(self._merge(tops, tops), result=weights.top.result)
        loop += [*parts, top, *merges]
        # Each sum is now in units of exp(top), and what follows expects those of the old shift.
        unit = scalar.apply("exp", scalar.read(top.result, row) - weights.shift)
        ends = {
            old: Stage(Kind.MAP, old.result, (_element(new) * unit,), origins=old.origins)
            for old, new in zip(self.sums, merges)
        }
        gone, later = (
            {weights.top, weights.stage, *self.copies},
            _downstream(weights.top, self.graph),
        )
        before = [s for s in self.graph.stages if s not in later and s not in self.sources]
        after = [ends.get(s, s) for s in self.graph.stages if s in later and s not in gone]
        return self.graph.with_stages([*before, *loop, *after])

    def _per_chunk(self, stage: Stage, chunk: int) -> Stage:
        """A reduction over the keys, with a result for each chunk of them in a new last dim."""
        rank, old = stage.result.rank, stage.result
        shape = (*old.shape, self.keys.ceil_div(chunk))
        number, offset = axes_of([shape[-1], chunk], rank)
        return replace(
            stage.substitute({rank: number * chunk + offset}),
            result=Tensor(shape, old.dtype, dense_strides(shape, [rank, *old.order])),
            reduced=(Index.of(chunk),),
            where=within(number * chunk + offset, self.keys),
            loop=(rank, 1),
        )

    def _merge(self, part: Stage, tops: Stage) -> Stage:
        rows, rank = self.weights.axis, part.result.rank - 1
        shape, order = part.result.shape[:-1], [dim for dim in part.result.order if dim != rank]
        top = scalar.read(tops.result, [*part.axes[:rows], part.axes[rank]])
        return Stage(
            Kind.REDUCE,
            Tensor(shape, part.result.dtype, dense_strides(shape, order)),
            (top,) if part is tops else (top, _element(part)),
            reduced=part.result.shape[-1:],
            combiner=Combiner.MAX if part is tops else Combiner.SCALED_SUM,
            origins=part.origins,
            loop=(rank, 1),
        )


def _element(stage: Stage) -> Scalar:
    return scalar.load(stage.write)


def _own(weights: Stage, reader: Stage) -> Access:
    """The weight at the reader's own row and key."""
    return Access(weights.result, (*reader.axes[: weights.result.rank - 1], reader.axes[-1]))


def _is_copy(stage: Stage, weights: Stage) -> bool:
    whole = stage.kind is Kind.MAP and stage.extents == weights.extents
    return whole and stage.term is scalar.load(_own(weights, stage))


def _is_weighted_sum(stage: Stage, weights: Stage) -> bool:
    """Whether `stage` adds up the weights of a row, each perhaps times something else."""
    sums = stage.kind in (Kind.REDUCE, Kind.CONTRACT) and stage.combiner is Combiner.SUM
    if not sums or stage.where or stage.reduced != weights.extents[-1:]:
        return False
    factors = list(stage.term.args if stage.term.op == "mul" else [stage.term])
    if (weight := scalar.load(_own(weights, stage))) not in factors:
        return False
    factors.remove(weight)
    reads = (node.detail for node in scalar.walk(*factors) if node.op == "read")
    return all(access.tensor is not weights.result for access in reads)


def _downstream(first: Stage, graph: Graph) -> set[Stage]:
    found = {first}
    for stage in graph.stages:
        if any(graph.producers.get(tensor) in found for tensor in stage.operands):
            found.add(stage)
    return found


def _sources(looped: dict[Stage, int], graph: Graph, later: set[Stage]) -> dict[Stage, int]:
    """The earlier stages that only the loop reads, and only at the key that it has reached."""
    looped, found = dict(looped), {}
    for stage in reversed(graph.stages):
        readers = graph.consumers[stage.result]
        free = stage not in looped and stage not in later and stage.result not in graph.outputs
        if free and not stage.along and looped.keys() >= {*readers}:
            dims = set(_key_dims(stage, readers, looped))
            if len(dims) == 1 and (dim := dims.pop()) is not None:
                found[stage] = looped[stage] = dim
    return dict(reversed(found.items()))


def _key_dims(
    stage: Stage, readers: Sequence[Stage], looped: dict[Stage, int]
) -> Iterator[int | None]:
    """For each read of the stage's result, the one dim that the keys walk, if there is one."""
    for reader in readers:
        key = looped[reader]
        for access in (each for each in reader.reads if each.tensor is stage.result):
            dims = [dim for dim, index in enumerate(access.indices) if key in index.axes]
            exact = len(dims) == 1 and access.indices[dims[0]].as_axis == key and not access.lookups
            yield dims[0] if exact and stage.extents[dims[0]] == reader.extents[key] else None
