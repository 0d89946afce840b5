"""Spells the tensors that bodies hold, as of `torch.tensor([1, 2])` in a branch, as ops.

Export makes weights only of those outside all bodies, and decomposing a body that has one fails.
"""

import contextlib
import copy

import torch
from torch.fx import Graph, GraphModule, Node

aten = torch.ops.aten


def without_literals(module: GraphModule) -> GraphModule:
    """The module itself if it holds no tensor at any depth, and else a copy."""
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    if not any(map(_literals, parts)):
        return module
    result = GraphModule(module, copy.deepcopy(module.graph))
    result.meta = module.meta
    for name, body in list(result.named_children()):
        if isinstance(body, GraphModule):
            setattr(result, name, without_literals(body))
    for node, tensor in _literals(result).items():
        with result.graph.inserting_before(node):
            spelled = _spelled(result.graph, tensor)
        for user in list(node.users):
            if user.target in (aten.lift_fresh_copy.default, aten.lift_fresh.default):
                user.target = aten.clone.default
        node.replace_all_uses_with(spelled)
        result.graph.erase_node(node)
        with contextlib.suppress(AttributeError):  # another node had it too
            delattr(result, str(node.target))
    result.recompile()
    return result


def _literals(module: GraphModule) -> dict[Node, torch.Tensor]:
    held = {x: getattr(module, str(x.target), None) for x in module.graph.find_nodes(op="get_attr")}
    return {node: value for node, value in held.items() if isinstance(value, torch.Tensor)}


def _spelled(graph: Graph, tensor: torch.Tensor) -> Node:
    if tensor.dim() and tensor.numel():
        return graph.call_function(aten.stack.default, ([_spelled(graph, x) for x in tensor],))
    options = {"dtype": tensor.dtype, "device": tensor.device}
    value = tensor.item() if tensor.numel() else 0
    return graph.call_function(aten.full.default, (list(tensor.shape), value), options)
