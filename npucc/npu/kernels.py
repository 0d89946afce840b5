"""Registers Python functions as the device's kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable
def _untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """When compiled code leaves an op to eager, Dynamo would go on to trace that op's kernel."""
    return function(*args, **kwargs)


class Kernels(torch.library.Library):
    """The kernels for the ops of one namespace, which last as long as this object."""

    def __init__(self, namespace: str) -> None:
        super().__init__(namespace, "IMPL")

    def impl(self, op_name: Any, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        super().impl(op_name, _hidden(fn), *args, **kwargs)

    def fallback(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        super().fallback(_hidden(fn), *args, **kwargs)


def _hidden(kernel: Callable[..., Any]) -> Callable[..., Any]:
    is_marker = kernel is torch.library.fallthrough_kernel
    return kernel if is_marker else functools.partial(_untraced, kernel)
