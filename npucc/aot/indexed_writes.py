"""Has the error for a write past the end of a buffer or an argument name it.

Layers share their kernels, and usually one check of the position, so a kernel cannot know the name.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from npucc.capture import nodes
from npucc.runtime.plan import CompiledKernel, Plan

aten = torch.ops.aten

# As the kernels' messages call them.
_INDEXED = {
    aten.index_add: "index_add",
    aten.index_copy: "index_copy",
    aten.index_fill: "index_fill",
    aten.index_put: "index_put",
    aten.scatter: "scatter",
    aten.scatter_add: "scatter",
    aten.scatter_reduce: "scatter",
}
_UPDATES = (*_INDEXED, aten.copy, aten.select_scatter, aten.slice_scatter)
_NAMES_SHOWN = 2


def with_named_writes(plan: Plan, graph: Graph, written: Mapping[Node, str]) -> Plan:
    """`written` has the name of each placeholder that the graph mutates."""
    versions, targets = dict(written), defaultdict[str, dict[str, None]](dict)
    for node in filter(nodes.is_op, graph.nodes):
        op: Any = node.target
        base = versions.get(node.all_input_nodes[0]) if node.all_input_nodes else None
        if base and (nodes.is_view(node) or op.overloadpacket in _UPDATES):
            versions[node] = base
        for message in _messages(node) if op.overloadpacket in _INDEXED else ():
            targets[message][base or ""] = None
    endings = {text: _ending(list(names)) for text, names in targets.items() if any(names)}
    return replace(plan, kernels=tuple(_with_endings(each, endings) for each in plan.kernels))


def _messages(node: Node) -> Iterator[str]:
    op: Any = node.target
    where: Any = node.args[1]
    shape = nodes.value(node).shape or (1,)
    dims = [where] if isinstance(where, int) else [n for n, x in enumerate(where) if x is not None]
    for extent in (shape[dim] for dim in dims):
        size = f" for a dimension of size {extent}" if isinstance(extent, int) else ""
        yield f"{_INDEXED[op.overloadpacket]}: index out of range{size}"


def _ending(names: list[str]) -> str:
    """The empty name stands for any tensor that the model only computes."""
    known = list(filter(None, names))
    others = [f"{len(known) - _NAMES_SHOWN} more"] if len(known) > _NAMES_SHOWN else []
    listed = [*known[:_NAMES_SHOWN], *others, *["a temporary"] * ("" in names)]
    return f", in a write to {' or '.join(listed)}. The call has changed nothing"


def _with_endings(kernel: CompiledKernel, endings: Mapping[str, str]) -> CompiledKernel:
    if not (messages := kernel.properties.get("messages")):
        return kernel
    longer = [each + endings.get(each, "") for each in messages]
    return replace(kernel, properties={**kernel.properties, "messages": longer})
