"""The `assign-layouts` pass."""

from __future__ import annotations

from dataclasses import dataclass

from npucc.dialects.graph import Graph
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import dense_strides
from npucc.passes.analysis.locality import memory_order
from npucc.passes.base import GraphPass
from npucc.passes.graph.reshaping import Replacements


@dataclass(frozen=True)
class AssignLayouts(GraphPass):
    """Gives each intermediate the dim order of the largest tensor that its stage reads.

        %x : 4x8 strides (1, 4)
        %e = map<4x8> { exp(%x[d0, d1]) }   ->   %e = map<4x8 strides (1, 4)> { ... }

    So channels-last stays channels-last, and no stage transposes for nothing.
    """

    def transform(self, graph: Graph) -> Graph:
        replacements, stages = Replacements(), []
        for original in graph.stages:
            stage = replacements.update(original)
            if stage.result.strides is None:
                keep = stage.kind in (Kind.CONTRACT, Kind.SORT) or _is_reshaped(graph, original)
                order = None if keep else memory_order(stage)
                stage = replacements.restride(stage, dense_strides(stage.result.shape, order))
            stages.append(stage)
        return replacements.finish(graph, stages)


def _is_reshaped(graph: Graph, stage: Stage) -> bool:
    """Whether a reader has divisions that cancel only in a row-major address."""
    reads = (a for user in graph.consumers[stage.result] for a in user.reads)
    return any(
        any(index.quotients for index in access.indices) and not access.address.quotients
        for access in reads
        if access.tensor is stage.result
    )
