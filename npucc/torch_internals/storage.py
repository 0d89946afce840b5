"""The guards and allocators of Inductor's wrappers, which bypass the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

from npucc.torch_internals import relying_on

with relying_on("tensor guards and allocators"):
    _native: Any = torch._C
    _TensorGuards = _native._dynamo.guards.TensorGuards
    empty_strided = _native._dynamo.guards._empty_strided_cpu
    reinterpret = _native._dynamo.guards._reinterpret_tensor
    without_dispatch_modes = _native._DisableTorchDispatch
    use_count = _native._storage_Use_Count


def guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A test for tensors of the same types, dispatch keys, dtypes, shapes and strides."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def handle(storage: torch.UntypedStorage) -> int:
    """The address that `use_count` takes, which all tensors on the storage have in common."""
    return storage._cdata
