"""Drives the passes: from a captured graph to an execution plan."""

import functools
import itertools
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch_mlir import ir

from npucc import progress
from npucc.capture import Captured
from npucc.compiler import cache
from npucc.compiler.garbage import collecting_rarely
from npucc.compiler.linking import link
from npucc.compiler.options import Precision
from npucc.compiler.planning import buffer_of, plan_of
from npucc.compiler.tables import with_both_uses, with_own_uses
from npucc.compiler.weights import Data, Weights
from npucc.compiler.zero_points import uniform_zero_points, with_numbers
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
from npucc.passes.runner import as_text, as_unit, run_passes
from npucc.runtime.executors import executor_for
from npucc.runtime.memory import aligned_bytes
from npucc.runtime.plan import DynamicSize, GlobalBuffer, Plan
from npucc.tensors.weights import bytes_of

Constants = dict[int, np.ndarray]
"""The bytes of each of a plan's constant buffers."""


_Weight = tuple[str, int]
"""The "values" or the "statistics" of the input at a position."""


@dataclass(frozen=True)
class _Request:
    """All that a plan depends on, beside the graph and the target. It has no weight's values."""

    sizes: tuple[DynamicSize, ...]
    weights: tuple[int, ...] | None
    zero_points: Mapping[int, int]
    statistics: Mapping[int, tuple[int, ...]]
    """Their shapes."""
    precision: Precision | None
    tables: tuple[int, ...]


@dataclass(frozen=True)
class _Folding:
    """Each of a piece's `constants` is an output of `once`, or else a weight as it is."""

    once: Graph
    constants: tuple[Tensor, ...]
    weights: Mapping[Tensor, _Weight]


@dataclass(frozen=True)
class _Compiled:
    plan: Plan
    buffers: Mapping[_Weight, GlobalBuffer]
    foldings: tuple[_Folding, ...]


@collecting_rarely()
def compile_to_plan(
    captured: Captured,
    target: Target,
    weights: Mapping[int, torch.Tensor] | None = None,
    store: Weights | None = None,
    precision: Precision | None = None,
    tables: Collection[int] = (),
) -> tuple[Plan, Constants]:
    """The plan takes the graph's inputs, less those whose positions are in `weights`.

    `weights`, even if empty, asks for a plan that can be saved: whatever does not depend on a call
    is computed now, and the back end packages the kernels. Plans with one `store` share constants.
    `tables` are the weights that some of those plans look up and others multiply.
    """
    statistics = precision.statistics if precision else {}
    request = _Request(
        tuple(DynamicSize(x.symbol, x.lower, x.upper, x.expression) for x in captured.sizes),
        None if weights is None else tuple(weights),
        uniform_zero_points(weights or {}),
        {position: tuple(values.shape) for position, values in statistics.items()},
        precision and replace(precision, statistics={}),
        tuple(tables),
    )

    def key() -> tuple[str, _Request]:
        cache.require_plain_lowering()
        return as_text(captured.module, locations=True), request

    with progress.working("compiling"), ExitStack() as stack:
        stack.callback(end_compile)
        compiled = cache.remembered(
            "plan", target, key, lambda: _compiled(captured.module, target, request)
        )
        if weights is None:
            return compiled.plan, {}
        given = {"values": weights, "statistics": statistics}
        data = {x: bytes_of(given[x[0]][x[1]], buffer) for x, buffer in compiled.buffers.items()}
        store, plan = store or Weights(), compiled.plan
        with progress.working("preparing weights"):
            constants = [x for each in compiled.foldings for x in _folded(each, data, store)]
        if packager := backend_of(target).packager:
            plan = pkgutil.resolve_name(packager)(plan)
    return plan, dict(zip(plan.constants, constants, strict=True))


def _compiled(module: ir.Module, target: Target, request: _Request) -> _Compiled:
    with module.context, context():  # loading the dialects takes 8 ms, so do it once
        lowered = as_unit(run_passes(module, [TorchToNpu()]))
        assert isinstance(lowered, Graph | ControlGraph)
        inputs = lowered.inputs
        known = {inputs[position]: ("values", position) for position in request.weights or ()}
        whole = cut(lowered, request.weights)
        statistics = {}  # for each weight that has them, as one more weight
        for position, sizes in request.statistics.items():
            tensor = Tensor(shape := as_shape(sizes), DType.F32, dense_strides(shape))
            statistics[inputs[position]], known[tensor] = tensor, ("statistics", position)
        graphs = {
            piece: _optimized(piece, known, statistics, target, request)
            for piece in pieces_of(whole)
        }
        if request.weights is None:
            return _Compiled(_fuse_and_plan(inputs, whole, graphs, target, request.sizes), {}, ())
        calls, foldings = {}, []
        for piece, (graph, operands) in graphs.items():
            own = {inside: known[x] for inside, x in zip(graph.inputs, operands) if x in known}
            split = split_constants(graph, own)
            calls[piece] = split.calls, (*(x for x in operands if x not in known), *split.constants)
            foldings.append(_Folding(split.once, split.constants, own))
        variables = [tensor for tensor in inputs if tensor not in known]
        constants = [tensor for each in foldings for tensor in each.constants]
        plan = _fuse_and_plan([*variables, *constants], whole, calls, target, request.sizes)
    count = len(variables)
    plan = replace(plan, inputs=plan.inputs[:count], constants=plan.inputs[count:])
    return _Compiled(plan, {x: buffer_of(tensor) for tensor, x in known.items()}, tuple(foldings))


