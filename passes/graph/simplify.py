"""The `simplify` pass."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.passes.base import GraphPass
from npucc.passes.graph.reshaping import Replacements, fixed_dims


@dataclass(frozen=True)
class Simplify(GraphPass):
    """Drops axes of one element, and stages that are empty, unused or repeated.

    %a = reduce<4x1> sum over 8 { %x[d0, d2] }        %a = reduce<4> sum over 8 { %x[d0, d1] }
    %b = reduce<4x1> sum over 8 { %x[d0, d2] }   ->   %c = map<4> { %a[d0] * %a[d0] }
    %c = reduce<4> max over 1 { %a[d0, 0] * %b[d0, 0] }
    """

    def transform(self, graph: Graph) -> Graph:
        replacements, outputs = Replacements(), set(graph.outputs)
        known: dict[Hashable, Stage] = {}
        stages = []
        for original in graph.with_stages(graph.stages).stages:
            stage = replacements.update(original)
            if any(tensor.volume == 0 for tensor in stage.operands):
                stage = stage.map_values(lambda value: scalar.rewrite(value, _without_empty_read))
            if 1 in stage.extents:
                fixed = fixed_dims(graph, original)
                kept = [
                    () if x == 1 and n not in fixed else (x,) for n, x in enumerate(stage.extents)
                ]
                stage = replacements.refactor(stage, kept)
            stage = _degenerate(stage)
            key = stage.kind, stage.extents, stage.result.rank, stage.result.dtype, stage.values
            twin = known.setdefault((*key, stage.combiner, stage.where, stage.along), stage)
            if twin is stage or original.result in outputs:
                stages.append(stage)
            else:
                replacements.rename(stage.result, twin.result)
        return replacements.finish(graph, stages)


def _without_empty_read(node: Scalar) -> Scalar:
    """No point that runs can read an empty tensor, but a lookup may have a check to fail."""
    if node.op != "read" or node.detail.tensor.volume != 0 or node.args:
        return node
    return scalar.const(0, node.dtype)


def _degenerate(stage: Stage) -> Stage:
    """`stage` as a map, if it has at most one point to combine."""
    if stage.kind in (Kind.REDUCE, Kind.CONTRACT):
        identity = stage.combiner.identity(stage.result.dtype)
        term = stage.term
        if 0 in stage.extents:
            return Stage(Kind.MAP, stage.result, (identity,), origins=stage.origins)
        if not stage.reduced:
            term = (term - term) * (term - term) if stage.combiner is Combiner.SPREAD else term
            value = scalar.guarded(stage.where, term, identity)
            return Stage(Kind.MAP, stage.result, (value,), origins=stage.origins)
        # Every element must be written, so a condition must bear on a reduced axis.
        rank = stage.result.rank
        if outer := [c for c in stage.where if all(position < rank for position in c.axes)]:
            where = tuple(c for c in stage.where if c not in outer)
            values = tuple(scalar.guarded(outer, value, identity) for value in stage.values)
            return replace(stage, values=values, where=where)
    return stage
