"""Ops on lists of tensors, such as `_foreach_add`, as the same op on each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npucc.torch_internals.decomposition_tables import Decompositions
from npucc.torch_internals.operators import aten_ops_named, writes_an_operand

aten = torch.ops.aten

_WITH_FACTORS_AS_DATA = aten._foreach_addcdiv.Tensor, aten._foreach_addcmul.Tensor  # never traced


def for_each(function: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
    """Whatever is not a list is the same for all."""
    count = next(len(each) for each in arguments if isinstance(each, list | tuple))
    lists = (each if isinstance(each, list | tuple) else [each] * count for each in arguments)
    return [function(*own, **options) for own in zip(*lists, strict=True)]


def _scaled(op: Callable[..., Tensor], x: Tensor, y: Tensor, z: Tensor, value: Any = 1) -> Tensor:
    return op(x, y, z, value=value)


def _norm(x: Tensor, order: Any = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, order, dtype=dtype)


def _sum_of_powers(x: Tensor, order: Any = 2, dtype: torch.dtype | None = None) -> Tensor:
    return widened(x.abs().to(dtype or x.real.dtype)).pow(order).sum().to(dtype or x.real.dtype)


def widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


_SINGLE: dict[str, Callable[..., Tensor]] = {
    "addcdiv": functools.partial(_scaled, torch.addcdiv),
    "addcmul": functools.partial(_scaled, torch.addcmul),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "powsum": _sum_of_powers,
    "zero": torch.zeros_like,
}


def _foreach(name: str) -> Callable[..., list[Tensor]]:
    return functools.partial(for_each, _SINGLE.get(name) or getattr(torch, name))


def _unscale(grads: Sequence[Tensor], found: Tensor, factor: Tensor) -> tuple[list[Tensor], Tensor]:
    for grad in grads:
        found = found.where(grad.isfinite().all(), 1)
    return [grad * factor.reshape(()) for grad in grads], found


def for_lists() -> Decompositions:
    table: Decompositions = {
        op: _foreach(op.overloadpacket.__name__.removeprefix("_foreach_"))
        for op in aten_ops_named("_foreach_")
        if not writes_an_operand(op) and op not in _WITH_FACTORS_AS_DATA
    }
    table[aten._amp_foreach_non_finite_check_and_unscale.default] = _unscale
    return table
