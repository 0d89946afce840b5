"""Make AOTAutograd's refusal of a second derivative one that autograd cannot miss.

A compiled backward pass leaves a node that raises when it is differentiated, but ties it only to
saved tensors, which mostly have no history. `autograd.grad` skips a node that does not lead to its
inputs, so a Hessian would come out as zeros.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from npucc.torch_internals import relying_on


@contextlib.contextmanager
def always_refused() -> Iterator[None]:
    """Applies to the autograd functions that AOTAutograd defines in this context."""
    before = set(torch.autograd.Function.__subclasses__())
    yield
    function: Any
    for function in set(torch.autograd.Function.__subclasses__()) - before:
        if function.__name__ == "CompiledFunction":
            with relying_on("refusal of double backward"):
                function._double_backward = functools.partial(_tied, function._double_backward)
                function.forward = staticmethod(_anchoring(function.forward))


class _Anchor(torch.autograd.Function):
    """An empty tensor with the history of the inputs, which does not keep their memory."""

    @staticmethod
    def forward(node: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


def _anchoring(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def anchored(node: Any, *inputs: Any) -> Any:
        computed = [x for x in inputs if getattr(x, "grad_fn", None) is not None]
        if computed:  # leaves can be found later, at no cost to an ordinary step
            with torch.enable_grad():
                node.anchor = _Anchor.apply(*computed)
        return forward(node, *inputs)

    return anchored


def _tied(refuse: Callable[..., Any], node: Any, backward: Any, operands: list[Any]) -> Any:
    sources = (source for source, _ in node.next_functions)
    leaves = [each.variable for each in sources if hasattr(each, "variable")]
    return refuse(node, backward, [*operands, *leaves, getattr(node, "anchor", None)])
