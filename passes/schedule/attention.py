"""Rewrites a softmax and the sums that it weighs to take their keys in chunks."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, axes_of, within
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.passes.analysis.cost import instructions
from npucc.passes.analysis.softmax import SoftmaxWeights, unrounded, weights_of


@dataclass(frozen=True)
class Chunked:
    """Each chunk's own maximum, and its sums in units of that. A last dim counts the chunks."""

    stages: list[Stage]
    """All that is new, each with the loop over the chunks that they could share."""
    tops: Stage
    parts: dict[Stage, Stage]
    """For each whole sum."""


@dataclass(frozen=True)
class Attention:
    """Weights whose last axis is the keys, and which nothing reads but weighted sums."""

    weights: SoftmaxWeights
    copies: list[Stage]
    """Maps that only convert the weights."""
    sums: list[Stage]

    @staticmethod
    def around(stage: Stage, graph: Graph) -> Attention | None:
        weights = weights_of(stage, graph.producers)
        if weights is None or weights.axis != weights.top.result.rank:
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
        repeats = len({*sums}) < len(sums)  # a product of two forms of the weights
        if repeats or not sums:
            return None
        found = Attention(weights, copies, sums)
        later = found.downstream(graph) - {weights.stage, *copies}
        operands = (graph.producers.get(tensor) for each in sums for tensor in each.operands)
        return found if later.isdisjoint(operands) else None

    def downstream(self, graph: Graph) -> set[Stage]:
        """The maximum, and the stages that need it, as far as the last sum."""
        last = max(map(graph.stages.index, self.sums))
        return graph.downstream_of(self.weights.top).intersection(graph.stages[: last + 1])

    @property
    def keys(self) -> Index:
        return self.weights.top.reduced[0]

    def in_chunks(self, chunk: int) -> Chunked:
        weights, rows = self.weights, self.weights.axis
        score, like, stages = weights.score, weights.stage.result, []
        if instructions(scalar.walk(score)) > 1:  # too much to compute twice
            scores = Tensor(like.shape, score.dtype, like.strides)
            stages = [replace(weights.stage, result=scores, values=(score,), loop=(rows, chunk))]
            score = scalar.load(stages[0].write)
        tops = self._per_chunk(replace(weights.top, values=(weights.as_masked(score),)), chunk)
        *row, key = weights.stage.axes
        value = scalar.exp_below(score, scalar.read(tops.result, [*row, key // chunk]))
        stages += [tops, replace(weights.stage, values=(value,), loop=(rows, chunk))]
        stages += (replace(stage, loop=(rows, chunk)) for stage in self.copies)
        parts = {stage: self._per_chunk(stage, chunk) for stage in self.sums}
        return Chunked([*stages, *parts.values()], tops, parts)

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
    factors = list(map(unrounded, stage.term.args if stage.term.op == "mul" else [stage.term]))
    if (weight := scalar.load(_own(weights, stage))) not in factors:
        return False
    factors.remove(weight)
    reads = (node.detail for node in scalar.walk(*factors) if node.op == "read")
    return all(access.tensor is not weights.result for access in reads)
