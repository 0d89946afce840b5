"""Python numbers that kernels compute, as tensors of rank 0.

These are floats that vary, such as `1 / math.sqrt(length)`, and numbers that are *data*: those that
a loop carries, that a branch returns, or that `item` takes from a tensor. Others are sizes.
"""

import math
import operator
from collections.abc import Iterable, Set
from typing import Any

import sympy
import torch
from torch.fx import Node

from npucc.capture import control, nodes
from npucc.torch_internals.operators import parameters
from npucc.torch_internals.schemas import named_arguments
from npucc.torch_internals.size_expressions import Symbolic, expression_of, symbolic_sqrt
from npucc.torch_internals.symbols import free_unbacked_symbols, has_free_unbacked_symbols

aten = torch.ops.aten

_ITEM = aten._local_scalar_dense.default

FLOAT_OPS: dict[Any, tuple[Any, ...]] = {
    operator.add: ("aten.add.Tensor", 1),
    operator.sub: ("aten.sub.Tensor", 1),
    operator.mul: ("aten.mul.Tensor",),
    operator.truediv: ("aten.div.Tensor",),
    operator.pow: ("aten.pow.Tensor_Tensor",),
    operator.neg: ("aten.neg",),
    math.sqrt: ("aten.sqrt",),
    symbolic_sqrt: ("aten.sqrt",),
    torch.sym_float: ("aten.clone",),
    torch.sym_max: ("aten.maximum",),
    torch.sym_min: ("aten.minimum",),
}
"""The op on tensors that stands for each, and the arguments that it takes besides."""

DATA_OPS: dict[Any, tuple[Any, ...]] = FLOAT_OPS | {
    **{getattr(operator, x): (f"aten.{x}.Tensor",) for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    operator.floordiv: ("aten.div.Tensor_mode", "floor"),
    operator.mod: ("aten.remainder.Tensor",),
    operator.and_: ("aten.bitwise_and.Tensor",),
    operator.or_: ("aten.bitwise_or.Tensor",),
    operator.abs: ("aten.abs",),
    torch.sym_not: ("aten.logical_not",),
    torch.sym_ite: ("aten.where.self",),
    torch.sym_sum: ("aten.add.Tensor", 1),
    _ITEM: ("aten.clone",),
}

BOUNDS = "index", "start", "end"
_TAKE_DATA_POSITIONS = aten.select, aten.select_scatter, aten.slice, aten.slice_scatter

DataSymbols = Set[sympy.Symbol]


def data_symbols(some: Iterable[Node]) -> DataSymbols:
    """Those that these nodes define: by control flow, by `item`, or from other such symbols."""
    found: set[sympy.Symbol] = set()
    for node in some:
        takes_data = found and any(is_data(each, found) for each in node.all_input_nodes)
        if takes_data or control.is_control(node) or node.target is _ITEM:
            found |= _unbacked([node, *control.inside(node)]) - _unbacked(node.all_input_nodes)
    return found


def is_data(value: Any, data: DataSymbols) -> bool:
    """For a number, or the node that has one."""
    if not data:
        return False
    value = nodes.value(value) if isinstance(value, Node) else value
    return isinstance(value, Symbolic) and not data.isdisjoint(expression_of(value).free_symbols)


def is_about_a_view(number: Any) -> bool:
    """Whether it comes of a view's offset or size, which torch asserts and a lowering checks."""
    if not isinstance(number, Node) or not nodes.is_number(number):
        return False
    is_asked = number.target in (aten.sym_storage_offset.default, aten.sym_size.int)
    is_new = is_asked and bool(_unbacked([number]))
    return is_new or any(map(is_about_a_view, number.all_input_nodes))


def has_unknown_bounds(node: Node) -> bool:
    """Whether it selects or slices where data says, which tracing only takes to be in range."""
    op: Any = node.target
    if getattr(op, "overloadpacket", None) not in _TAKE_DATA_POSITIONS:
        return False
    given = nodes.values(named_arguments(op, node.args, node.kwargs))
    if not has_free_unbacked_symbols(
        [x for name in BOUNDS if isinstance(x := given.get(name), Symbolic)]
    ):
        return False
    piece = given.get("src", nodes.value(node))  # the host finds the length of any other slice
    return "index" in given or not has_free_unbacked_symbols(piece.shape[given["dim"]])


def data_obstacle(node: Node, data: DataSymbols) -> str | None:
    """Why an op on tensors cannot be compiled, given that these symbols are no sizes."""
    if not data:
        return None
    layouts = (each for x in nodes.tensors(node) for each in (*x.shape, *x.stride()))
    if any(is_data(each, data) for each in layouts):
        return "the shape or layout of its result depends on data"
    op: Any = node.target
    for position, parameter in enumerate(parameters(op) if nodes.is_op(node) else ()):
        given = (
            node.args[position] if position < len(node.args) else node.kwargs.get(parameter.name)
        )
        is_taken = parameter.name in BOUNDS and has_unknown_bounds(node)
        is_value = any(kind in str(parameter.type) for kind in ("number", "Tensor"))
        if not (is_value or is_taken) and any(is_data(x, data) for x in nodes.leaves(given)):
            return f"its {parameter.name} depends on data"
    return None


def _unbacked(some: Iterable[Node]) -> set[sympy.Symbol]:
    values = (leaf for node in some for leaf in nodes.leaves(nodes.value(node)))
    return set(free_unbacked_symbols([x for x in values if isinstance(x, torch.Tensor | Symbolic)]))
