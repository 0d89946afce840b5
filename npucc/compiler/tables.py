"""A table that one method looks up and another multiplies gets one layout in both.

The passes choose a weight's layout from how their graph uses it. So while they run, each graph has
both uses.
"""

from collections.abc import Sequence
from dataclasses import replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import ONE, Index, axes_of
from npucc.dialects.stage import Kind, Origin, Stage
from npucc.dialects.tensor import Tensor, dense_strides

_ROWS = Index.of(16)


def with_both_uses(graph: Graph, tables: Sequence[int]) -> Graph:
    """With one more input and output for each table, at these positions among the inputs."""
    for table in (graph.inputs[position] for position in tables):
        length, width = table.shape
        places, rows = Tensor((_ROWS,), DType.I32, (ONE,)), Tensor((_ROWS, width), table.dtype)
        sums = Tensor(shape := (_ROWS, length), table.dtype.compute, dense_strides(shape))
        row, column = axes_of(rows.shape)
        found = scalar.read(table, [scalar.read(places, [row]), column])
        row, column, depth = axes_of((*shape, width))
        factors = scalar.read(rows, [row, depth]), scalar.read(table, [column, depth])
        stages = (
            Stage(Kind.MAP, rows, (found,), origins=(Origin("aten.embedding"),)),
            Stage(Kind.CONTRACT, sums, factors, (width,), origins=(Origin("aten.mm"),)),
        )
        inputs, outputs = (*graph.inputs, places), (*graph.outputs, sums)
        graph = replace(graph, inputs=inputs, stages=graph.stages + stages, outputs=outputs)
    return graph


def with_own_uses(graph: Graph, tables: Sequence[int]) -> Graph:
    """Without those inputs and outputs again."""
    if not tables:
        return graph
    inputs, outputs = graph.inputs[: -len(tables)], graph.outputs[: -len(tables)]
    return replace(graph, inputs=inputs, outputs=outputs).with_stages(graph.stages)
