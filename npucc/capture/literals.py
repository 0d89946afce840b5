"""Spells the tensors that bodies hold, as of `torch.tensor([1, 2])` in a branch, as ops.

Only those outside all bodies become a graph's inputs, and export cannot decompose the others.
"""

import copy
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from npucc.capture import control, nodes
from npucc.torch_internals.dispatcher import as_at_top_level

aten = torch.ops.aten


def without_literals(module: GraphModule) -> GraphModule:
    """The module itself if none of its bodies holds a tensor, and else a copy."""
    _, *bodies = control.modules_of(module)
    return _copy(module, is_body=False) if any(map(_literals, bodies)) else module


def _copy(module: GraphModule, is_body: bool = True) -> GraphModule:
    graph = copy.deepcopy(module.graph)
    for node, tensor in _literals(module, graph).items() if is_body else ():
        with as_at_top_level():
            values = tensor.tolist()
        with graph.inserting_before(node):
            node.replace_all_uses_with(
                spelled := _spelled(node, values, list(tensor.shape), tensor)
            )
        graph.erase_node(node)
        for user in spelled.users:
            if user.target in (aten.lift_fresh_copy.default, aten.lift_fresh.default):
                user.target = aten.clone.default
    result = GraphModule(module, graph)  # which takes the attributes that are still used
    result.meta = module.meta
    for name, body in list(result.named_children()):
        if isinstance(body, GraphModule):
            setattr(result, name, _copy(body))
    return result


def _literals(module: GraphModule, graph: Graph | None = None) -> dict[Node, torch.Tensor]:
    attributes = (graph or module.graph).find_nodes(op="get_attr")
    held = {node: getattr(module, str(node.target), None) for node in attributes}
    return {node: value for node, value in held.items() if isinstance(value, torch.Tensor)}


def _spelled(old: Node, values: Any, shape: list[int], like: torch.Tensor) -> Node:
    options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}

    def call(op: Any, shape: list[int], *args: Any, **kwargs: Any) -> Node:
        node = old.graph.call_function(op, args, kwargs)
        if nodes.is_tensor(old):
            node.meta["val"] = nodes.value(old).new_empty(shape)
        return node

    if not shape or 0 in shape:
        return call(aten.full.default, shape, shape, 0 if shape else values, **options)
    rows = (_spelled(old, row, shape[1:], like) for row in values)
    rows = (call(aten.unsqueeze.default, [1, *shape[1:]], row, 0) for row in rows)
    return call(aten.cat.default, shape, list(rows))
