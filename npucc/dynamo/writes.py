"""Hand a graph's writes to its inputs over to the kernels of its last region."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from npucc.capture import nodes
from npucc.capture.support import obstacle
from npucc.dialects.targets import Target
from npucc.dynamo.partition import is_rebinding, is_write
from npucc.torch_internals.symbols import statically_known_true, sym_eq


def move_writes_last(graph: Graph, target: Target) -> set[Node]:
    """End the graph with each input's new value and then its `copy_`, and return those values.

    Whatever may raise has run by then. Either every write moves, or none does.
    """
    writes = list(filter(is_write, graph.nodes))
    if not writes or any(map(is_rebinding, writes)) or not _only_writes_follow(writes[0]):
        return set()
    if len(set(map(nodes.parent, writes))) < len(writes):
        return set()
    values = {}
    with graph.inserting_before(graph.output_node()):
        for write in writes:
            values[write] = graph.call_function(torch.ops.aten.copy.default, write.args[:2])
            values[write].meta = write.meta | {"val": nodes.value(nodes.parent(write))}
    if any(obstacle(value, target) for value in values.values()):
        for value in values.values():
            graph.erase_node(value)
        return set()
    for write in writes:
        write.replace_all_uses_with(nodes.parent(write))
    for write, value in values.items():
        graph.output_node().prepend(write)
        write.update_arg(1, value)
    return set(values.values())


def view_inputs_directly(graph: Graph, aliases: Sequence[int]) -> None:
    """Have these results look at a written input, and not at a whole tensor of its new values."""
    writes = (node for node in graph.nodes if is_write(node) and not is_rebinding(node))
    inputs = {
        write.args[1]: nodes.parent(write) for write in writes if _lies_alike(*write.args[:2])
    }
    results: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]

    def moved(node: Node) -> Node:
        if node in inputs or not nodes.is_view(node):
            return inputs.get(node, node)
        if (parent := moved(nodes.parent(node))) is nodes.parent(node):
            return node
        view = graph.node_copy(node)
        view.update_arg(0, parent)
        return view

    with graph.inserting_before(graph.output_node()):
        for position in aliases if inputs else ():
            results[position] = moved(results[position])
    graph.output_node().args = (tuple(results),)


def _lies_alike(*pair: Any) -> bool:
    old, new = ((*x.shape, *x.stride()) for x in map(nodes.value, pair))
    return len(old) == len(new) and statically_known_true(sym_eq(old, new))


def are_the_only_ways_in(written: list[Node], operands: list[Node]) -> bool:
    """Whether no view that the host made is an operand beside the input that it looks at."""
    return set(written).isdisjoint(nodes.base(node) for node in operands if nodes.is_view(node))


def write_back(destination: torch.Tensor, value: torch.Tensor) -> None:
    """`copy_`, unless kernels have written in place."""
    if value is not destination:
        destination.copy_(value)


def _only_writes_follow(node: Node) -> bool:
    while node.op != "output":
        if not (is_write(node) or nodes.is_view(node) or nodes.is_derived_number(node)):
            return False
        node = node.next
    return True
