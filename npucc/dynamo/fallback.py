"""Run a whole graph in eager, when it or the arguments of a call are beyond the compiler."""

from collections.abc import Callable
from typing import Any

import torch

from npucc.capture.support import report_fallback
from npucc.runtime.errors import CompileError, NpuccError
from npucc.torch_internals.dynamo import SIGNALS
from npucc.torch_internals.tensor_kinds import has_tangent, is_transformed

Function = Callable[..., Any]


def report_failure(error: Exception, fallback: bool) -> None:
    """Warn that a graph which failed to compile runs in eager, or raise if it may not."""
    if isinstance(error, (Warning, *SIGNALS)) or (isinstance(error, NpuccError) and not fallback):
        raise error
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if not fallback:
        raise CompileError(f"npucc cannot compile this graph: {summary}") from error
    report_whole_graph(f"compiling it raised {summary}", fallback)


def report_whole_graph(reason: str, fallback: bool) -> None:
    report_fallback(f"  a whole graph: {reason}", fallback)


def hidden_state(x: Any) -> str | None:
    """What a tensor carries that kernels would drop, and that tracing does not see."""
    if not isinstance(x, torch.Tensor):
        return None
    if is_transformed(x):
        return "an input comes from a torch.func transform"
    return "an input has a tangent of forward-mode AD" if has_tangent(x) else None


def eager_when(
    obstacle: Callable[[tuple[Any, ...]], str | None],
    compiled: Function,
    eager: Function,
    fallback: bool,
) -> Function:
    """A function that asks `obstacle` on each call, and reports each answer once."""
    reported: set[str] = set()

    def choose(*inputs: Any) -> Any:
        if not (reason := obstacle(inputs)):
            return compiled(*inputs)
        if reason not in reported:
            report_whole_graph(reason, fallback)
            reported.add(reason)
        return eager(*inputs)

    return choose
