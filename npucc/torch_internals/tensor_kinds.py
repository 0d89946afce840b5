"""The ways in which a tensor can be more than strided memory."""

from typing import Any

import torch
from torch.autograd import forward_ad

from npucc.torch_internals import relying_on

with relying_on("tensor subclasses and wrappers"):
    from torch._C import _has_storage
    from torch._C._functorch import is_functorch_wrapped_tensor as is_transformed
    from torch._subclasses import FakeTensor
    from torch.autograd.forward_ad import _current_level  # noqa: F401 (read anew on each call)
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    is_lazy_zero = torch.Tensor._is_zerotensor

__all__ = [
    "has_tangent",
    "in_dual_level",
    "inner_tensors",
    "is_dense",
    "is_lazy_zero",
    "is_plain",
    "is_transformed",
    "storage_of",
    "was_written",
]


def is_dense(x: torch.Tensor) -> bool:
    """Whether the tensor's elements lie at its strides in a storage of its own."""
    is_wrapper = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not is_wrapper and not x.is_nested and _has_storage(x)


def is_plain(x: torch.Tensor) -> bool:
    """Whether a tensor, real or fake, is of no subclass and no wrapper."""
    kinds = torch.Tensor, torch.nn.Parameter, FakeTensor
    return type(x) in kinds and not (x.is_nested or is_transformed(x) or is_lazy_zero(x))


def storage_of(x: torch.Tensor) -> int | None:
    """A number that a tensor, real or fake, shares with its views alone."""
    return x.untyped_storage()._cdata if _has_storage(x) else None


def inner_tensors(x: Any) -> list[Any]:
    """What a wrapper subclass or a sparse tensor keeps its elements in."""
    if is_traceable_wrapper_subclass(x):
        return [getattr(x, name) for name in x.__tensor_flatten__()[0]]
    if x.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        return [x.detach().values()]
    return [x._values()] if x.is_sparse else []


def was_written(x: torch.Tensor) -> bool:
    """Whether an in-place op may have touched the tensor or a view of it."""
    return x.is_inference() or x._version > 0


def in_dual_level() -> bool:
    """Whether forward-mode AD is on."""
    return forward_ad._current_level >= 0


def has_tangent(x: torch.Tensor) -> bool:
    return in_dual_level() and forward_ad.unpack_dual(x).tangent is not None
