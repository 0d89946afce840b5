"""How a fused op is defined, and what the definitions share."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from npucc.runtime.errors import InputError
from npucc.torch_internals.device_dispatch import without_autocast

Arguments = ParamSpec("Arguments")
Results = TypeVar("Results")

_LIBRARY = torch.library.Library("npucc", "DEF")


def define(
    library: torch.library.Library, definition: Callable[..., Any], schema: str = ""
) -> None:
    """Add an op with the function's name and signature, which stands for the ops that it calls."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with without_autocast():  # a definition chooses its own precision
            return definition(*args, **kwargs)

    name = definition.__name__
    library.define(name + (schema or torch.library.infer_schema(definition, mutates_args=())))
    library.impl(name, run, "CompositeImplicitAutograd")


def fused_op(definition: Callable[Arguments, Results]) -> Callable[Arguments, Results]:
    define(_LIBRARY, definition)
    op = getattr(torch.ops.npucc, definition.__name__).default

    @functools.wraps(definition)
    def call(*args: Any, **kwargs: Any) -> Results:
        return op(*args, **kwargs)

    return call


def widened(x: Tensor) -> Tensor:
    require(x.is_floating_point(), f"expected a floating-point tensor, not {x.dtype}")
    return x.to(torch.promote_types(x.dtype, torch.float32))


def halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    require(x.shape[dim] % 2 == 0, f"axis {dim} must have an even size, to be cut in two")
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half), x.narrow(dim, half, half)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)
