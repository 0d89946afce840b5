"""Drives the passes: from a captured graph to an execution plan."""

import functools
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from npucc.capture import Captured
from npucc.compiler.planning import buffer_of, plan_of
from npucc.compiler.progress import Progress, silently
from npucc.compiler.weights import Data, Weights
from npucc.dialects.caches import end_compile
from npucc.dialects.context import context
from npucc.dialects.graph import FusedGraph, Graph
from npucc.dialects.targets import Target, host
from npucc.passes.analysis.constants import split_constants
from npucc.passes.backend import backend_of
from npucc.passes.lowering.torch_to_npu import TorchToNpu
from npucc.passes.pipeline import fusion_passes, graph_passes
from npucc.passes.runner import as_unit, run_passes
from npucc.runtime.executors import executor_for
from npucc.runtime.memory import aligned_bytes
from npucc.runtime.plan import DynamicSize, Plan
from npucc.tensors.weights import bytes_of

Constants = dict[int, np.ndarray]
"""The bytes of each of a plan's constant buffers."""


def compile_to_plan(
    captured: Captured,
    target: Target,
    weights: Mapping[int, torch.Tensor] | None = None,
    progress: Progress = silently,
    store: Weights | None = None,
) -> tuple[Plan, Constants]:
    """The plan takes the graph's inputs, less those whose positions are in `weights`.

    `weights`, even if empty, asks for a plan that can be saved: whatever does not depend on a call
    is computed now, and the back end packages the kernels. Plans with one `store` share constants.
    """
    sizes = [
        DynamicSize(each.symbol, each.lower, each.upper, each.expression) for each in captured.sizes
    ]
    with captured.module.context, context():  # loading the dialects takes 8 ms, so do it once
        lowered = as_unit(run_passes(captured.module, [TorchToNpu()]))
        assert isinstance(lowered, Graph)
        graph = as_unit(run_passes(lowered, graph_passes(target, tuple(weights or ()))))
        assert isinstance(graph, Graph)
        if weights is None:
            return _with_shapes_of(lowered, _fuse_and_plan(graph, target, sizes, progress)), {}
    data = {
        graph.inputs[position]: bytes_of(weight, buffer_of(lowered.inputs[position]))
        for position, weight in weights.items()
    }
    plan, constants = _plan_with_constants(graph, data, store or Weights(), target, sizes, progress)
    variables = tuple(each for at, each in enumerate(lowered.inputs) if at not in weights)
    plan = _with_shapes_of(replace(lowered, inputs=variables), plan)
    if packager := backend_of(target).packager:
        plan = pkgutil.resolve_name(packager)(plan)
    return plan, constants


def _fuse_and_plan(
    graph: Graph, target: Target, sizes: Sequence[DynamicSize], progress: Progress
) -> Plan:
    with context():
        fused = as_unit(run_passes(graph, fusion_passes(target)))
        assert isinstance(fused, FusedGraph)
        plan = plan_of(fused, target, sizes, progress)
    end_compile()
    return plan


def _plan_with_constants(
    graph: Graph,
    data: Data,
    store: Weights,
    target: Target,
    sizes: Sequence[DynamicSize],
    progress: Progress,
) -> tuple[Plan, Constants]:
    """`data` has the bytes of the inputs that are weights."""
    split = split_constants(graph, data)
    folded = store.folded(split.once, data, functools.partial(_evaluate, progress=progress))
    plan = _fuse_and_plan(split.calls, target, sizes, progress)
    variables = len(graph.inputs) - len(data)
    plan = replace(plan, inputs=plan.inputs[:variables], constants=plan.inputs[variables:])
    return plan, {
        buffer: folded[tensor] if tensor in folded else store.copy_of(data[tensor])
        for buffer, tensor in zip(plan.constants, split.constants, strict=True)
    }


def _evaluate(graph: Graph, data: Data, progress: Progress) -> Data:
    """Run a graph of static shapes on this machine."""
    # The number of cores decides how sums are split, and so how they round.
    plan = _fuse_and_plan(graph, host().set(cores=1), (), progress)
    layout = plan.layout()
    results = [aligned_bytes(layout.nbytes[buffer]) for buffer in plan.outputs]
    for result in results:
        result.fill(0)  # gaps between elements would otherwise carry old memory into the file
    executor_for(plan, {}).run(layout, [*(data[tensor] for tensor in graph.inputs), *results])
    return dict(zip(graph.outputs, results))


def _with_shapes_of(lowered: Graph, plan: Plan) -> Plan:
    """Passes reshape a graph's inputs and outputs, but callers know them as torch does."""
    tensors = lowered.outputs + lowered.inputs  # an input that is written is both
    buffers = list(plan.buffers)
    for position, tensor in zip(plan.outputs + plan.inputs, tensors, strict=True):
        buffers[position] = buffer_of(tensor)
    return replace(plan, buffers=tuple(buffers))
