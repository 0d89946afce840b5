"""The backend of `torch.compile(model, backend="npucc")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from npucc.dialects.targets import Target
from npucc.dynamo.graphs import compile_dynamo_graph, uses_npu
from npucc.dynamo.regions import parse_target
from npucc.runtime.errors import OptionError
from npucc.torch_internals.transformers import trace_stacks_for

_DEFAULTS = {"target": "cpu", "fallback": True}

# These tell Inductor how hard to tune and whether to use CUDA graphs. We have neither choice.
_MODES = ["default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one graph that Dynamo captured."""
    if mode is not None and mode not in _MODES:
        raise OptionError(f"unknown mode {mode!r}: torch has {_MODES}")
    device_options = {"target": torch.get_device_module("npu").target()} if uses_npu(module) else {}
    target, fallback = _parse({**device_options, **(options or {})})
    return compile_dynamo_graph(module, example_inputs, target, fallback)


trace_stacks_for(backend)


def _parse(options: Mapping[str, Any]) -> tuple[Target, bool]:
    if unknown := [name for name in options if name not in _DEFAULTS]:
        raise OptionError(f"unknown options {unknown}: npucc has {list(_DEFAULTS)}")
    chosen = {**_DEFAULTS, **options}
    if not isinstance(chosen["fallback"], bool):
        raise OptionError(f"the option 'fallback' is True or False, not {chosen['fallback']!r}")
    try:
        return parse_target(str(chosen["target"])), chosen["fallback"]
    except ValueError as error:
        raise OptionError(str(error)) from None
