"""Torch tensors as the arguments and results of a compiled call."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from npucc.runtime.arrays import Arrays, Form, viewed
from npucc.runtime.errors import InputError
from npucc.runtime.memory import POOLED_BYTES, Block, borrow, bytes_at

# The guards and allocators that Inductor's wrappers use, which bypass the dispatcher.
_guards: Any = torch._C._dynamo.guards


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class _TensorBlock(Block):
    """An ordinary storage of exactly the right size, so that results are just like eager's."""

    def __init__(self, nbytes: int) -> None:
        self._storage = torch.UntypedStorage(nbytes, device="cpu")
        self._handle, self.address = self._storage._cdata, self._storage.data_ptr()
        self._nbytes = nbytes
        self._templates: dict[torch.dtype, torch.Tensor] = {}
        self._own_references = 0

    def view(self, dtype: torch.dtype, form: Form) -> torch.Tensor:
        if dtype not in self._templates:
            with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
                template = _guards._empty_strided_cpu((0,), (1,), dtype).set_(self._storage)
            self._templates[dtype] = template
            self._own_references = sys.getrefcount(self._storage)
        return _guards._reinterpret_tensor(self._templates[dtype], form.shape, form.strides, 0)

    def is_idle(self) -> bool:
        return (
            torch._C._storage_Use_Count(self._handle) == 1 + len(self._templates)
            and sys.getrefcount(self._storage) == self._own_references
        )

    def is_intact(self) -> bool:
        """A borrower may have resized the storage, or moved it to memory that others map."""
        storage = self._storage
        return (
            storage.data_ptr() == self.address
            and storage.nbytes() == self._nbytes
            and storage.resizable()
        )


class Tensors(Arrays):
    address_of = staticmethod(torch.Tensor.data_ptr)

    def dtype_of(self, name: str, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            raise InputError(f"{name} must be a tensor, not {type(value).__name__}")
        if not value.is_cpu:
            raise InputError(f"{name} is on {value.device}, but the program takes CPU tensors")
        is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or value.is_nested or not torch._C._has_storage(value):
            raise InputError(f"{name} must be a dense tensor with memory of its own")
        return dtype_name(value.dtype)

    def fits(self, value: Any, form: Form) -> bool:
        is_plain = not (value.is_neg() or value._is_zerotensor())
        return is_plain and form.is_laid_out_as(value.stride())

    def guard(self, values: Sequence[Any]) -> Callable[..., bool]:
        if len(set(map(id, values))) == len(values):
            return _guard(*values)
        each = list(map(_guard, values))  # torch's guard refuses a tensor that it sees twice
        return lambda *arguments: all(map(operator.call, each, arguments))

    def allocator(self, form: Form) -> Callable[[], torch.Tensor]:
        dtype = getattr(torch, form.dtype)
        if form.nbytes not in POOLED_BYTES:
            return functools.partial(_guards._empty_strided_cpu, form.shape, form.strides, dtype)
        view = functools.partial(_TensorBlock.view, dtype=dtype, form=form)
        return functools.partial(borrow, _TensorBlock, form.nbytes, view)

    def assign(self, destination: Any, source: Any) -> None:
        with torch.no_grad():
            destination.copy_(source)

    def as_numpy(self, value: Any) -> np.ndarray:
        value = value.resolve_neg()  # not by `.numpy()`, after which a tensor can never be resized
        shape, strides = tuple(value.shape), value.stride()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides))
        nbytes = (last + 1) * value.itemsize if value.numel() else 0
        form = Form("", dtype_name(value.dtype), shape, strides, nbytes)
        return viewed(bytes_at(value.data_ptr(), nbytes, owner=value), form)

    def from_numpy(self, array: np.ndarray) -> torch.Tensor:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
