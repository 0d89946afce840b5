"""The fake tensors that Dynamo recorded for the nodes of its graph."""

from typing import Any

import torch
from torch.fx import map_arg

from npucc.torch_internals.pytree import tree_leaves


def tensors(nodes: Any) -> list[torch.Tensor]:
    """Those of a node, or of all the nodes in nested arguments."""
    values: list[Any] = []
    map_arg(nodes, lambda node: values.append(node.meta.get("example_value")))
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
