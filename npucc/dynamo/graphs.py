"""Compile a graph from Dynamo, and choose on each call a way to run it that is right."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import GraphModule

from npucc import progress
from npucc.capture.control import modules_of
from npucc.capture.dropout import remove_idle_dropout
from npucc.capture.indices import index_by_item
from npucc.compiler.garbage import collecting_rarely
from npucc.dialects.targets import Target
from npucc.dynamo import custom_ops, examples
from npucc.dynamo.fallback import eager_when, hidden_state, report_failure, report_whole_graph
from npucc.dynamo.single_ops import OpByOp
from npucc.dynamo.tracing import OverlappingInputs, compile_module
from npucc.dynamo.unused import keep_unused_effects
from npucc.runtime.overlap import may_repeat
from npucc.tensors.overlap import writes_overlap
from npucc.torch_internals.aot_autograd import dense_gradients
from npucc.torch_internals.dynamo import guard_on_dual_level, with_flat_inputs
from npucc.torch_internals.size_expressions import has_dynamic_layout
from npucc.torch_internals.tensor_kinds import in_dual_level, was_written

Function = Callable[..., Any]


@progress.working("tracing")
@collecting_rarely()
def compile_dynamo_graph(
    module: GraphModule, inputs: Sequence[Any], target: Target, fallback: bool
) -> Function:
    guard_on_dual_level()
    if reason := _obstacle(module, inputs):
        report_whole_graph(reason, fallback)
        return module.forward
    try:
        _remove_idle_dropout(module)
        extra_results = keep_unused_effects(module.graph)
        index_by_item(module.graph)
    except Exception as error:
        report_failure(error, fallback)
        return module.forward
    module.recompile()
    compile_flat = functools.partial(_compile, module, target=target, fallback=fallback)
    function = with_flat_inputs(module, inputs, compile_flat)
    return (lambda *inputs: function(*inputs)[:-extra_results]) if extra_results else function


def uses_npu(module: GraphModule) -> bool:
    """Whether any tensor in a graph from Dynamo is on the device of `npucc.npu`."""
    return any(x.device.type == "npu" for x in examples.tensors(list(module.graph.nodes)))


def _remove_idle_dropout(module: GraphModule) -> None:
    """The bodies of higher-order ops may not return aliases, so they keep it unless they write."""
    for part in modules_of(module):
        if part is module or _has_a_write(part):
            remove_idle_dropout(part.graph)
            part.recompile()


def _has_a_write(module: GraphModule) -> bool:
    return any(map(was_written, examples.tensors(list(module.graph.nodes))))


def _obstacle(module: GraphModule, inputs: Sequence[Any]) -> str | None:
    """What tracing would accept, and get wrong."""
    if any("resize_storage_bytes_" in str(node.target) for node in module.graph.nodes):
        return "it resizes a storage"
    if any(isinstance(x, torch.Tensor) and x.is_mkldnn for x in inputs):
        return "an input has the layout of oneDNN"
    return None


def _compile(
    source: GraphModule,
    flat: torch.nn.Module,
    inputs: Sequence[Any],
    target: Target,
    fallback: bool,
) -> Function:
    """`flat` is `source` with any lists among its arguments opened."""
    on_npu = uses_npu(source)

    def op_by_op(*inputs: Any) -> Any:
        with nullcontext() if on_npu else OpByOp(target, fallback):  # the device does so itself
            return flat(*inputs)

    if custom_ops.writes_what_it_reads(source.graph):
        return op_by_op
    check_aliases = custom_ops.may_hide_a_write(source.graph)
    try:
        with dense_gradients() if _has_repeated_elements(source) else nullcontext():
            traced = compile_module(flat, inputs, target, fallback, check_aliases)
    except OverlappingInputs:
        return op_by_op
    except Exception as error:
        report_failure(error, fallback)
        return flat.forward
    if _enters_inference_mode(source) and any(_is_inference(inputs[n]) for n in traced.written):
        return op_by_op  # tracing drops the mode, outside which that write is refused
    function = traced.function
    if check_aliases:
        function = custom_ops.until_an_alias_shows(function, op_by_op)
    if traced.written:
        function = _unless_overlapping(function, op_by_op, traced.written)
        if custom_ops.has_a_write(source.graph):
            function = _unless_offset(function, op_by_op, traced.written, inputs)
    if in_dual_level():
        function = eager_when(_first_hidden_state, function, flat, fallback)
    return function


def _enters_inference_mode(module: GraphModule) -> bool:
    return any("_enter_inference_mode" in str(node.target) for node in module.graph.nodes)


def _is_inference(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_inference()


def _has_repeated_elements(module: GraphModule) -> bool:
    """Whether a gradient, if laid out like its tensor, could lose values: as for an `unfold`."""
    ends = [*module.graph.find_nodes(op="placeholder"), *module.graph.output_node().all_input_nodes]
    tensors = (x for x in examples.tensors(ends) if x.requires_grad and x.layout == torch.strided)
    return any(
        may_repeat(x.shape, x.stride())
        for x in tensors
        if not (x.is_nested or has_dynamic_layout(x))
    )


def _unless_overlapping(compiled: Function, op_by_op: Function, written: frozenset) -> Function:
    """A functional graph reads every input as it was before the call.

    Dynamo has no guard against a later call whose inputs overlap, where each op must see the writes
    of those before it.
    """
    return lambda *inputs: (op_by_op if writes_overlap(inputs, written) else compiled)(*inputs)


def _unless_offset(
    compiled: Function, op_by_op: Function, written: frozenset, example_inputs: Sequence[Any]
) -> Function:
    def has_offset(inputs: Sequence[Any]) -> bool:
        return any(torch.is_tensor(inputs[n]) and inputs[n].storage_offset() for n in written)

    if has_offset(example_inputs):
        return op_by_op
    return lambda *inputs: (op_by_op if has_offset(inputs) else compiled)(*inputs)


def _first_hidden_state(inputs: Sequence[Any]) -> str | None:
    return next(filter(None, map(hidden_state, inputs)), None)
