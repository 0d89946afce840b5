"""Runs a functional graph in eager, and knows which of its values are made from weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from npucc.capture import nodes

_ATEN = torch.ops.aten
CONVOLUTION = _ATEN.convolution.default
_PRODUCTS: dict[Any, int] = {
    **dict.fromkeys([CONVOLUTION, _ATEN.mm.default, _ATEN.bmm.default], 0),
    **dict.fromkeys([_ATEN.addmm.default, _ATEN.baddbmm.default], 1),
}
"""Where each product's two operands start among its arguments."""


class Follower:
    """It follows weights into branches and loops too. A subclass sees, and may change, each op."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self.sources = {weight: [weight] for weight in weights}
        """For each value that no call changes, the weights that it is made from."""

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        with torch.no_grad():
            return _Steps(module, self).run(*inputs)

    def arguments(self, node: Node, args: list[Any]) -> list[Any]:
        """Those of an op that depends on the call."""
        return args

    def result(self, node: Node, value: Any) -> Any:
        return value


def operand_places(node: Node) -> range:
    """Those of a product's two operands among its arguments. Other ops have none."""
    first = _PRODUCTS.get(node.target)
    return range(0) if first is None else range(first, first + 2)


class _Steps(Interpreter):
    def __init__(self, module: GraphModule, follower: Follower) -> None:
        super().__init__(module)
        self.follower, self.extra_traceback = follower, False

    def run_node(self, node: Node) -> Any:
        follower, sources = self.follower, self.follower.sources
        if node.op != "call_function":
            value = super().run_node(node)
            is_body = isinstance(value, GraphModule)
            return (lambda *operands: follower.run(value, operands)) if is_body else value
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        tensors = _tensors([self.env[each] for each in node.all_input_nodes])
        if not tensors or any(each not in sources for each in tensors):
            args = tuple(follower.arguments(node, list(args)))
            return follower.result(node, self.call_function(node.target, args, kwargs))
        value = self.call_function(node.target, args, kwargs)
        found = list(dict.fromkeys(source for each in tensors for source in sources[each]))
        for result in _tensors(value):
            sources.setdefault(result, found)
        return value


def _tensors(nested: Any) -> list[torch.Tensor]:
    return [each for each in nodes.leaves(nested) if isinstance(each, torch.Tensor)]
