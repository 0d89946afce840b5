"""The `bound-masks` pass."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, axes_of, product, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.tensor import Tensor
from npucc.passes.analysis.bias import Scores, scores_of
from npucc.passes.analysis.softmax import seen_through, unrounded
from npucc.passes.base import GraphPass
from npucc.passes.schedule.attention import Attention

_FEW_KEYS = 128
_ROWS = 32  # that share their bounds, so that a tile reads few of them
_HIDING = 1e32  # no score makes up for a bias that is this far below the row's best


@dataclass(frozen=True)
class BoundMasks(GraphPass):
    """Counts the keys that a mask of data hides at each end of attention's rows.

        %m = reduce<8> max over 4096 {         %a = reduce<> min over 4096 {
          %s[d0, d1] + %mask[d1] }        ->     4096 if %mask[d0] hides it, else 4095 - d0 }
                                               %m = reduce<8> max over 4096 {
                                                 masked(%s[d0, d1] + %mask[d1], %a[], 4095 - d1) }

    `tile` bounds the loop over the keys by those counts, so a cache costs what is in it.
    """

    def transform(self, graph: Graph) -> Graph:
        known: dict[Hashable, Stage] = {}
        marked: dict[Stage, list[Stage]] = {}
        for attention in filter(None, (Attention.around(stage, graph) for stage in graph.stages)):
            top, scores = attention.weights.top, scores_of(attention.weights.top, graph.producers)
            is_long = (attention.keys.limit or math.inf) > _FEW_KEYS
            is_new = not attention.weights.is_masked
            if scores and is_long and is_new:
                bias = scalar.rewrite(scores.bias, lambda node: seen_through(node, graph.producers))
                if _is_worth_counting(bias, top, scores):
                    marked[top] = list(_Counter(top, scores, known).stages(_only_hides(bias)))
        return graph.with_stages(new for old in graph.stages for new in marked.get(old, [old]))


def _is_worth_counting(bias: Scalar, top: Stage, scores: Scores) -> bool:
    """A mask of positions alone needs no counts, and a float for each of many scores is no mask."""
    nodes = scalar.walk(bias)
    tensors = [node.detail.tensor for node in nodes if node.op == "read"]
    is_dense = any(each.dtype.is_float and each.volume == top.volume for each in tensors)
    has_many_rows = product(top.extents[position] for position in scores.rows).hint > _ROWS
    varies = top.result.rank in scalar.axes_used(nodes)
    return bool(tensors) and varies and not (is_dense and has_many_rows)


def _only_hides(bias: Scalar) -> bool:
    """Whether it is a choice of zero or -inf, so that no row's best is needed."""
    choices = unrounded(bias).args[1:] if unrounded(bias).op == "select" else [bias]
    return all(each.op == "const" and each.detail in (0, -math.inf) for each in choices)


@dataclass(frozen=True)
class _Counter:
    top: Stage
    scores: Scores
    known: dict[Hashable, Stage]
    """What has been counted already, since layers share their mask."""

    def stages(self, only_hides: bool) -> Iterator[Stage]:
        top, bias, before = self.top, self.scores.bias, len(self.known)
        key, keys = top.axes[-1], top.reduced[0]
        dims = sorted(scalar.axes_used(scalar.walk(bias)) - {top.result.rank})
        is_hidden = bias.eq(-math.inf)
        if not only_hides:
            is_hidden |= bias < self._reduced(bias, Combiner.MAX, dims, None) - _HIDING
        rows = (dim for dim in dims if dim in self.scores.rows)
        longest = max(rows, key=lambda dim: top.extents[dim].limit or math.inf, default=None)
        score, everything = top.term, scalar.index_value(keys)
        for position in key, keys - 1 - key:
            count = scalar.select(is_hidden, everything, _number(position, everything))
            score = scalar.masked(
                score, self._reduced(count, Combiner.MIN, dims, longest), position
            )
        yield from list(self.known.values())[before:]
        yield replace(top, values=(score,))

    def _reduced(
        self, value: Scalar, combiner: Combiner, dims: list[int], rows: int | None
    ) -> Scalar:
        """The read of `value` combined over the keys, and over blocks of the axis `rows`."""
        top, block = self.top, Index.of(_ROWS)
        shape = tuple(top.extents[n].ceil_div(block if n == rows else 1) for n in dims)
        reduced = (*[block] * (rows is not None), *top.reduced)
        *own, key = axes_of((*shape, *reduced))
        axes, where = dict(zip(dims, own)) | {top.result.rank: key}, tuple[Index, ...]()
        if rows is not None:
            axes[rows] = axes[rows] * block + own[-1]
            where = within(axes[rows], top.extents[rows])
        values = (scalar.substitute(value, axes),)
        result = Tensor(shape, value.dtype)
        stage = Stage(Kind.REDUCE, result, values, reduced, combiner, where, origins=top.origins)
        stage = self.known.setdefault((values, stage.extents, where), stage)
        return scalar.read(stage.result, [top.axes[n] // (block if n == rows else 1) for n in dims])


def _number(index: Index, like: Scalar) -> Scalar:
    return scalar.index_value(index, like.dtype)
