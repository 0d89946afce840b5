"""What the forward graph saves for the backward pass, once the partitioner has chosen it."""

import torch
from torch.fx import Graph, Node

from npucc.capture import nodes
from npucc.dynamo.partition import is_write
from npucc.dynamo.saved_images import save_channels_last


def revise_saved(
    forward: Graph, backward: Graph, result_count: int, written_later: set[Node]
) -> None:
    """A forward graph's outputs are its results, and then what it saves.

    `written_later` are the inputs that AOTAutograd writes once the graph has returned.
    """
    save_channels_last(forward, backward, result_count)
    _copy_overwritten(forward, result_count, written_later)


def _copy_overwritten(graph: Graph, result_count: int, written_later: set[Node]) -> None:
    """The partitioner may save an input, to recompute from it, although the call overwrites it.

    Autograd then refuses the backward pass or, if the write came first, notices nothing.
    """
    writes = list(filter(is_write, graph.nodes))
    written = written_later | set(map(nodes.parent, writes))
    outputs: list[Node] = list(graph.output_node().args[0])  # type: ignore[arg-type]
    for position, saved in enumerate(outputs[result_count:], result_count):
        if nodes.is_tensor(saved) and nodes.base(saved) in written:
            with graph.inserting_before(graph.output_node()):
                outputs[position] = graph.call_function(torch.ops.aten.clone.default, (saved,))
            outputs[position].meta = saved.meta | {"val": nodes.value(saved).clone()}
            if writes:
                _hoist(outputs[position], writes[0])
    graph.output_node().args = (tuple(outputs),)


def _hoist(node: Node, anchor: Node) -> None:
    """Move the node, and whatever it needs, ahead of the anchor."""
    if node > anchor:
        for operand in node.all_input_nodes:
            _hoist(operand, anchor)
        anchor.prepend(node)
