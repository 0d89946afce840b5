"""Drives the passes: from a captured graph to an execution plan."""

import functools
import itertools
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from npucc.capture import Captured
from npucc.compiler.linking import link
from npucc.compiler.options import Precision
from npucc.compiler.planning import buffer_of, plan_of
from npucc.compiler.progress import Progress, silently
from npucc.compiler.tables import with_both_uses, with_own_uses
from npucc.compiler.weights import Data, Weights
from npucc.compiler.zero_points import with_uniform_zero_points
from npucc.dialects.caches import end_compile
from npucc.dialects.context import context
from npucc.dialects.control import ControlGraph, Scope
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import FusedGraph, Graph
from npucc.dialects.targets import Target, host
from npucc.dialects.tensor import Tensor, dense_strides
from npucc.passes.analysis.constants import split_constants
from npucc.passes.backend import backend_of
from npucc.passes.control.cut_pieces import Piece, cut, pieces_of
from npucc.passes.lowering.array import as_shape
from npucc.passes.lowering.torch_to_npu import TorchToNpu
from npucc.passes.pipeline import KernelTooLarge, fusion_passes, graph_passes
from npucc.passes.precision.reduce_precision import ReducePrecision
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
    precision: Precision | None = None,
    tables: Collection[int] = (),
) -> tuple[Plan, Constants]:
    """The plan takes the graph's inputs, less those whose positions are in `weights`.

    `weights`, even if empty, asks for a plan that can be saved: whatever does not depend on a call
    is computed now, and the back end packages the kernels. Plans with one `store` share constants.
    `tables` are the weights that some of those plans look up and others multiply.
    """
    sizes = [
        DynamicSize(each.symbol, each.lower, each.upper, each.expression) for each in captured.sizes
    ]
    with captured.module.context, context():  # loading the dialects takes 8 ms, so do it once
        lowered = as_unit(run_passes(captured.module, [TorchToNpu()]))
        assert isinstance(lowered, Graph | ControlGraph)
        known = {lowered.inputs[position]: weight for position, weight in (weights or {}).items()}
        whole = cut(lowered, weights)
        statistics = {}  # for each weight that has them, as one more weight
        for position, values in precision.statistics.items() if precision else ():
            tensor = Tensor(shape := as_shape(values.shape), DType.F32, dense_strides(shape))
            statistics[lowered.inputs[position]], known[tensor] = tensor, values
        tied = {lowered.inputs[position] for position in tables}
        graphs = {
            piece: _optimized(piece, known, tied, target, precision, statistics)
            for piece in pieces_of(whole)
        }
        if weights is None:
            return _fuse_and_plan(lowered.inputs, whole, graphs, target, sizes, progress), {}
    data = {tensor: bytes_of(weight, buffer_of(tensor)) for tensor, weight in known.items()}
    store, calls, constants = store or Weights(), {}, dict[Tensor, np.ndarray]()
    for piece, (graph, operands) in graphs.items():
        graph, own = _without_weights(graph, operands, data, store, progress)
        calls[piece] = graph, (*(each for each in operands if each not in data), *own)
        constants |= own
    variables = [tensor for tensor in lowered.inputs if tensor not in data]
    plan = _fuse_and_plan([*variables, *constants], whole, calls, target, sizes, progress)
    count = len(variables)
    plan = replace(plan, inputs=plan.inputs[:count], constants=plan.inputs[count:])
    if packager := backend_of(target).packager:
        plan = pkgutil.resolve_name(packager)(plan)
    return plan, dict(zip(plan.constants, constants.values(), strict=True))


def _optimized(
    piece: Piece,
    weights: Mapping[Tensor, torch.Tensor],
    tables: Collection[Tensor],
    target: Target,
    precision: Precision | None,
    statistics: Mapping[Tensor, Tensor],
) -> tuple[Graph, Sequence[Tensor]]:
    """Its graph and what that takes: the piece's operands, and the `statistics` of its weights."""
    own = {
        at: statistics[tensor] for at, tensor in enumerate(piece.operands) if tensor in statistics
    }
    operands = (*piece.operands, *own.values())
    positions = tuple(at for at, tensor in enumerate(operands) if tensor in weights)
    passes = graph_passes(target, positions)
    if precision:
        pairs = tuple(itertools.chain(*zip(own, itertools.count(len(piece.operands)))))
        passes.insert(0, ReducePrecision(target, precision.name, positions, precision.kept, pairs))
    graph = replace(piece.graph, inputs=(*piece.graph.inputs, *own.values()))
    values = {graph.inputs[at]: weights[operands[at]] for at in positions}
    tied = [at for at, tensor in enumerate(operands) if tensor in tables]
    graph = with_both_uses(with_uniform_zero_points(graph, values), tied)
    optimized = as_unit(run_passes(graph, passes))
    assert isinstance(optimized, Graph)
    return with_own_uses(optimized, tied), operands


def _without_weights(
    graph: Graph, operands: Sequence[Tensor], weights: Data, store: Weights, progress: Progress
) -> tuple[Graph, Data]:
    """The graph that takes the other operands, and then the constants that are given with it."""
    data = {own: weights[each] for own, each in zip(graph.inputs, operands) if each in weights}
    split = split_constants(graph, data)
    folded = store.folded(split.once, data, functools.partial(_evaluate, progress=progress))
    return split.calls, {
        tensor: folded[tensor] if tensor in folded else store.copy_of(data[tensor])
        for tensor in split.constants
    }


def _fuse_and_plan(
    inputs: Sequence[Tensor],
    whole: Scope[Piece],
    graphs: Mapping[Piece, tuple[Graph, Sequence[Tensor]]],
    target: Target,
    sizes: Sequence[DynamicSize],
    progress: Progress,
) -> Plan:
    """`graphs` has what each piece has become, and what that takes."""
    apart = dict.fromkeys(graphs, tuple[str, ...]())
    while True:
        with context():
            fused = {x: (_fused(y, target, apart[x]), takes) for x, (y, takes) in graphs.items()}
            try:
                plan = plan_of(link(inputs, whole, fused), target, sizes, progress)
            except KernelTooLarge as error:  # fusion goes by an estimate
                if len(error.kernel.stages) == 1:
                    raise
                for piece, (graph, _) in fused.items():
                    same = (k for k in graph.kernels if k.fingerprint == error.kernel.fingerprint)
                    apart[piece] += tuple(kernel.name for kernel in same)
                continue
        end_compile()
        return plan


def _fused(graph: Graph, target: Target, apart: tuple[str, ...]) -> FusedGraph:
    fused = as_unit(run_passes(graph, fusion_passes(target, apart)))
    assert isinstance(fused, FusedGraph)
    return fused


def _evaluate(graph: Graph, data: Data, progress: Progress) -> Data:
    """Run a graph of static shapes on this machine."""
    whole = cut(graph, None)
    graphs = dict.fromkeys(pieces_of(whole), (graph, graph.inputs))
    # The number of cores decides how sums are split, and so how they round.
    plan = _fuse_and_plan(graph.inputs, whole, graphs, host().set(cores=1), (), progress)
    layout = plan.layout()
    results = [aligned_bytes(layout.nbytes[buffer]) for buffer in plan.outputs]
    for result in results:
        result.fill(0)  # gaps between elements would otherwise carry old memory into the file
    executor_for(plan, {}).run(layout, [*(data[tensor] for tensor in graph.inputs), *results])
    return dict(zip(graph.outputs, results))
