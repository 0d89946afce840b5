"""Finds the arguments whose layout the model sees, so that a call cannot copy them to another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node

from npucc.capture import nodes
from npucc.torch_internals.operators import writes_an_operand
from npucc.torch_internals.schemas import named_arguments

aten = torch.ops.aten

_ADDRESSING = (aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter)
_VIEW_OR_COPY = (aten.contiguous, aten.flatten, aten.ravel, aten.reshape, aten.reshape_as)


def pinned(original: ExportedProgram, values: Sequence[Any]) -> dict[int, dict[str, Any]]:
    """The layout that each such argument must have, by its position among the traced `values`."""
    inputs = zip(original.graph.find_nodes(op="placeholder"), original.graph_signature.input_specs)
    arguments = [node for node, spec in inputs if spec.kind == InputKind.USER_INPUT]
    seen = seen_in(original.graph_module)
    return {
        position: {"order": nodes.memory_order(value), "at_start": seen[node]}
        for position, (node, value) in enumerate(zip(arguments, values, strict=True))
        if node in seen and isinstance(value, torch.Tensor)
    }


def seen_in(module: GraphModule) -> dict[Node, bool]:
    """The nodes whose layout matters, and for each whether its storage offset does too.

    Results lie as their operands do, so what is seen of a tensor is seen of all that made it.
    """
    seen: dict[Node, bool] = {}
    reshaped = perhaps_written(module.graph)
    for node in reversed(module.graph.nodes):
        op: Any = node.target
        if node.op == "get_attr":  # the body of a block such as `torch.no_grad()`
            body = getattr(module, op)
            if isinstance(body, GraphModule) and (inside := seen_in(body)):
                operands = (each for user in node.users for each in user.all_input_nodes)
                seen |= dict.fromkeys(operands, any(inside.values()))
        if node in reshaped:
            seen.setdefault(node, False)
        if getattr(op, "overloadpacket", None) in _ADDRESSING:
            offset = named_arguments(op, node.args, node.kwargs).get("storage_offset")
            seen[nodes.parent(node)] = seen.get(nodes.parent(node), False) or offset is not None
        if node in seen and not nodes.is_number(node):
            for source in node.all_input_nodes:
                seen[source] = seen.get(source, False) or (_is_alias(node) and seen[node])
    return seen


def perhaps_written(graph: Graph) -> set[Node]:
    """The tensors that a write through a reshape reaches in some layouts, and not in others."""
    found, written = set(), set[Node]()
    for node in filter(nodes.is_op, reversed(graph.nodes)):
        op: Any = node.target
        if writes_an_operand(op) or (_is_alias(node) and node in written):
            written.update(node.all_input_nodes[:1])
        if op.overloadpacket in _VIEW_OR_COPY and node in written:
            found.add(nodes.parent(node))
    return set(filter(_has_other_readers, found))


def _has_other_readers(node: Node) -> bool:
    if node.op != "call_function" or sum(not nodes.is_number(x) for x in node.users) > 1:
        return True
    op: Any = node.target
    shares = _is_alias(node) or (nodes.is_op(node) and writes_an_operand(op))
    return shares and _has_other_readers(nodes.parent(node))


def _is_alias(node: Node) -> bool:
    return node.op == "call_function" and nodes.is_view(node)


def mark_as_seen(tensor: torch.Tensor, with_offset: bool) -> None:
    """Leave an unused op in the graph that is being traced, for `seen_in` to find."""
    tensor.as_strided((0,), (1,), 0 if with_offset else None)
