"""Compile a backward graph. Dynamo guards nothing that reaches it, so each call is checked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from npucc.capture import nodes
from npucc.compiler.cache.pickles import made_by
from npucc.dialects.targets import Target
from npucc.dynamo.fallback import eager_when, hidden_state
from npucc.dynamo.host import compile_with_host
from npucc.torch_internals.aot_autograd import is_gradient
from npucc.torch_internals.tensor_kinds import is_dense


def compile_backward(module: GraphModule, target: Target, fallback: bool) -> Callable[..., Any]:
    placeholders = module.graph.find_nodes(op="placeholder")
    gradients = [
        position
        for position, node in enumerate(placeholders)
        if is_gradient(node) and nodes.is_tensor(node) and nodes.value(node).layout == torch.strided
    ]
    return _checked(compile_with_host(module, target, fallback), module, gradients, fallback)


def _checked(
    compiled: Callable[..., Any], module: GraphModule, gradients: Sequence[int], fallback: bool
) -> Callable[..., Any]:
    def obstacle(inputs: Sequence[Any]) -> str | None:
        for position in gradients:
            if reason := hidden_state(inputs[position]):
                return reason
            if isinstance(inputs[position], torch.Tensor) and not is_dense(inputs[position]):
                return "a gradient is batched, sparse or a wrapper"
        return None

    function = eager_when(obstacle, compiled, module, fallback)
    return made_by(function, _checked, compiled, module, gradients, fallback)
