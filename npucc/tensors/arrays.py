"""Torch tensors as the arguments and results of a compiled call."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from npucc.runtime.arrays import Arrays, Form, viewed
from npucc.runtime.errors import InputError
from npucc.runtime.memory import POOLED_BYTES, Block, borrow, bytes_at
from npucc.tensors.overlap import span
from npucc.torch_internals import native_tensors, profiler
from npucc.torch_internals import storage as native
from npucc.torch_internals.tensor_kinds import is_dense, is_lazy_zero


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _TensorBlock(Block):
    """An ordinary storage of exactly the right size, so that results are just like eager's."""

    def __init__(self, nbytes: int) -> None:
        self._storage = torch.UntypedStorage(nbytes, device="cpu")
        self._handle, self.address = native.handle(self._storage), self._storage.data_ptr()
        self._fields = native.fields_of(self._storage)
        self.templates: dict[torch.dtype, torch.Tensor] = {}
        self._own_references, self._fields_at_rest = 0, b""

    def add_template(self, dtype: torch.dtype) -> None:
        with native.without_dispatch_modes(), torch.inference_mode(False):
            self.templates[dtype] = native.empty_strided((0,), (1,), dtype).set_(self._storage)
        self._own_references = sys.getrefcount(self._storage)
        self._fields_at_rest = self._fields.raw

    def is_idle(self) -> bool:
        return (
            native.use_count(self._handle) == 1 + len(self.templates)
            and sys.getrefcount(self._storage) == self._own_references
        )

    def is_ready(self) -> bool:
        """A borrower may have resized the storage, or moved it to memory that others map."""
        return (
            self._fields.raw == self._fields_at_rest
            and sys.getrefcount(self._storage) == self._own_references
        )


class Tensors(Arrays):
    def __init__(self) -> None:
        self.address_of = native_tensors.builtins().address
        self.is_profiled, self.span = profiler.is_on, profiler.span

    def dtype_of(self, name: str, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            raise InputError(f"{name} must be a tensor, not {type(value).__name__}")
        if torch.nn.parameter.is_lazy(value):
            raise InputError(f"{name} is an uninitialized parameter or buffer")
        if not value.is_cpu:
            raise InputError(f"{name} is on {value.device}, but the program takes CPU tensors")
        if not is_dense(value):
            raise InputError(f"{name} must be a dense tensor with memory of its own")
        needed = span(value) and span(value) + value.storage_offset() * value.itemsize
        if (held := value.untyped_storage().nbytes()) < needed and not is_lazy_zero(value):
            raise InputError(f"{name} needs a storage of {needed} bytes, but its own has {held}")
        return dtype_name(value.dtype)

    def fits(self, value: Any, form: Form) -> bool:
        is_plain = not (value.is_neg() or is_lazy_zero(value))
        return is_plain and form.is_laid_out_as(value.stride())

    def guard(self, values: Sequence[Any], written: Sequence[int] = ()) -> Callable[..., bool]:
        pattern = native_tensors.pattern_of(values, list(map(span, values)))
        match = functools.partial(native_tensors.builtins().match, *pattern)
        if any(values[position].is_inference() for position in written):
            return lambda *arguments: torch.is_inference_mode_enabled() and match(*arguments)
        return match

    def are_plainly_apart(self, values: Sequence[Any], written: Sequence[int]) -> bool:
        return native_tensors.builtins().apart(written, *values) and all(
            isinstance(values[n], torch.Tensor) and values[n].is_contiguous() for n in written
        )

    def allocator(self, form: Form) -> Callable[[], torch.Tensor]:
        dtype = getattr(torch, form.dtype)
        if form.nbytes not in POOLED_BYTES:
            return functools.partial(native.empty_strided, form.shape, form.strides, dtype)
        shape, strides, reinterpret = form.shape, form.strides, native.reinterpret

        def view(block: _TensorBlock) -> torch.Tensor:
            if dtype not in block.templates:
                block.add_template(dtype)
            return reinterpret(block.templates[dtype], shape, strides, 0)

        return functools.partial(borrow, _TensorBlock, form.nbytes, view)

    def assign(self, destination: Any, source: Any) -> None:
        with torch.no_grad():
            destination.copy_(source)

    def require_writable(self, name: str, value: Any) -> None:
        if value.is_inference() and not torch.is_inference_mode_enabled():
            raise InputError(
                f"the model writes to {name}, which is an inference tensor, "
                "and so read-only outside inference mode"
            )
        if is_lazy_zero(value):
            raise InputError(f"the model writes to {name}, which is read-only")

    def note_writes(self, values: Iterable[Any]) -> None:
        native.increment_versions(values)

    def as_numpy(self, value: Any) -> np.ndarray:
        # Not by `.numpy()`, after which a tensor can never be resized.
        value = value.clone() if is_lazy_zero(value) else value.resolve_neg()
        shape, strides, nbytes = tuple(value.shape), value.stride(), span(value)
        form = Form("", dtype_name(value.dtype), shape, strides, nbytes)
        return viewed(bytes_at(value.data_ptr(), nbytes, owner=value), form)

    def from_numpy(self, array: np.ndarray) -> torch.Tensor:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
