"""Questions about one node of an aten FX graph."""

import operator
import os
import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

from npucc.torch_internals.operators import OpOverload
from npucc.torch_internals.size_expressions import expression_of
from npucc.torch_internals.symbols import statically_known_true

STRIDES = "npucc_strides"
"""In a placeholder's `meta`: how its argument lies, if not as the value that was traced."""

_TORCHS_OWN = os.path.dirname(torch.__file__) + os.sep, "<eval_with_key>"
_FRAME = re.compile(r'File "(.+)", line (\d+),')


def value(node: Node) -> Any:
    """The fake tensor, symbolic number or tuple of them that tracing recorded, or else a body."""
    found = node.meta.get("val")
    if node.op == "get_attr" and not isinstance(found, torch.Tensor):
        body = getattr(node.graph.owning_module, str(node.target), None)
        return body if isinstance(body, GraphModule) else found
    is_settled = isinstance(found, torch.SymFloat) and expression_of(found).is_number
    return float(expression_of(found)) if is_settled else found


def values(arguments: Any) -> Any:
    """Nested arguments, with each node replaced by its value."""
    return torch.fx.map_arg(arguments, value)


def leaves(nested: Any) -> list[Any]:
    """What lies in nested lists and tuples, such as an op's arguments or results."""
    if isinstance(nested, list | tuple):
        return [leaf for each in nested for leaf in leaves(each)]
    return [nested]


def tensors(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value(node)) if isinstance(leaf, torch.Tensor)]


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def is_body(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), GraphModule)


def is_operand(node: Node) -> bool:
    """Whether kernels take the node's value as a tensor. A float that varies is one of rank 0."""
    return isinstance(value(node), torch.Tensor | torch.SymFloat)


def is_number(node: Node) -> bool:
    return isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def parent(node: Node) -> Node:
    """The first argument: the tensor that a view looks at, or the tuple that getitem opens."""
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def is_op(node: Node) -> bool:
    return isinstance(node.target, OpOverload)


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_derived_number(node: Node) -> bool:
    """Whether the node is a number that follows from the graph's symbols."""
    return (
        node.op == "call_function"
        and is_number(node)
        and not is_getitem(node)
        and not node.meta.get("unbacked_bindings")
        and (not isinstance(node.target, OpOverload) or "sym_" in node.target.name())
    )


def is_view(node: Node) -> bool:
    """Whether the node's tensors share the memory of its first argument."""
    if is_getitem(node):
        return is_view(parent(node))
    op = node.target
    return isinstance(op, OpOverload) and (op.is_view or op is torch.ops.aten._unsafe_view.default)


def base(node: Node) -> Node:
    """The node that owns this one's memory."""
    while is_view(node):
        node = parent(node)
    return node


def lowering_name(op: OpOverload) -> str:
    """The op's key among the lowerings, such as `aten.add.Tensor` or `aten.relu`."""
    return str(op).removesuffix(".default")


def op_name(node: Node) -> str:
    """What the node calls, for a message."""
    op = node.target
    return lowering_name(op) if isinstance(op, OpOverload) else str(getattr(op, "__name__", op))


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, or None if the tensor has gaps or overlaps."""
    sizes, strides = tensor.shape, tensor.stride()
    order = [dim for dim, size in enumerate(sizes) if statically_known_true(size == 1)]
    left = [dim for dim in range(tensor.dim()) if dim not in order]
    step: Any = 1
    while left:
        inner = next((dim for dim in left if statically_known_true(strides[dim] == step)), None)
        if inner is None:
            return None
        left.remove(inner)
        order.insert(0, inner)
        step = step * sizes[inner]
    return order


def source_line(node: Node) -> tuple[str, int] | None:
    """The innermost file and line outside torch itself that led to the node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCHS_OWN)] or frames
    return (outside[-1][0], int(outside[-1][1])) if outside else None


def module_path(node: Node) -> str:
    """The name of the innermost `nn.Module` that made the node, or "" at the top level."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return str(next(reversed(stack.values()))[0]) if stack else ""
