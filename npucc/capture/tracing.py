"""Trace a module to functional aten graphs with AOTAutograd, and compile each of them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta, ViewAndMutationMeta
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    guard_scalar,
    has_free_unbacked_symbols,
    statically_known_true,
)

from npucc.capture import nodes
from npucc.capture.decompositions import decompositions
from npucc.capture.host import compile_graph
from npucc.capture.overlap import writes_overlap
from npucc.dialects.targets import Target

aten = torch.ops.aten

_SIZE_LIMIT = 2**31 - 1  # below this, positions along a dimension are 32-bit integers
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Traced:
    """A compiled module, which is right as long as the inputs that it writes overlap no other."""

    function: Callable[..., Any]
    written: frozenset[int]


class OverlappingInputs(Exception):
    """The example inputs already break that condition."""


def compile_module(
    module: torch.nn.Module, inputs: Sequence[Any], target: Target, fallback: bool
) -> Traced:
    """Compile a module that takes and returns flat values. Needs a current `TracingContext`."""
    written: frozenset[int] = frozenset()
    bare = None
    needs_wrappers = torch._C._is_any_autocast_enabled() or any(
        type(x) not in _PLAIN or (x.requires_grad and torch.is_grad_enabled())
        for x in inputs
        if isinstance(x, torch.Tensor)
    )

    def forward(graph: GraphModule, _: Any, inference: bool) -> Callable[..., Any]:
        nonlocal written, bare
        effects = TracingContext.get().fw_metadata
        assert effects is not None
        same_inputs = len(effects.input_info) == len(inputs)
        if mutated := effects.mutated_inp_runtime_indices:
            written = frozenset(mutated if same_inputs else range(len(inputs)))
            if writes_overlap(inputs, written):
                raise OverlappingInputs
        _add_guards(graph.graph)
        function = compile_graph(graph, target, fallback)
        if inference and same_inputs and not needs_wrappers and _is_pure(effects):
            bare = function
        return make_boxed_func(function)

    @torch.compiler.disable
    def backward(graph: GraphModule, _: Any) -> Callable[..., Any]:
        return torch.compiler.disable(make_boxed_func(compile_graph(graph, target, fallback)))

    wrapped = aot_module_simplified(
        module,  # type: ignore[arg-type]
        inputs,
        fw_compiler=functools.partial(forward, inference=False),
        bw_compiler=backward,
        inference_compiler=functools.partial(forward, inference=True),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
    )
    return Traced(bare or wrapped, written)


def _add_guards(graph: Graph) -> None:
    """Assume what makes kernels simpler. Dynamo compiles again for a call that breaks it."""
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(size := nodes.value(node), torch.SymInt) and statically_known_true(size >= 0):
            guard_or_false(size < _SIZE_LIMIT)
    for node in graph.find_nodes(op="call_function", target=aten.linalg_vector_norm.default):
        for order in nodes.values(node.args[1:2]):
            if not has_free_unbacked_symbols(order):
                guard_scalar(order)


def _is_pure(effects: ViewAndMutationMeta) -> bool:
    """Whether AOTAutograd's wrappers, which cost microseconds a call, would do nothing."""
    fresh = (OutputType.non_alias, OutputType.unsafe_view_alias)
    return (
        not effects.mutated_inp_runtime_indices
        and all(output.output_type in fresh for output in effects.output_info)
        and all(isinstance(each, PlainTensorMeta) for each in effects.subclass_fw_graph_out_meta)
        and not effects.num_intermediate_bases
        and not effects.tokens
        and not effects.is_rng_op_functionalized
        and effects.grad_enabled_mutation is None
    )
