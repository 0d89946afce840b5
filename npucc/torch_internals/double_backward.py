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


def _tied(refuse: Callable[..., Any], node: Any, backward: Any, operands: list[Any]) -> Any:
    return refuse(node, backward, [*operands, *_leaves_under(node)])


def _leaves_under(node: Any) -> list[torch.Tensor]:
    seen, pending = {node}, [node]
    while pending:
        for source, _ in pending.pop().next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                pending.append(source)
    return [each.variable for each in seen if each.name() == "torch::autograd::AccumulateGrad"]
