"""Save the images around convolutions channels-last, which is how kernels make and read them.

    forward:   saved = contiguous(permute(y, [0, 2, 3, 1]))     a kernel writes that directly
    backward:  y = contiguous(permute(saved, [0, 3, 1, 2]))     to a kernel, only other indices

So an op that runs in eager still sees the strides that were traced.
"""

from collections import Counter
from typing import Any

import torch
from torch.fx import Graph, Node

from npucc.capture import nodes
from npucc.torch_internals.symbols import statically_known_true

aten = torch.ops.aten


def save_channels_last(forward: Graph, backward: Graph, result_count: int) -> None:
    images = _images(forward)
    outputs: list[Node] = list(forward.output_node().args[0])  # type: ignore[arg-type]
    uses = Counter(nodes.base(node) for node in outputs if nodes.is_tensor(node))
    placeholders = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for position, saved in enumerate(outputs[result_count:], result_count):
        if saved in images and uses[nodes.base(saved)] == 1 and _is_channels_first(saved):
            pixels = range(2, nodes.value(saved).dim())
            with forward.inserting_before(saved.next):
                outputs[position] = _permuted(saved, [0, *pixels, 1])
            placeholder = placeholders[saved.name]
            readers = list(placeholder.users)
            placeholder.meta = placeholder.meta | {"val": nodes.value(outputs[position])}
            with backward.inserting_before(min(readers, default=backward.output_node())):
                image = _permuted(placeholder, [0, pixels[-1], *(n - 1 for n in pixels)])
            for reader in readers:
                reader.replace_input_with(placeholder, image)
    forward.output_node().args = (tuple(outputs),)


def _images(graph: Graph) -> set[Node]:
    """The results of convolutions, and what is made of them without changing the rank."""
    images: set[Node] = set()
    for node in graph.nodes:
        maker = nodes.parent(node) if nodes.is_getitem(node) else node
        if not nodes.is_tensor(node) or not nodes.is_op(maker):
            continue
        keeps_dims = maker.target is aten.alias.default or not nodes.is_view(maker)
        ranks = (nodes.value(x).dim() for x in maker.all_input_nodes if x in images)
        if maker.target is aten.convolution.default or (
            keeps_dims and nodes.value(node).dim() in ranks
        ):
            images.add(node)
    return images


def _is_channels_first(node: Node) -> bool:
    """Whether it is dense in row-major order, and that differs from channels-last."""
    image = nodes.value(node)
    order = nodes.memory_order(image) or []
    dims = [dim for dim in order if not statically_known_true(image.shape[dim] == 1)]
    return dims == sorted(dims) and 1 in dims[:-1]


def _permuted(source: Node, order: list[int]) -> Node:
    dense: dict[str, Any] = {"memory_format": torch.contiguous_format}
    view = source.graph.call_function(aten.permute.default, (source, order))
    copy = source.graph.call_function(aten.clone.default, (view,), dense)
    meta = {key: value for key, value in source.meta.items() if key != "unbacked_bindings"}
    view.meta = meta | {"val": nodes.value(source).permute(order)}
    copy.meta = meta | {"val": nodes.value(view).clone(**dense)}
    return copy
