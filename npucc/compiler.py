"""Drives the passes: from a captured graph to an execution plan, and on to a function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from npucc.capture import Captured
from npucc.dialects.caches import end_compile
from npucc.dialects.context import context
from npucc.dialects.graph import FusedGraph, Graph
from npucc.dialects.targets import Target
from npucc.passes.lowering.torch_to_npu import TorchToNpu
from npucc.passes.pipeline import fusion_passes, graph_passes
from npucc.passes.runner import as_unit, run_passes
from npucc.planning import buffer_of, plan_of
from npucc.runtime.calls import calls_by_size
from npucc.runtime.executors import executor_for
from npucc.runtime.plan import Plan, Size
from npucc.runtime.progress import Progress, silently
from npucc.tensors import Tensors


def compile_captured(captured: Captured, target: Target) -> Callable[..., tuple[Any, ...]]:
    """A function of the graph's tensors and then its free sizes, which returns fresh tensors."""
    if target.architecture:
        target = target.set(cores=torch.get_num_threads())
    with captured.module.context, context():  # loading the dialects takes 8 ms, so do it once
        imported = import_graph(captured)
        plan = compile_graph(optimize(imported, target), target, sizes_of(captured))
    call_at = calls_by_size(executor_for(with_shapes_of(imported, plan), {}), Tensors())
    if not plan.free_sizes:
        return call_at(())
    tensors = len(plan.inputs)
    return lambda *arguments: call_at(arguments[tensors:])(*arguments[:tensors])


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
    tensors = imported.inputs + imported.outputs
    buffers = list(plan.buffers)
    for position, tensor in zip(plan.inputs + plan.outputs, tensors, strict=True):
        buffers[position] = buffer_of(tensor)
    return replace(plan, buffers=tuple(buffers))
