"""The allocators of Inductor's wrappers, which bypass the dispatcher."""

import ctypes
from typing import Any

import torch

from npucc.torch_internals import relying_on

_FIELD_BYTES = 64  # of a StorageImpl, up to its allocator

with relying_on("allocators"):
    _native: Any = torch._C
    empty_strided = _native._dynamo.guards._empty_strided_cpu
    reinterpret = _native._dynamo.guards._reinterpret_tensor
    without_dispatch_modes = _native._DisableTorchDispatch
    increment_versions = _native._increment_version
    use_count = _native._storage_Use_Count


def fields_of(storage: torch.UntypedStorage) -> ctypes.Array[ctypes.c_char]:
    """A live view of its counts of users, its address, its length and whether it may be resized.

    Comparing these bytes takes a tenth of the time that asking for each does.
    """
    return (ctypes.c_char * _FIELD_BYTES).from_address(handle(storage))


def handle(storage: torch.UntypedStorage) -> int:
    """The address that `use_count` takes, which all tensors on the storage have in common."""
    return storage._cdata
