"""Random ops as noise, which needs only a shape, and arithmetic on it.

A formula takes `fill` and then its op's arguments. `fill(op, blank, *parameters)` stands for an
in-place op such as `uniform_`, and is called once. With eager's own fills, a formula gives
eager's numbers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from npucc.capture import nodes
from npucc.torch_internals.operators import OpOverload

aten = torch.ops.aten

Fill = Callable[..., Tensor]

FILLS: dict[OpOverload, OpOverload] = {
    aten.bernoulli.p: aten.bernoulli_.float,
    aten.cauchy.default: aten.cauchy_.default,
    aten.exponential.default: aten.exponential_.default,
    aten.geometric.default: aten.geometric_.default,
    aten.log_normal.default: aten.log_normal_.default,
    aten.normal_functional.default: aten.normal_.default,
    aten.random.default: aten.random_.default,
    aten.random.to: aten.random_.to,
    getattr(aten.random, "from"): getattr(aten.random_, "from"),
    aten.uniform.default: aten.uniform_.default,
}
"""The ops that ignore the values of their one tensor, and the in-place form of each."""


def sizes_of(tensor: Node, op: OpOverload = aten.sym_size.int) -> list[Node | int]:
    """Its sizes, or what else `op` says of each dim, with new nodes for the dynamic ones."""
    x = nodes.value(tensor)
    numbers = list(x.shape if op is aten.sym_size.int else x.stride())
    for dim, number in enumerate(numbers):
        if not isinstance(number, int):
            numbers[dim] = tensor.graph.call_function(op, (tensor, dim))
            numbers[dim].meta["val"] = number
    return numbers


def requiring(condition: Tensor, message: str, value: Tensor) -> Tensor:
    """`value`, from a kernel that fails with `message` unless all of `condition` holds."""
    holds = condition.all()
    return value.where(aten._functional_assert_async.msg(holds, message, holds), 0)


def if_probabilities(weights: Tensor, value: Tensor) -> Tensor:
    """`value`, if each row of `weights` is a distribution once it is divided by its sum."""
    least, most = weights.amin(-1), weights.amax(-1)
    problem = "multinomial's probabilities contain inf, nan or a negative number"
    value = requiring((least >= 0) & (most < torch.inf), problem, value)
    return requiring(most != 0, "multinomial's probabilities are all zero in some row", value)


def _dropout(fill: Fill, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 1:  # eager then leaves the generator alone
        fill(aten.uniform_.default, x.new_empty(0))
        return x * (train is False), torch.full_like(x, train is False, dtype=torch.bool)
    kept = fill(aten.bernoulli_.float, torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * kept * (1 / (1 - p)), kept


def _bernoulli(fill: Fill, x: Tensor, p: Tensor | None = None) -> Tensor:
    like, p = (x.new_empty(x.shape), x) if p is None else (x, p)
    dtype = torch.promote_types(p.dtype, torch.float32)
    hits = fill(aten.uniform_.default, torch.empty_like(like, dtype=dtype)) < p
    problem = "bernoulli's probabilities must be between 0 and 1"
    return requiring((p >= 0) & (p <= 1), problem, hits.to(x.dtype))


def _normal(fill: Fill, mean: Any, std: Any = 1.0) -> Tensor:
    if not isinstance(std, Tensor):
        return fill(aten.normal_.default, mean.new_empty(mean.shape), 0.0, std) + mean
    like = torch.broadcast_tensors(mean, std)[0] if isinstance(mean, Tensor) else std
    noise = fill(aten.normal_.default, like.new_empty(like.shape))
    problem = "normal's standard deviations must be 0 or more"
    return requiring(std >= 0, problem, (noise * std).to(like.dtype) + mean)


FORMULAS: dict[OpOverload, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli.Tensor: _bernoulli,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.normal.Tensor_Tensor: _normal,
}