def _optimized(
    piece: Piece,
    weights: Mapping[Tensor, _Weight],
    statistics: Mapping[Tensor, Tensor],
    target: Target,
    request: _Request,
) -> tuple[Graph, Sequence[Tensor]]:
    """Its graph and what that takes: the piece's operands, and the `statistics` of its weights."""
    own = {
        at: statistics[tensor] for at, tensor in enumerate(piece.operands) if tensor in statistics
    }
    operands = (*piece.operands, *own.values())
    positions = tuple(at for at, tensor in enumerate(operands) if tensor in weights)
    passes = graph_passes(target, positions)
    if precision := request.precision:
        pairs = tuple(itertools.chain(*zip(own, itertools.count(len(piece.operands)))))
        passes.insert(0, ReducePrecision(target, precision.name, positions, precision.kept, pairs))
    graph = replace(piece.graph, inputs=(*piece.graph.inputs, *own.values()))
    sources = {at: weights[x][1] for at, x in enumerate(piece.operands) if x in weights}
    uniform = request.zero_points
    numbers = {graph.inputs[at]: uniform[n] for at, n in sources.items() if n in uniform}
    tied = [at for at, position in sources.items() if position in request.tables]
    graph = with_both_uses(with_numbers(graph, numbers), tied)
    optimized = as_unit(run_passes(graph, passes))
    assert isinstance(optimized, Graph)
    return with_own_uses(optimized, tied), operands


def _folded(
    folding: _Folding, weights: Mapping[_Weight, np.ndarray], store: Weights
) -> list[np.ndarray]:
    data = {tensor: weights[each] for tensor, each in folding.weights.items()}
    folded = store.folded(folding.once, data, _evaluate)
    return [folded[x] if x in folded else store.copy_of(data[x]) for x in folding.constants]


def _fuse_and_plan(
    inputs: Sequence[Tensor],
    whole: Scope[Piece],
    graphs: Mapping[Piece, tuple[Graph, Sequence[Tensor]]],
    target: Target,
    sizes: Sequence[DynamicSize],
) -> Plan:
    """`graphs` has what each piece has become, and what that takes."""
    apart = dict.fromkeys(graphs, tuple[str, ...]())
    while True:
        with context():
            fused = {x: (_fused(y, target, apart[x]), takes) for x, (y, takes) in graphs.items()}
            try:
                return plan_of(link(inputs, whole, fused, target), target, sizes)
            except KernelTooLarge as error:  # fusion goes by an estimate
                if len(error.kernel.stages) == 1:
                    raise
                for piece, (graph, _) in fused.items():
                    same = (k for k in graph.kernels if k.fingerprint == error.kernel.fingerprint)
                    apart[piece] += tuple(kernel.name for kernel in same)


def _fused(graph: Graph, target: Target, apart: tuple[str, ...]) -> FusedGraph:
    with progress.working("fusing"):
        fused = as_unit(run_passes(graph, fusion_passes(target, apart)))
    assert isinstance(fused, FusedGraph)
    return fused


def _evaluate(graph: Graph, data: Data) -> Data:
    """Run a graph of static shapes on this machine."""
    whole = cut(graph, None)
    graphs = dict.fromkeys(pieces_of(whole), (graph, graph.inputs))
    # The number of cores decides how sums are split, and so how they round.
    target = host().set(cores=1)
    compute = functools.partial(_fuse_and_plan, graph.inputs, whole, graphs, target, ())
    plan = cache.remembered("folding", target, lambda: graph.fingerprint, compute)
    layout = plan.layout()
    results = [aligned_bytes(layout.nbytes[buffer]) for buffer in plan.outputs]
    for result in results:
        result.fill(0)  # gaps between elements would otherwise carry old memory into the file
    executor_for(plan, {}).run(layout, [*(data[tensor] for tensor in graph.inputs), *results])
    return dict(zip(graph.outputs, results))
