"""What the kernels of a device need to know of the dispatcher and its ops."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from npucc.torch_internals import relying_on
from npucc.torch_internals.operators import OpOverload

with relying_on("table of kernels"):
    # Unlike `torch.autocast(enabled=False)`, this covers all devices and tracers do not see it.
    from torch._C import _DisableAutocast as without_autocast
    from torch._C import (
        _dispatch_get_all_op_names,
        _dispatch_has_kernel_for_dispatch_key,
        _should_allow_numbers_as_tensors,
    )
    from torch._library.utils import lookup_op as find_op

__all__ = [
    "base_name",
    "find_op",
    "has_kernel",
    "kernel",
    "ops_in",
    "takes_numbers_as_tensors",
    "without_autocast",
]


def ops_in(namespace: str) -> Iterator[OpOverload]:
    names = _dispatch_get_all_op_names()
    return (find_op(name) for name in names if name.startswith(f"{namespace}::"))


def base_name(op: OpOverload) -> str:
    """The name without namespace or overload."""
    return op._opname


def takes_numbers_as_tensors(op: OpOverload) -> bool:
    return _should_allow_numbers_as_tensors(op._opname)


def has_kernel(op: OpOverload, key: str) -> bool:
    return _dispatch_has_kernel_for_dispatch_key(op.name(), key)


def kernel(op: OpOverload, key: str) -> Callable[..., Any]:
    """The op's kernel for one dispatch key, whatever the device of its arguments."""
    return partial(op._op_dk, getattr(torch.DispatchKey, key))
