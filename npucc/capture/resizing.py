"""Keeps `interpolate` whole. torch would rewrite it as a lookup of every corner of every output."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npucc.passes.lowering.resizing import RESIZES
from npucc.torch_internals.decomposition_tables import (
    Decompositions,
    resized_shape,
    suggest_memory_format,
)

aten = torch.ops.aten

_SMALL = 128


@torch.library.custom_op("npucc::resize_backward", mutates_args=())
def resize_backward(
    name: str, grad: Tensor, shape: Sequence[int], aligned: bool, factors: Sequence[float]
) -> Tensor:
    """The gradient of the op called `name`. torch's own ops for that fix every dynamic size."""
    options = [aligned] * ("nearest" not in name) + [factor or None for factor in factors]
    gradient = getattr(aten, f"{name}_backward")(grad, grad.shape[2:], shape, *options)
    return _empty_gradient(name, grad, shape).copy_(gradient)


@resize_backward.register_fake
def _empty_gradient(name: str, grad: Tensor, shape: Sequence[int], *options: Any) -> Tensor:
    layout = suggest_memory_format(grad)
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)


def _backward(name: str, grad: Tensor, size: Any, shape: Sequence[int], *options: Any) -> Tensor:
    aligned, *factors = (False, *options) if "nearest" in name else options
    factors += [None] * (len(size) - len(factors))
    return resize_backward(name, grad, shape, aligned, [factor or 0.0 for factor in factors])


def _with_size(name: str, x: Tensor, size: Sequence[int] | None, *options: Any) -> Tensor:
    """The overload `vec` takes either a size or factors, and the default one takes both."""
    *aligned, factors = options
    size = resized_shape(x.shape, size, factors)
    if factors and name.startswith("upsample_nearest"):
        factors = [
            None if factor % 1 and 1 < factor < 3 and _is_overruled(x, size, dim) else factor
            for dim, factor in enumerate(factors)
        ]
    return getattr(aten, name).default(x, size, *aligned, *factors or ())


def _is_overruled(x: Tensor, size: Sequence[int], dim: int) -> bool:
    """One of eager's kernels for the nearest element ignores the factor at these sizes."""
    if size[dim] != x.shape[2 + dim] and size[dim] != 2 * x.shape[2 + dim]:
        return False
    is_channels_last = suggest_memory_format(x) != torch.contiguous_format and x.shape[1] > 3
    return bool(is_channels_last or (len(size) == 2 and sum(size) <= _SMALL))


WITH_SIZES: Decompositions = {
    getattr(aten, name).vec: functools.partial(_with_size, name) for name in RESIZES
}
RESIZE_GRADIENTS: Decompositions = {
    getattr(aten, f"{name}_backward").default: functools.partial(_backward, name)
    for name in RESIZES
}
