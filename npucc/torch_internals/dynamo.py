"""What a backend needs from Dynamo."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from npucc.torch_internals import relying_on

with relying_on("Dynamo"):
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.exc import RestartAnalysis, SkipFrame
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import GlobalStateSource
    from torch._dynamo.utils import GmWrapper, flatten_graph_inputs
    from torch._guards import Guard, TracingContext

    _DUAL_LEVEL = GuardBuilder.DUAL_LEVEL

__all__ = ["SIGNALS", "compile_lock", "guard_on_dual_level", "takes_a_list", "with_flat_inputs"]

SIGNALS = (RestartAnalysis, SkipFrame)
"""Exceptions by which tracing talks to Dynamo. They are no failures."""


def guard_on_dual_level() -> None:
    """Have Dynamo compile again when forward-mode AD is switched on or off."""
    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(Guard(GlobalStateSource(), _DUAL_LEVEL))


def with_flat_inputs(
    module: GraphModule,
    inputs: Sequence[Any],
    compile_flat: Callable[[torch.nn.Module, Sequence[Any]], Callable[..., Any]],
) -> Callable[..., Any]:
    """Compile a graph that may take lists of tensors, as those of compiled autograd do."""
    if not any(isinstance(x, list | tuple | dict) for x in inputs):
        return compile_flat(module, inputs)

    def compile_boxed(flat: torch.nn.Module, flat_inputs: Sequence[Any]) -> Callable[..., Any]:
        function = compile_flat(flat, flat_inputs)
        return lambda arguments: function(*arguments)

    return flatten_graph_inputs(module, inputs, compile_boxed)


def takes_a_list(module: torch.nn.Module) -> bool:
    """Whether AOTAutograd's function for this module takes its arguments as one list."""
    return isinstance(module, GmWrapper)
