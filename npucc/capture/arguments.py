"""The arguments of an op as its lowering takes them."""

from typing import Any

import torch
from torch.fx import Node

from npucc.capture import nodes
from npucc.capture.numbers import BOUNDS, has_unknown_bounds
from npucc.torch_internals import operators
from npucc.torch_internals.symbols import statically_known_true

aten = torch.ops.aten

# The argument of each op that is a Python index into dimension `dim`.
_POSITIONS = {
    aten.slice.Tensor: "start",
    aten.slice_scatter.default: "start",
    aten.slice_backward.default: "start",
    aten.select.int: "index",
    aten.select_scatter.default: "index",
    aten.select_backward.default: "index",
}


def arguments_of(node: Node) -> list[tuple[Any, Any]]:
    """Each argument and its type in the order of the schema, with the defaults filled in."""
    op = node.target
    assert isinstance(op, operators.OpOverload)
    parameters = operators.parameters(op)
    given = {each.name: node.kwargs.get(each.name, each.default_value) for each in parameters}
    given.update(zip(given, node.args))
    types = [each.type for each in parameters]
    if has_unknown_bounds(node):
        types = [torch.TensorType.get() if x.name in BOUNDS else x.type for x in parameters]
    elif op in _POSITIONS:
        known = nodes.values(given)
        shape = known["input_sizes"] if "input_sizes" in known else known["self"].shape
        given[_POSITIONS[op]] = _from_start(known[_POSITIONS[op]], shape[known["dim"]])
    if op is aten.as_strided.default:
        x, offset = nodes.values((given["self"], given["storage_offset"]))
        given["storage_offset"] = 0 if offset is None else offset - x.storage_offset()
        given["order"] = nodes.memory_order(x)
        types.append(torch.ListType.ofInts())
    return list(zip(given.values(), types))


def _from_start(index: Any, extent: Any) -> Any:
    if index is None or statically_known_true(index >= 0):
        return index
    is_negative = (
        1 if statically_known_true(index < 0) else torch.sym_min(torch.sym_max(-index, 0), 1)
    )
    position = index + extent * is_negative
    return position if statically_known_true(position >= 0) else torch.sym_max(position, 0)
