"""PT2E computes a dynamic scale in float32, and declares it float64, which an NPU lacks."""

import torch
from torch.fx import Graph, Node

from npucc.capture import nodes
from npucc.torch_internals.operators import OpOverload


def narrow_chosen_scales(graph: Graph) -> None:
    """Declare float32 each such scale that only PT2E's own ops read. No result changes."""
    for node in graph.nodes:
        if _is_of_pt2e(node) and "choose_qparams" in str(node.target):
            taken = [user for user in node.users if user.args[1:] == (0,)]
            if all(_is_of_pt2e(reader) for user in taken for reader in user.users):
                scale, zero = nodes.value(node)
                node.meta["val"] = scale.to(torch.float32), zero
                for user in taken:
                    user.meta["val"] = node.meta["val"][0]


def _is_of_pt2e(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "quantized_decomposed"
