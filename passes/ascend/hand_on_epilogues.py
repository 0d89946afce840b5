"""The `hand-on-epilogues` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.passes.analysis.epilogues import copies, taker_of
from npucc.passes.analysis.quantization import BYTES
from npucc.passes.analysis.roles import with_value
from npucc.passes.analysis.softmax import seen_through
from npucc.passes.base import GraphPass


@dataclass(frozen=True)
class HandOnEpilogues(GraphPass):
    """Has the copy that pads a small product's result compute the end of its epilogue too.

        %y = map<8x4> { relu(%sums[d0, d1]) }            %p = map<10x4> {
        %p = map<10x4> { %y[d0 - 1, d1] or zero }   ->     relu(%sums[d0 - 1, d1]) or zero }

    The product's kernel is then the cube's alone. `fuse` does as much where a norm follows.
    Such a copy also rounds an argument to bytes, which would otherwise take a launch.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        takers = {taker_of(stage, graph, self.target) for stage in graph.stages}
        return graph.with_stages(
            _with_its_source(stage, graph)
            if (stage in takers and copies(stage)) or _pads_a_rounded_input(stage, graph)
            else stage
            for stage in graph.stages
        )


def _with_its_source(copy: Stage, graph: Graph) -> Stage:
    (access,) = copy.reads
    source = graph.producers[access.tensor]
    if source.along or source.result in graph.outputs or len(graph.consumers[source.result]) > 1:
        return copy
    value = seen_through(scalar.load(replace(access, guards=())), graph.producers)
    copy = with_value(copy, scalar.load(access), scalar.protected(value, access.guards))
    return replace(copy, origins=tuple(dict.fromkeys((*source.origins, *copy.origins))))


def _pads_a_rounded_input(stage: Stage, graph: Graph) -> bool:
    if stage.kind is not Kind.MAP or len(stage.reads) != 1 or not stage.reads[0].guards:
        return False
    source = graph.producers.get(stage.operands[0])
    if source is None or source.kind is not Kind.MAP or source.result.dtype not in BYTES:
        return False
    largest = max(source.operands, key=lambda tensor: tensor.volume.hint, default=None)
    is_float = largest is not None and largest.dtype.is_float
    return is_float and largest not in graph.producers and not stage.reads[0].lookups
