"""The backend of `torch.compile(model, backend="npucc")`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import GraphModule

from npucc.capture.dropout import remove_idle_dropout
from npucc.capture.overlap import writes_overlap
from npucc.capture.tracing import OverlappingInputs, compile_module
from npucc.dialects.targets import Target
from npucc.eager import OpByOp
from npucc.runtime.errors import OptionError

_DEFAULTS = {"target": "cpu", "fallback": True}


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one graph that Dynamo captured."""
    if mode is not None:
        raise OptionError(f"npucc has no modes, so mode={mode!r} means nothing to it")
    on_npu = uses_npu(module)
    device_options = {"target": torch.get_device_module("npu").target()} if on_npu else {}
    target, fallback = _parse({**device_options, **(options or {})})
    if remove_idle_dropout(module.graph):
        module.recompile()

    def op_by_op(*inputs: Any) -> Any:
        with nullcontext() if on_npu else OpByOp(target, fallback):  # the device does so itself
            return module(*inputs)

    try:
        traced = compile_module(module, example_inputs, target, fallback)
    except OverlappingInputs:
        return op_by_op
    if not traced.written:
        return traced.function

    # A functional graph reads every input as it was before the call. Dynamo has no guard against
    # a later call whose inputs overlap, where each op must see the writes of those before it.
    def guarded(*inputs: Any) -> Any:
        return (op_by_op if writes_overlap(inputs, traced.written) else traced.function)(*inputs)

    return guarded


def uses_npu(module: GraphModule) -> bool:
    """Whether any tensor in a graph from Dynamo is on the device of `npucc.npu`."""
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return any(isinstance(x, torch.Tensor) and x.device.type == "npu" for x in values)


def _parse(options: Mapping[str, Any]) -> tuple[Target, bool]:
    if unknown := [name for name in options if name not in _DEFAULTS]:
        raise OptionError(f"unknown options {unknown}: npucc has {list(_DEFAULTS)}")
    chosen = {**_DEFAULTS, **options}
    if not isinstance(chosen["fallback"], bool):
        raise OptionError(f"the option 'fallback' is True or False, not {chosen['fallback']!r}")
    try:
        return Target.parse(str(chosen["target"])), chosen["fallback"]
    except ValueError as error:
        raise OptionError(str(error)) from None
