"""Which nodes can become kernels on a target, and how to tell the user about the rest."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from npucc.capture import control, nodes, numbers
from npucc.capture.decompositions import decompositions
from npucc.capture.refusals import dtype_refusal, hidden_refusal, size_refusal
from npucc.dialects.dtypes import DType
from npucc.dialects.targets import Target
from npucc.passes.lowering import LOWERINGS
from npucc.runtime.errors import FallbackWarning, UnsupportedError
from npucc.torch_internals.operators import ASSERT_WITH_MESSAGE, OpOverload
from npucc.torch_internals.symbols import has_free_symbols, statically_known_true

aten = torch.ops.aten

# torch has next to no ops for the unsigned types wider than a byte, and we compute on none.
DTYPES = {
    getattr(torch, dtype.value): dtype
    for dtype in DType
    if dtype.bits == 8 or not dtype.is_unsigned
}

_IN_ITS_BODY = "in its body, "  # and then an op with a source line of its own


def obstacle(node: Node, target: Target, data: numbers.DataSymbols = frozenset()) -> str | None:
    """Why the op of this node cannot become a kernel, or None if it can."""
    for source in (node, *node.all_input_nodes):
        for tensor in nodes.tensors(source):
            if problem := tensor_obstacle(tensor, target):
                return problem
    if control.is_control(node):
        return _control_obstacle(node, target, numbers.data_symbols([node]))
    op = node.target
    if not isinstance(op, OpOverload) or nodes.lowering_name(op) not in LOWERINGS:
        if isinstance(op, OpOverload) and op in decompositions():
            return hidden_refusal(op, *nodes.values((node.args, node.kwargs))) or "no lowering"
        return "no lowering"
    given = (each for each in nodes.values(node.all_input_nodes) if isinstance(each, torch.SymBool))
    if not all(numbers.is_data(each, data) for each in given):
        return "an argument is a symbolic bool"
    args, kwargs = nodes.values((node.args, node.kwargs))
    if op in _RESTRICTIONS and (problem := _RESTRICTIONS[op](*args, **kwargs)):
        return problem
    return size_refusal(op, args, kwargs) or dtype_refusal(op, args, kwargs)


def import_obstacle(node: Node, target: Target, data: numbers.DataSymbols) -> str | None:
    """As `obstacle`, for any node of a graph that must compile whole."""
    if node.op == "placeholder" and nodes.is_tensor(node):
        return tensor_obstacle(nodes.value(node), target)
    if node.op == "get_attr" and not nodes.is_body(node):
        return "it is a tensor that the graph holds"
    if node.op != "call_function" or nodes.is_getitem(node) or is_ignored(node, data):
        return None
    on_numbers = numbers.DATA_OPS if numbers.is_data(node, data) else numbers.FLOAT_OPS
    if node.target in on_numbers or node.target is aten._assert_scalar.default:
        return None
    if control.is_control(node):
        return _control_obstacle(node, target, data)
    return numbers.data_obstacle(node, data) or obstacle(node, target, data)


def is_ignored(node: Node, data: numbers.DataSymbols) -> bool:
    """Sizes are imported where they are used, and a call checks what is asserted of them."""
    if node.target is aten._assert_scalar.default:
        return not numbers.is_data(node.args[0], data) or numbers.is_about_a_view(node.args[0])
    if numbers.is_data(node, data):
        return all(is_ignored(user, data) for user in node.users)
    if node.target is aten._assert_tensor_metadata.default:
        return True
    return nodes.is_derived_number(node) and not isinstance(nodes.value(node), torch.SymFloat)


def _control_obstacle(node: Node, target: Target, data: numbers.DataSymbols) -> str | None:
    if any(node.kwargs.values()):
        return "it writes to an operand"
    if not nodes.value(node) or any(each is None for each in nodes.value(node)):
        return "it returns None, or nothing"
    for inner in (each for body in control.call_of(node).bodies for each in body.nodes):
        is_assertion = inner.target is ASSERT_WITH_MESSAGE
        if reason := not is_assertion and import_obstacle(inner, target, data):
            return _IN_ITS_BODY + describe([(inner, reason)]).strip()
    return numbers.data_obstacle(node, data)


def tensor_obstacle(tensor: torch.Tensor, target: Target) -> str | None:
    """Why the target's kernels cannot read or write this tensor, or None if they can."""
    if tensor.dtype.is_complex:
        return f"{target.backend} does not support complex numbers ({tensor.dtype})"
    if tensor.dtype not in DTYPES or DTYPES[tensor.dtype] in target.refused_dtypes:
        return f"{target.backend} does not support {tensor.dtype}"
    if tensor.device.type != "cpu":
        return f"a tensor is on {tensor.device}"
    if tensor.layout != torch.strided:
        return f"a tensor has the layout {tensor.layout}"
    return "a tensor is a negated view" if tensor.is_neg() else None


def describe(obstacles: Iterable[tuple[Node, str]]) -> str:
    """One line for each distinct op, reason and source line."""
    lines: dict[str, None] = {}
    for node, reason in obstacles:
        name = nodes.op_name(node)
        source = None if reason.startswith(_IN_ITS_BODY) else nodes.source_line(node)
        lines[f"  {name}: {reason}" + (f", at {source[0]}:{source[1]}" if source else "")] = None
    return "\n".join(lines)


def report_fallback(ops: str, allowed: bool) -> None:
    if not allowed:
        raise UnsupportedError(f"npucc cannot compile these ops, and fallback is off:\n{ops}")
    warnings.warn(f"npucc runs these ops in eager:\n{ops}", FallbackWarning, stacklevel=2)


def _index(x: torch.Tensor, indices: list[torch.Tensor | None], *_: Any) -> str | None:
    return "an index is a mask" if any(map(_is_mask, indices)) else None


def _index_put(
    x: torch.Tensor, indices: list[torch.Tensor | None], values: torch.Tensor, *_: Any
) -> str | None:
    fills_mask = sum(index is not None for index in indices) == 1 and values.dim() == 0
    return None if fills_mask else _index(x, indices)


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _as_strided(x: torch.Tensor, sizes: list, strides: list, offset: Any = None) -> str | None:
    start = 0 if offset is None else offset - x.storage_offset()
    last = start + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    inside = statically_known_true(start >= 0) and statically_known_true(last < x.numel())
    return None if inside and nodes.memory_order(x) is not None else "it reads outside its operand"


def _vector_norm(x: torch.Tensor, order: Any = 2, *_: Any, **options: Any) -> str | None:
    return "its order varies" if has_free_symbols(order) else None


def _polygamma(order: int, x: torch.Tensor) -> str | None:
    return None if order in (0, 1) else "its order is above one"


def _antialiased(x: torch.Tensor, *_: Any, **options: Any) -> str | None:
    return None if x.is_floating_point() else "it takes only floats"


# The few ops whose lowering does not cover every argument that torch accepts.
_RESTRICTIONS: dict[OpOverload, Callable[..., str | None]] = {
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.as_strided.default: _as_strided,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.polygamma.default: _polygamma,
    aten._upsample_bilinear2d_aa.default: _antialiased,
    aten._upsample_bicubic2d_aa.default: _antialiased,
    aten._upsample_lanczos2d_aa.default: _antialiased,
}
