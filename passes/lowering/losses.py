"""The losses that refuse some data. Others are decomposed."""

from typing import Any

from npucc.passes.lowering.array import Array, Int, as_array, checked, positions, where
from npucc.passes.lowering.indexing import in_range, lookup, take
from npucc.passes.lowering.registry import Out, lowering

_NONE, _MEAN, _SUM = range(3)


@lowering("binary_cross_entropy")
def binary_cross_entropy(
    out: Out, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    x, target = _probability(x, "input"), _probability(target, "target").reshape(x.shape)
    losses = (target - 1) * (-x).log1p().maximum(-100) - target * x.log().maximum(-100)
    losses = losses if weight is None else losses * weight
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _probability(x: Array, name: str) -> Array:
    message = f"binary_cross_entropy: all elements of {name} should be between 0 and 1"
    return where(checked((x >= 0) & (x <= 1), message), x, 0)


@lowering("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    out: Out, x: Array, target: Array, weight: Array | None, reduction: int, ignored: Int
) -> tuple[Array, Array]:
    batched = x.rank > 1
    x, counted, classes, weights = _targets(x, target, weight, ignored)
    at = classes.axes
    picked = Array.of(classes.shape, lookup(x, (at[0], classes.value, *at[1:])))
    losses = where(counted, -picked * weights, 0)
    if reduction == _NONE and batched:
        return losses, as_array(0)
    total_weight = weights.sum()
    return losses.sum() / (total_weight if reduction == _MEAN else 1), total_weight


@lowering("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    out: Out, grad: Array, x: Array, target: Array, weight: Array | None, *options: Any
) -> Array:
    reduction, ignored, total_weight = options
    x, counted, classes, weights = _targets(x, target, weight, ignored)
    grad = grad / total_weight if reduction == _MEAN else grad
    share = where(counted, -grad * weights, 0).unsqueeze(1)
    return where(classes.unsqueeze(1).eq(positions(x.shape, x.axes[1])), share, 0)


def _targets(
    x: Array, target: Array, weight: Array | None, ignored: Int
) -> tuple[Array, Array, Array, Array]:
    """`x` with a batch, and for each target: whether it counts, its class and its weight."""
    if x.rank == 1:
        x, target = x.unsqueeze(0), target.reshape([1])
    counted = target.ne(ignored)
    classes = in_range(where(counted, target, 0), x.shape[1], "nll_loss")
    weights = as_array(1, x.dtype) if weight is None else take(weight, 0, classes)
    return x, counted, classes, where(counted, weights, 0)
