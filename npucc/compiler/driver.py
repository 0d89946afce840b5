"""Drives the passes: from a captured graph to an execution plan."""

from collections.abc import Sequence
from dataclasses import replace

from npucc.capture import Captured
from npucc.compiler.planning import buffer_of, plan_of
from npucc.dialects.caches import end_compile
from npucc.dialects.context import context
from npucc.dialects.graph import FusedGraph, Graph
from npucc.dialects.targets import Target
from npucc.passes.lowering.torch_to_npu import TorchToNpu
from npucc.passes.pipeline import fusion_passes, graph_passes
from npucc.passes.runner import as_unit, run_passes
from npucc.runtime.plan import Plan, Size
from npucc.runtime.progress import Progress, silently


def import_graph(captured: Captured) -> Graph:
    """The graph in the npu dialect. Its inputs and outputs still have torch's shapes."""
    with captured.module.context, context():
        graph = as_unit(run_passes(captured.module, [TorchToNpu()]))
    assert isinstance(graph, Graph)
    return graph


def optimize(graph: Graph, target: Target, weights: tuple[int, ...] = ()) -> Graph:
    """`weights` are the positions of the inputs that are known at compile time."""
    result = as_unit(run_passes(graph, graph_passes(target, weights)))
    assert isinstance(result, Graph)
    return result


def compile_graph(
    graph: Graph, target: Target, sizes: Sequence[Size] = (), progress: Progress = silently
) -> Plan:
    """Fuse an optimized graph, and compile each distinct kernel."""
    with context():
        fused = as_unit(run_passes(graph, fusion_passes(target)))
        assert isinstance(fused, FusedGraph)
        plan = plan_of(fused, target, sizes, progress)
    end_compile()
    return plan


def sizes_of(captured: Captured) -> list[Size]:
    return [Size(each.symbol, each.lower, each.upper, each.expression) for each in captured.sizes]


def with_shapes_of(imported: Graph, plan: Plan) -> Plan:
    """Passes reshape a graph's inputs and outputs, but callers know them as torch does."""
    tensors = imported.outputs + imported.inputs  # an input that is written is both
    buffers = list(plan.buffers)
    for position, tensor in zip(plan.outputs + plan.inputs, tensors, strict=True):
        buffers[position] = buffer_of(tensor)
    return replace(plan, buffers=tuple(buffers))
