"""The `split-keys` pass."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import product
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.passes.analysis.bias import scores_of
from npucc.passes.base import GraphPass
from npucc.passes.graph.split_axes import SplitAxes
from npucc.passes.schedule.attention import Attention

_FEW_ROWS = 16
_FEWEST_KEYS = 256  # in a part, which must repay merging it
_MOST_PARTS = 16


@dataclass(frozen=True)
class SplitKeys(GraphPass):
    """Cuts the keys of attention with few queries into parts, so that every core has one.

    %m = reduce<3> max over 2048 { %s }      %mp = reduce<3x8> max over 256 { %s }
    %w = map<3x2048> { exp(%s - %m) }   ->   %w  = map<3x8x256> { exp(%s - %mp[d0, d1]) }
    %y = contract<3x4> over 2048 { %w, %v }  %yp = contract<3x4x8> over 256 { %w, %v }
                                             %y  = reduce<3x4> sum over 8 {
                                                         %yp * exp(%mp - %m) }
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        stages = list(graph.stages)
        for attention in filter(None, (Attention.around(stage, graph) for stage in graph.stages)):
            own = (attention.weights.top, attention.weights.stage, *attention.sums)
            # Two softmaxes may share their maximum, which the first has then replaced.
            if (part := self._part(attention, graph)) and all(each in stages for each in own):
                stages = _in_parts(attention, part, stages)
        if tuple(stages) == graph.stages:
            return graph
        return SplitAxes().transform(graph.with_stages(stages))

    def _part(self, attention: Attention, graph: Graph) -> int | None:
        """How many keys each core takes, if cores would otherwise be idle."""
        top, keys, cores = attention.weights.top, attention.keys.constant, self.target.core.count
        if keys is None or (scores := scores_of(top, graph.producers)) is None:
            return None
        rows = product(top.extents[position] for position in scores.rows)
        heads = top.result.volume.hint // max(1, rows.hint)
        if (rows.limit or math.inf) > _FEW_ROWS or heads >= 0.8 * math.ceil(heads / cores) * cores:
            return None
        least = max(_FEWEST_KEYS, keys // _MOST_PARTS)
        return next((n for n in range(least, min(2 * least, keys)) if keys % n == 0), None)


def _in_parts(attention: Attention, part: int, stages: list[Stage]) -> list[Stage]:
    """All the parts come before any merge, so that fusion keeps them together."""
    weights, chunked = attention.weights, attention.in_chunks(part)
    tops, rows = chunked.tops, weights.axis
    scale = scalar.apply("exp", scalar.load(tops.write) - weights.shift)
    scales = Stage(Kind.MAP, replace(tops.result), (scale,), origins=tops.origins)

    def merged(whole: Stage, parts: Stage, factor: Scalar | float) -> Stage:
        value, count = scalar.load(parts.write) * factor, parts.result.shape[-1:]
        return replace(whole, kind=Kind.REDUCE, values=(value,), reduced=count)

    new = {weights.top: merged(weights.top, tops, 1), weights.stage: scales}
    for whole, parts in chunked.parts.items():
        at = (*parts.axes[:rows], parts.write.indices[-1])
        new[whole] = merged(whole, parts, scalar.read(scales.result, at))
    first, last = stages.index(weights.top), max(map(stages.index, attention.sums))
    early, late = list[Stage](), {weights.top.result: new[weights.top]}
    for stage in stages[first + 1 : last + 1]:
        if late.keys().isdisjoint(stage.operands):
            early.append(stage)
        else:
            late[stage.result] = new.get(stage, stage)
    parallel = (replace(stage, loop=()) for stage in chunked.stages)
    merges = (stage for stage in late.values() if stage not in attention.copies)
    return [*stages[:first], *early, *parallel, *merges, *stages[last + 1 :]]
