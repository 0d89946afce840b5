"""Remove dropout that drops nothing.

Eager returns the input itself, so a write to the result reaches the input. Tracing makes a copy
instead and loses that write.
"""

import inspect

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

_KINDS = ["dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"]
_NATIVE = {getattr(torch, kind) for kind in _KINDS}
_NATIVE |= {getattr(torch.ops.aten, kind).default for kind in _KINDS}
_FUNCTIONAL = {
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
}


def remove_idle_dropout(graph: Graph) -> bool:
    """Turn each such call into an alias of its input, and say whether there was one."""
    idle = {node: source for node in graph.nodes if (source := _untouched_input(node))}
    for node, source in idle.items():
        node.target, node.args, node.kwargs = torch.ops.aten.alias.default, (source,), {}
    return bool(idle)


def _untouched_input(node: Node) -> Node | None:
    if not callable(node.target):
        return None
    if node.target in _NATIVE:
        arguments: dict = dict(zip(("input", "p", "training"), node.args), **node.kwargs)
    elif node.target in _FUNCTIONAL:
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        arguments = bound.arguments
    else:
        return None
    training = arguments.get("training", arguments.get("train"))
    return arguments["input"] if training is False or arguments["p"] == 0 else None
