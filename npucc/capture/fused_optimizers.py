"""torch's fused optimizer ops as arithmetic on each parameter. Tracing fails on most of them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npucc.capture.control import modules_of
from npucc.capture.tensor_lists import for_each, widened
from npucc.torch_internals.operators import overloads

Rule = Callable[..., Sequence[Tensor | None]]
"""From a parameter, its gradient and its states, to the new parameter and states."""


def spell_out_optimizers(module: torch.nn.Module) -> None:
    for part in modules_of(module):
        calls = [node for node in part.graph.nodes if node.target in _steps()]
        for node in calls:
            node.target = _steps()[node.target]
        if calls:
            part.recompile()


@functools.cache
def _steps() -> dict[Any, Callable[..., None]]:
    rules: dict[str, Rule] = {"sgd": _sgd, "adagrad": _adagrad, "adam": _adam}
    rules["adamw"] = functools.partial(_adam, decoupled=True)
    steps: dict[Any, Callable[..., None]] = {}
    for name, rule in rules.items():
        function, packet = (getattr(home, f"_fused_{name}_") for home in (torch, torch.ops.aten))
        steps |= dict.fromkeys((function, packet, *overloads(packet)), _stepping(rule))
    return steps


def _stepping(rule: Rule) -> Callable[..., None]:
    def step(*lists: Sequence[Tensor], **options: Any) -> None:
        """A list that is not in use is empty."""
        if lists[0]:
            for_each(functools.partial(_update, rule), *(x or None for x in lists), **options)

    return step


@torch.no_grad()
def _update(
    rule: Rule,
    weight: Tensor,
    grad: Tensor,
    *states: Tensor | None,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **options: Any,
) -> None:
    def write(old: Tensor, new: Tensor) -> None:
        old.copy_(new if found_inf is None else old.where(found_inf.reshape(()) == 1, new))

    slope = widened(grad)
    if grad_scale is not None:
        write(grad, slope := slope / grad_scale.reshape(()))
    wide = (None if each is None else widened(each) for each in states)
    news = rule(widened(weight), -slope if maximize else slope, *wide, **options)
    for old, new in zip((weight, *states), news):
        if old is not None and new is not None:
            write(old, new)


def _decayed(grad: Tensor, weight: Tensor, decay: float) -> Tensor:
    return grad + weight * decay if decay else grad


def _sgd(
    weight: Tensor,
    grad: Tensor,
    velocity: Tensor | None,
    *,
    lr: Any,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
) -> Sequence[Tensor | None]:
    grad = _decayed(grad, weight, weight_decay)
    if momentum and velocity is not None:
        velocity = grad if is_first_step else velocity * momentum + grad * (1 - dampening)
        grad = grad + velocity * momentum if nesterov else velocity
    return weight - grad * lr, velocity


def _adagrad(
    weight: Tensor,
    grad: Tensor,
    squares: Tensor,
    count: Tensor,
    *,
    lr: Any,
    lr_decay: float,
    weight_decay: float,
    eps: float,
) -> Sequence[Tensor | None]:
    grad = _decayed(grad, weight, weight_decay)
    squares = squares + grad * grad
    rate = lr / (1 + (count.to(weight.dtype) - 1) * lr_decay)
    return weight - rate * grad / (squares.sqrt() + eps), squares


def _adam(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    greatest: Tensor | None,
    count: Tensor,
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    decoupled: bool = False,
) -> Sequence[Tensor | None]:
    def correction(beta: float) -> Any:
        """`1 - beta ** count`, without the cancellation."""
        return -(count.to(grad.dtype) * math.log(beta)).expm1() if beta else 1

    if decoupled:
        weight = weight * (1 - lr * weight_decay)
    else:
        grad = _decayed(grad, weight, weight_decay)
    mean = mean.lerp(grad, 1 - beta1)
    square = scale = (square * beta2).addcmul(grad, grad, value=1 - beta2)
    if amsgrad and greatest is not None:
        greatest = scale = greatest.maximum(square)
    divisor = scale.sqrt() / correction(beta2) ** 0.5 + eps
    return weight - lr / correction(beta1) * mean / divisor, mean, square, greatest
