"""Trace a module to functional aten graphs with AOTAutograd, and compile each of them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from npucc.capture import nodes
from npucc.capture.decompositions import decompositions
from npucc.capture.fused_optimizers import spell_out_optimizers
from npucc.dialects.targets import Target
from npucc.dynamo import custom_ops
from npucc.dynamo.backward import compile_backward
from npucc.dynamo.host import compile_with_host
from npucc.dynamo.saved import revise_saved
from npucc.dynamo.traces import store_for
from npucc.dynamo.writes import view_inputs_directly
from npucc.tensors.overlap import writes_interleave, writes_overlap
from npucc.torch_internals.aot_autograd import Effects, mark_dynamic, separate_inputs, trace
from npucc.torch_internals.dispatcher import is_autocast_on, without_modes
from npucc.torch_internals.symbols import (
    guard_or_false,
    guard_scalar,
    has_free_unbacked_symbols,
    is_ragged,
    statically_known_true,
)

aten = torch.ops.aten

_SIZE_LIMIT = 2**31 - 1  # below this, positions along a dimension are 32-bit integers
PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Traced:
    """A compiled module, which is right as long as the inputs that it writes overlap no other."""

    function: Callable[..., Any]
    written: frozenset[int]


class OverlappingInputs(Exception):
    """The example inputs already break that condition."""


def compile_module(
    module: torch.nn.Module,
    inputs: Sequence[Any],
    target: Target,
    fallback: bool,
    check_aliases: bool = False,
    in_place: bool = True,
) -> Traced:
    """Compile a module that takes and returns flat values, inside Dynamo or `without_dynamo`.

    Without `in_place`, all inputs are read before any is written, even if they overlap.
    """
    store = store_for(module, inputs, target, (fallback, check_aliases, in_place))
    spell_out_optimizers(module)
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    is_plain = all(type(x) in PLAIN for x in tensors)
    records_history = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    may_go_bare = is_plain and not is_autocast_on()

    def written_by(effects: Effects) -> frozenset[int]:
        same_inputs = effects.input_count == len(inputs)  # else some were opened or merged
        everything = frozenset(range(len(inputs)))
        return effects.written if same_inputs or not effects.written else everything

    def compile_forward(graph: GraphModule, effects: Effects) -> Callable[..., Any]:
        # A graph of merged inputs is right only for views that lie as the examples do.
        is_exact = is_plain and effects.input_count == len(inputs)
        clash = writes_overlap if is_exact else writes_interleave
        if effects.written and clash(inputs, written_by(effects)):
            raise OverlappingInputs
        _add_guards(graph.graph)
        if is_plain:
            view_inputs_directly(graph.graph, effects.aliases)
        if check_aliases:
            custom_ops.check_results(graph.graph)
        function = compile_with_host(graph, target, fallback, in_place)
        return function if is_plain else _without_modes(function)

    backward = functools.partial(compile_backward, target=target, fallback=fallback)
    interleave = is_plain and writes_interleave(inputs, range(len(inputs)))
    with separate_inputs() if interleave else nullcontext():  # its own test is not exact
        wrapped, forward, effects = trace(
            module, inputs, decompositions(), compile_forward, backward, revise_saved, store
        )
    written = written_by(effects)
    # A device's tensors are written through aliases, so only the wrappers can tell autograd.
    hides_writes = bool(written) and not all(x.is_cpu for x in tensors)
    needs_wrappers = effects.needs_wrappers or hides_writes or effects.input_count != len(inputs)
    if needs_wrappers or not may_go_bare:
        return Traced(wrapped, written)
    if records_history:  # but has no backward pass: it turns gradients off, as an optimizer does
        forward = torch.no_grad()(forward)
    dims = effects.dynamic_dims
    return Traced(_marking(forward, dims) if dims else forward, written)


def _add_guards(graph: Graph) -> None:
    """Assume what makes kernels simpler. Dynamo compiles again for a call that breaks it."""
    for size in map(nodes.value, graph.find_nodes(op="placeholder")):
        is_number = isinstance(size, torch.SymInt) and not is_ragged(size)
        if is_number and statically_known_true(size >= 0):
            guard_or_false(size < _SIZE_LIMIT)
    for node in graph.find_nodes(op="call_function", target=aten.linalg_vector_norm.default):
        for order in nodes.values(node.args[1:2]):
            if not has_free_unbacked_symbols(order):
                guard_scalar(order)


def _without_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    """AOTAutograd watches the first call with a dispatch mode that refuses tensor subclasses."""

    def run(*inputs: Any) -> Any:
        with without_modes():
            return function(*inputs)

    return run


def _marking(function: Callable[..., Any], dims: dict[int, set[int]]) -> Callable[..., Any]:
    """Have results say which of their dims are dynamic, for the graph that reads them next."""

    def marked(*inputs: Any) -> Any:
        results = function(*inputs)
        for position, dynamic in dims.items():
            mark_dynamic(results[position], dynamic)
        return results

    return marked
