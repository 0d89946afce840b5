"""Operators and their schemas."""

from typing import Any, TypeGuard

import torch

from npucc.torch_internals import relying_on

with relying_on("operator objects"):
    from torch._library.custom_ops import CustomOpDef
    from torch._ops import OpOverload, OpOverloadPacket

    ASSERT, ASSERT_WITH_MESSAGE = torch._assert_async, torch.ops.aten._assert_async.msg

__all__ = [
    "ASSERT",
    "ASSERT_WITH_MESSAGE",
    "OpOverload",
    "aten_ops_named",
    "is_custom",
    "is_random",
    "overloads",
    "parameters",
    "writes_an_operand",
]

_KNOWN_NAMESPACES = {"aten", "prims", "prim", "npucc", "profiler", "_c10d_functional"}


def parameters(op: OpOverload) -> list[torch.Argument]:
    return op._schema.arguments


def writes_an_operand(op: OpOverload) -> bool:
    return op._schema.is_mutable


def overloads(function: Any) -> list[OpOverload]:
    """The operators that a node's target may stand for: none, if it is a Python function."""
    if isinstance(function, CustomOpDef):
        return [function._opoverload]
    if isinstance(function, OpOverloadPacket):
        return [getattr(function, name) for name in function.overloads()]
    return [function] if isinstance(function, OpOverload) else []


def aten_ops_named(prefix: str) -> list[OpOverload]:
    """The out-of-place forms of torch's functions whose names start so."""
    names = sorted({name.removesuffix("_") for name in dir(torch) if name.startswith(prefix)})
    return [op for name in names for op in overloads(getattr(torch.ops.aten, name))]


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def is_custom(op: Any) -> TypeGuard[OpOverload]:
    """Whether all that we know of the operator is what its author declared."""
    return isinstance(op, OpOverload) and op.namespace not in _KNOWN_NAMESPACES
