"""A call of an operator, read by its schema."""

from collections.abc import Mapping, Sequence
from typing import Any

from npucc.torch_internals.operators import OpOverload, parameters


def named_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Every argument in the order of the schema, with the defaults filled in."""
    given = {each.name: kwargs.get(each.name, each.default_value) for each in parameters(op)}
    return given | dict(zip(given, args))


def result_count(op: OpOverload) -> int:
    """A list of tensors is one result."""
    return len(op._schema.returns)
