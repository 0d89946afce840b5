"""The `defer-scales` pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor
from npucc.passes.analysis.softmax import seen_through, weights_of
from npucc.passes.base import GraphPass
from npucc.passes.levels import GRAPH, KERNELS


@dataclass(frozen=True)
class DeferScales(GraphPass):
    """Normalizes a softmax after the product that it feeds, and not before.

        %p = map<8x64> { %w[d0, d1] / %sum[d0] }          %s = contract<8x4> over 64 { %w, %v }
        %y = contract<8x4> over 64 { %p, %v }        ->   %y = map<8x4> { %s[d0, d1] / %sum[d0] }

    The product then need not wait for the sum. The weights are at most one, so it stays below the
    number of keys times the largest value.
    """

    takes = (GRAPH, KERNELS)

    def transform(self, graph: Graph) -> Graph:
        return graph.with_stages(new for stage in graph.stages for new in _deferred(stage, graph))


def _deferred(stage: Stage, graph: Graph) -> Iterator[Stage]:
    rank = stage.result.rank
    for side, operand in enumerate(stage.values if stage.kind is Kind.CONTRACT else ()):
        tensor = operand.detail.tensor if operand.op == "read" else None
        if tensor is None or tensor in graph.outputs or graph.consumers[tensor] != [stage]:
            continue
        scaled = seen_through(operand, graph.producers)
        scaled = scaled.args[0] if scaled.op == "narrow" else scaled
        if scaled.op not in ("mul", "div") or scaled.args[0].op != "read":
            continue
        weight, factor = scaled.args
        varies = max(scalar.axes_used(scalar.walk(factor)), default=-1) >= rank
        if varies or not weights_of(graph.producers.get(weight.detail.tensor), graph.producers):
            continue
        values = [
            weight.narrow(tensor.dtype) if n == side else x for n, x in enumerate(stage.values)
        ]
        sums = Tensor(stage.result.shape, stage.result.dtype)
        value = scalar.apply(scaled.op, scalar.read(sums, stage.write.indices), factor)
        # With no keys the scale is 1 / 0, and a sum of nothing is still zero.
        value = scalar.guarded([extent - 1 for extent in stage.reduced], value, 0)
        yield replace(stage, result=sums, values=tuple(values))
        yield Stage(Kind.MAP, stage.result, (value,), origins=stage.origins)
        return
    yield stage
