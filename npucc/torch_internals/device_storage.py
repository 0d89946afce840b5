"""Tensors and storages of a device that is written in Python, over memory that it does not own."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npucc.torch_internals import relying_on

with relying_on("storages for a Python device"):
    from torch._subclasses.fake_tensor import FakeTensor

    _native: Any = torch._C
    _create_empty_tensor = _native._acc.create_empty_tensor
    _storage_at = _native._construct_storage_from_data_pointer
    _swap_bytes = _native.StorageBase._swap_data_ptr_
    _set_conj, _set_neg = _native._set_conj, _native._set_neg

    # UntypedStorage's own methods, for once they have been replaced.
    new_storage = _native.StorageBase.__new__
    resize_storage = _native.StorageBase.resize_


def blank_tensor(dtype: torch.dtype) -> Tensor:
    """An empty tensor on the device, made without the dispatcher."""
    return _create_empty_tensor((0,), dtype)


def borrow(storage: UntypedStorage, device: torch.device) -> UntypedStorage:
    """A storage that claims the same bytes for another device, and does not keep them alive."""
    return _storage_at(storage.data_ptr(), device, storage.nbytes())


def repoint(storage: UntypedStorage, bytes_of: UntypedStorage) -> None:
    """Move a storage, and so every view of it, to other bytes."""
    # torch swaps two storages only if their sizes agree or one is empty.
    for step in (UntypedStorage(), bytes_of):
        _swap_bytes(storage, borrow(step, storage.device))


def copy_signs(tensor: Tensor, like: Tensor) -> None:
    """Make a tensor a conjugated or negated view exactly if another is."""
    _set_conj(tensor, like.is_conj())
    _set_neg(tensor, like.is_neg())


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def fake_on(device: torch.device, fake: Tensor) -> Tensor:
    """An alias of a fake tensor that claims to be on another device."""
    twin: Any = fake.detach()
    twin.fake_device = device
    return twin
