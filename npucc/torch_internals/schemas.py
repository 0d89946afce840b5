"""aten's operators: their schemas, and how torch rewrites them in terms of others."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

Operator = OpOverload
"""One overload of an op, such as `aten.add.Tensor`."""

Decompositions = dict[Operator, Callable[..., Any]]


def named_arguments(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call in the order of the schema, with the defaults filled in."""
    given = {each.name: kwargs.get(each.name, each.default_value) for each in op._schema.arguments}
    return given | dict(zip(given, args))


def result_count(op: Operator) -> int:
    """A list of tensors is one result."""
    return len(op._schema.returns)


def writes_first_argument(op: Operator) -> bool:
    return any(each.is_write for each in op._schema.arguments[:1])


def core_decompositions(others: Sequence[Any]) -> Decompositions:
    """Those that lead to torch's core set of ops, and those of some other ops."""
    table = {**_core_aten_decompositions_post_autograd(), **get_decompositions(others)}
    return {op: function for op, function in table.items() if isinstance(op, Operator)}


def composite_decompositions() -> Decompositions:
    """For the ops that have no kernel of their own, such as `linear`, which export keeps whole."""
    return {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops()}  # type: ignore[misc]


@contextlib.contextmanager
def as_plain_eager() -> Iterator[None]:
    """Ops run on real tensors just as they are called, even in the middle of a trace."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield
