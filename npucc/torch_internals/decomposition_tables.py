"""How torch rewrites its operators in terms of others."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph

from npucc.torch_internals import relying_on
from npucc.torch_internals.operators import OpOverload

with relying_on("tables of decompositions"):
    from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
    from torch._decomp.decompositions import upsample_compute_output_size as resized_shape
    from torch._export import utils as export_utils
    from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia
    from torch._prims_common import suggest_memory_format
    from torch.fx.experimental.proxy_tensor import make_fx

    _AUTOGRAD = torch._C.DispatchKey.Autograd
    _COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

__all__ = ["resized_shape", "suggest_memory_format"]

_ATEN = torch.ops.aten
BEFORE_AUTOGRAD = (
    _ATEN.hardshrink.default,
    _ATEN.softshrink.default,
    _ATEN._pad_circular.default,
    _ATEN.index_fill.int_Tensor,
    _ATEN.index_fill_.int_Tensor,
)
"""Tracing decomposes these or takes their gradients before it looks at any table."""

Decompositions = dict[OpOverload, Callable[..., Any]]


def core_decompositions(others: Sequence[Any]) -> Decompositions:
    """Those that lead to torch's core set of ops, and those of some other ops."""
    table = {**_core_aten_decompositions_post_autograd(), **get_decompositions(others)}
    return {op: function for op, function in table.items() if isinstance(op, OpOverload)}


def composite_decompositions() -> Decompositions:
    """For the ops that have no kernel of their own, such as `linear`, which export keeps whole."""
    return {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops()}  # type: ignore[misc]


def traced(function: Callable[..., Any], fakes: Sequence[Any], table: Decompositions) -> Graph:
    """The ops that a function calls on these fake tensors, with their results as values."""
    with fakes[0].fake_mode, torch.no_grad():
        return make_fx(function, table)(*(x.detach() for x in fakes)).graph


def _or_own(op: OpOverload, decompose: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = decompose(*args, **kwargs)
    return op._op_dk(_AUTOGRAD, *args, **kwargs) if result is NotImplemented else result


@contextlib.contextmanager
def used_before_autograd(table: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Have tracing follow `table` for those ops too, and for resizes, which it then keeps whole."""
    resizes = [op for op in table if op.name().endswith(".vec") and "upsample" in op.name()]
    changes = {}
    for op in (*BEFORE_AUTOGRAD, *resizes):
        keys = [_AUTOGRAD, *[_COMPOSITE] * op.has_kernel_for_dispatch_key(_COMPOSITE)]
        changes[op] = op.py_kernels | dict.fromkeys(keys, functools.partial(_or_own, op, table[op]))
    for op in (each.overloadpacket.default for each in resizes):
        changes[op] = {k: op.py_kernels[k] for k in op.py_kernels.keys() - {_AUTOGRAD, _COMPOSITE}}
    # torch lists the composite ops once in a process, so its list must not be made in here.
    composites = export_utils._collect_all_valid_cia_ops_for_aten_namespace() - {
        each.overloadpacket.default for each in resizes
    }
    with contextlib.ExitStack() as stack:
        listing = "_collect_all_valid_cia_ops_for_aten_namespace"
        stack.enter_context(mock.patch.object(export_utils, listing, lambda: composites))
        for op, kernels in changes.items():
            stack.enter_context(mock.patch.dict(op.py_kernels, kernels, clear=True))
            stack.enter_context(mock.patch.dict(op._dispatch_cache, clear=True))
        yield
