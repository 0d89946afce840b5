"""The `forward-copies` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO, dot
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Shape, Tensor
from npucc.passes.base import GraphPass
from npucc.passes.graph.reshaping import Replacements


@dataclass(frozen=True)
class ForwardCopies(GraphPass):
    """Writes a result straight into the output that is only a reshape or transpose of it.

    %s = reduce<4x8> ...
    %y = map<8x4> { %s[d1, d0] }   ->   %y = reduce<4x8 strides (1, 4)> ...
    """

    def transform(self, graph: Graph) -> Graph:
        outputs = list(graph.outputs)
        layouts: dict[Tensor, Shape] = {}
        for position, output in enumerate(graph.outputs):
            copy = graph.producers[output]
            if copy.kind is not Kind.MAP or copy.values[0].op != "read":
                continue
            source = copy.values[0].detail.tensor
            free = source in graph.producers and source not in outputs
            if free and (strides := _strides_in_place(copy)) is not None:
                outputs[position], layouts[source] = source, strides

        replacements, stages = Replacements(), []
        for stage in map(replacements.update, graph.stages):
            strides = layouts.get(stage.result)
            stages.append(stage if strides is None else replacements.restride(stage, strides))
        return replacements.finish(replace(graph, outputs=tuple(outputs)), stages)


def _strides_in_place(copy: Stage) -> Shape | None:
    """The strides that put each element of the source where the copy would, if there are any."""
    access, output = copy.values[0].detail, copy.result
    same = (access.tensor.dtype, access.tensor.volume) == (output.dtype, output.volume)
    if not same or access.lookups or access.guards:
        return None
    strides = tuple(
        next((output.layout[axis] for axis in index.axes if index.stride(axis) == 1), ZERO)
        for index in access.indices
    )
    return strides if dot(access.indices, strides) == copy.write.address else None
