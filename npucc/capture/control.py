"""torch's higher-order ops for control flow, and the graphs inside them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from npucc.capture import nodes

_OPS = torch.ops.higher_order


class ControlCall(NamedTuple):
    """Each body takes a value for each that is `passed`, and then those that it `closes_over`."""

    bodies: Sequence[Graph]
    operands: Sequence[Sequence[Any]]
    """As its lowering takes them."""
    passed: int
    closes_over: Sequence[Any]


def is_control(node: Node) -> bool:
    return node.target in (_OPS.cond, _OPS.while_loop, _OPS.scan, _OPS.map_impl)


def call_of(node: Node) -> ControlCall:
    *arguments, others = args = list[Any](node.args)
    bodies = [nodes.value(each).graph for each in args if nodes.is_body(each)]
    if node.target is _OPS.cond:
        return ControlCall(bodies, [arguments[:1]], 0, others)
    operands = [()] * (node.target is _OPS.map_impl) + arguments[len(bodies) :]
    return ControlCall(bodies, operands, sum(map(len, operands)), others)


def inside(node: Node) -> Iterator[Node]:
    """The nodes of its bodies, however deep."""
    for body in call_of(node).bodies if is_control(node) else ():
        yield from all_nodes(body)


def modules_of(root: torch.nn.Module) -> list[GraphModule]:
    """The root's own graph first, and then each body, however deep, once."""
    return [part for part in root.modules() if isinstance(part, GraphModule)]


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        yield from inside(node)
