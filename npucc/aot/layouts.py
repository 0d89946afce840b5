"""Finds the arguments whose layout the model sees, so that a call cannot copy them to another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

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
    seen = _seen(original.graph_module)
    return {
        position: {"order": nodes.memory_order(value), "at_start": seen[node]}
        for position, (node, value) in enumerate(zip(arguments, values, strict=True))
        if node in seen and isinstance(value, torch.Tensor)
    }


def _seen(module: GraphModule) -> dict[Node, bool]:
    """The nodes whose layout matters, and for each whether its storage offset does too.

    Results lie as their operands do, so what is seen of a tensor is seen of all that made it.
    """
    seen: dict[Node, bool] = {}
    written: set[Node] = set()
    for node in reversed(module.graph.nodes):
        op: Any = node.target
        if node.op == "get_attr":  # the body of a block such as `torch.no_grad()`
            body = getattr(module, op)
            if isinstance(body, GraphModule) and (inside := _seen(body)):
                operands = (each for user in node.users for each in user.all_input_nodes)
                seen |= dict.fromkeys(operands, any(inside.values()))
        packet = getattr(op, "overloadpacket", None)
        is_alias = node.op == "call_function" and nodes.is_view(node)
        if nodes.is_op(node) and (writes_an_operand(op) or (is_alias and node in written)):
            written.update(node.all_input_nodes[:1])
        # A write through a reshape reaches the argument in some layouts, and a copy in others.
        if packet in _ADDRESSING or (packet in _VIEW_OR_COPY and node in written):
            offset = named_arguments(op, node.args, node.kwargs).get("storage_offset")
            seen[nodes.parent(node)] = seen.get(nodes.parent(node), False) or offset is not None
        if node in seen and not nodes.is_number(node):
            for source in node.all_input_nodes:
                seen[source] = seen.get(source, False) or (is_alias and seen[node])
    return seen
