"""AOTAutograd, which turns a module into functional aten graphs for the two passes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from npucc.torch_internals import autograd_cache, double_backward, relying_on
from npucc.torch_internals.decomposition_tables import used_before_autograd
from npucc.torch_internals.dynamo import compile_lock, takes_a_list
from npucc.torch_internals.repeated_draws import draws_kept_apart

with relying_on("AOTAutograd"):
    from torch._functorch import config
    from torch._functorch._aot_autograd import runtime_wrappers
    from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
    from torch._functorch._aot_autograd.input_output_analysis import compute_overlapping_inputs
    from torch._functorch._aot_autograd.runtime_wrappers import (
        mark_dynamo_propagated_dynamic_indices as mark_dynamic,
    )
    from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta
    from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._guards import TracingContext, tracing
    from torch._subclasses import fake_tensor

__all__ = [
    "Effects",
    "dense_gradients",
    "is_gradient",
    "mark_dynamic",
    "separate_inputs",
    "trace",
    "without_dynamo",
]

Function = Callable[..., Any]


@dataclass(frozen=True)
class Effects:
    """What a forward graph does besides computing fresh results."""

    input_count: int
    written: frozenset[int]
    aliases: tuple[int, ...]  # results that are made anew as views of inputs
    dynamic_dims: dict[int, set[int]]  # by the position of the result
    needs_wrappers: bool  # if not, they only mark those dims, and cost microseconds a call


def trace(
    module: torch.nn.Module,
    inputs: Sequence[Any],
    decompositions: Mapping[Any, Function],
    compile_forward: Callable[[GraphModule, Effects], Function],
    compile_backward: Callable[[GraphModule], Function],
    revise_saved: Callable[[Graph, Graph, int, set[Node]], None],
    store: autograd_cache.EntryStore | None = None,
) -> tuple[Function, Function, Effects]:
    """The module as a function over its compiled graphs, which end with their writes to inputs.

    With that come the forward graph's own function, and its effects. Both may be from the `store`.
    """
    forwards: list[tuple[Function, Effects]] = []

    def adopt_forward(compiled: tuple[Function, Effects]) -> Function:
        forwards[:] = [compiled]
        return make_boxed_func(compiled[0])

    def adopt_backward(function: Function) -> Function:
        return torch.compiler.disable(make_boxed_func(function))

    def forward(gm: GraphModule, example_inputs: Any, training: bool = True) -> Function:
        # No kernel overwrites a saved tensor, so any backward pass may retain its graph.
        (_metadata().bw_donated_idxs or []).clear()
        compiled = compile_forward(gm, effects := _effects(training)), effects
        return autograd_cache.mark(adopt_forward(compiled), store, compiled)

    @torch.compiler.disable
    def backward(gm: GraphModule, example_inputs: Any) -> Function:
        with compile_lock:  # this runs in the first backward pass, when Dynamo has let go of it
            function = compile_backward(gm)
            return autograd_cache.mark(adopt_backward(function), store, function)

    def partition(joint: GraphModule, *args: Any, **options: Any) -> tuple[GraphModule, ...]:
        results = joint.graph.output_node().meta["desc"]
        written = [x.mutated_input for x in results if isinstance(x, InputMutationAOTOutput)]
        with draws_kept_apart(joint.graph):
            graphs = min_cut_rematerialization_partition(joint, *args, **options)
        inputs = graphs[0].graph.find_nodes(op="placeholder")
        written_later = {node for node in inputs if node.meta.get("desc") in written}
        revise_saved(graphs[0].graph, graphs[1].graph, options["num_fwd_outputs"], written_later)
        for graph in graphs:
            graph.recompile()
        return graphs

    # By default it traces the backward pass under the autocast of the forward one, unlike eager.
    autocast = config.backward_pass_autocast
    autocast = "off" if autocast == "same_as_forward" else autocast
    with (
        config.patch(backward_pass_autocast=autocast),
        double_backward.always_refused(),
        used_before_autograd(decompositions),
        autograd_cache.using(store, module, adopt_forward, adopt_backward) as cached,
    ):
        function = aot_module_simplified(
            module,  # type: ignore[arg-type]
            inputs,
            fw_compiler=cached(forward),
            bw_compiler=backward,
            inference_compiler=functools.partial(forward, training=False),
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,  # or autograd records writes under no_grad
        )
    flat = (lambda *arguments: function(list(arguments))) if takes_a_list(module) else function
    return flat, *forwards[0]


def dense_gradients() -> contextlib.AbstractContextManager[None]:
    """Have `trace` take gradients that are dense, and not copy them to their results' strides."""
    return config.patch(guess_tangent_strides_as_outputs=False)


@contextlib.contextmanager
def separate_inputs() -> Iterator[None]:
    """Have `trace` take views of one storage as they are, and not merge those that may overlap."""
    tracer = threading.get_ident()

    def overlapping(*args: Any, **kwargs: Any) -> set[int]:
        is_ours = threading.get_ident() == tracer  # other backends' graphs ask as they run
        return set() if is_ours else compute_overlapping_inputs(*args, **kwargs)

    runtime_wrappers.compute_overlapping_inputs = overlapping
    try:
        yield
    finally:
        runtime_wrappers.compute_overlapping_inputs = compute_overlapping_inputs


def _metadata() -> Any:
    return TracingContext.get().fw_metadata


def _effects(training: bool) -> Effects:
    found = _metadata()
    inputs, outputs = found.input_info, found.output_info
    written = [n for n, x in enumerate(inputs) if x.mutates_data or x.mutates_metadata]
    fresh = (OutputType.non_alias, OutputType.unsafe_view_alias)
    needs_wrappers = bool(
        training
        or found.mutated_inp_runtime_indices
        or any(output.output_type not in fresh for output in outputs)
        or not all(isinstance(each, PlainTensorMeta) for each in found.subclass_fw_graph_out_meta)
        or found.num_intermediate_bases
        or found.tokens
        or found.is_rng_op_functionalized
        or found.grad_enabled_mutation is not None
    )
    dynamic_dims = {n: x.dynamic_dims for n, x in enumerate(outputs) if x.dynamic_dims}
    first = len(found.tokens) + len(found.mutated_inp_runtime_indices)
    of_inputs = (OutputType.alias_of_input, OutputType.is_input)
    aliases = tuple(n for n, x in enumerate(outputs, first) if x.output_type in of_inputs)
    return Effects(len(inputs), frozenset(written), aliases, dynamic_dims, needs_wrappers)


@contextlib.contextmanager
def without_dynamo(symbolic_floats: bool) -> Iterator[None]:
    """The context that Dynamo would set up for `trace`, with static shapes."""
    shape_env = ShapeEnv() if symbolic_floats else None
    mode = fake_tensor.FakeTensorMode(shape_env=shape_env, static_shapes=True)
    with tracing(TracingContext(mode)):
        yield


def is_gradient(placeholder: Node) -> bool:
    """Whether an input of a backward graph is the gradient of a result."""
    return placeholder.name.startswith("tangents")
