"""Layer, group and batch normalization and their gradients.

RMS, instance and local response norms reach us as the ops that they are made of.
"""

from collections.abc import Sequence
from typing import Any

from npucc.dialects.index import ONE
from npucc.passes.lowering.array import Array, Dims, Int, Operand, as_array
from npucc.passes.lowering.reductions import variance
from npucc.passes.lowering.registry import Out, lowering

Gradients = tuple[Array, Array, Array]


@lowering("native_layer_norm")
def layer_norm(
    out: Out, x: Array, shape: Sequence[Int], weight: Array | None, bias: Array | None, eps: Operand
) -> tuple[Array, ...]:
    dims = range(x.rank - len(shape), x.rank)
    mean, rstd = _statistics(x, dims, eps)
    return _affine((x - mean) * rstd, weight, bias), mean, rstd


@lowering("native_layer_norm_backward")
def layer_norm_backward(
    out: Out,
    grad: Array,
    x: Array,
    shape: Sequence[Int],
    mean: Array,
    rstd: Array,
    weight: Array | None,
    *unused: Any,
) -> Gradients:
    normal = (x - mean) * rstd
    dims = range(x.rank - len(shape), x.rank)
    scaled = _affine(grad, weight)
    grad_x = _input_gradient(scaled, normal, rstd, scaled.mean(dims), (scaled * normal).mean(dims))
    rows = range(x.rank - len(shape) + 1)  # with a leading unit, since no dims would mean all
    return grad_x, (grad * normal).unsqueeze(0).sum(rows), grad.unsqueeze(0).sum(rows)


@lowering("native_group_norm")
def group_norm(
    out: Out, x: Array, weight: Array | None, bias: Array | None, *sizes: Any
) -> tuple[Array, ...]:
    *_, groups, eps = sizes
    x = _grouped(x, groups)
    mean, rstd = _statistics(x, range(2, x.rank), eps)
    scale = _affine(rstd, _per_channel(weight, x, dims=2))
    return _affine(x - mean, scale, _per_channel(bias, x, dims=2)), mean, rstd


@lowering("native_group_norm_backward")
def group_norm_backward(
    out: Out, grad: Array, x: Array, mean: Array, rstd: Array, weight: Array | None, *sizes: Any
) -> Gradients:
    *_, groups, _ = sizes
    grad, x = _grouped(grad, groups), _grouped(x, groups)
    mean, rstd = (each.reshape((*x.shape[:2], *[1] * (x.rank - 2))) for each in (mean, rstd))
    weight, normal = _per_channel(weight, x, dims=2), (x - mean) * rstd
    by_channel = [each.sum(range(3, x.rank)) for each in (grad, grad * normal)]
    means = [_affine(each, weight).sum(2) / x.count(range(2, x.rank)) for each in by_channel]
    grad_x = _input_gradient(_affine(grad, weight), normal, rstd, *means)
    return grad_x, by_channel[1].sum(0), by_channel[0].sum(0)


@lowering("_native_batch_norm_legit_functional")
def batch_norm(
    out: Out,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: Operand,
    eps: Operand,
) -> tuple[Array, ...]:
    """Also returns the running statistics after this batch."""
    if not training:
        results = frozen_batch_norm(out, x, weight, bias, running_mean, running_var, momentum, eps)
        return *results, running_mean, running_var
    y, mean, rstd, biased = _batch_norm(x, weight, bias, eps)
    count = as_array(x.count(_all_but_channels(x)), biased.dtype)
    old, new = (running_mean, running_var), (mean, biased * count / (count - 1))
    rate = as_array(momentum, biased.dtype)
    updated = (a * (1 - rate) + b.reshape(a.shape) * rate for a, b in zip(old, new))
    return y, mean, rstd, *updated


@lowering("_native_batch_norm_legit.no_stats")
def batch_norm_without_running_statistics(
    out: Out, x: Array, weight: Array | None, bias: Array | None, *options: Any
) -> tuple[Array, ...]:
    *_, eps = options
    return _batch_norm(x, weight, bias, eps)[:3]


@lowering("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    out: Out,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    var: Array,
    momentum: Operand,
    eps: Operand,
) -> tuple[Array, ...]:
    scale = _affine(1 / (var + eps).sqrt(), weight).stored()
    shift = _affine(-mean, scale, bias)
    return _affine(x, _per_channel(scale, x), _per_channel(shift, x)), as_array(0), as_array(0)


@lowering("native_batch_norm_backward")
def batch_norm_backward(
    out: Out,
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    rstd: Array,
    training: bool,
    eps: Operand,
    mask: Any,
) -> Gradients:
    if not training:
        mean, rstd = running_mean, (1 / (running_var + eps).sqrt()).stored()
    dims, shape = _all_but_channels(x), (x.shape[1], *[ONE] * (x.rank - 2))
    normal, scale = (x - mean.reshape(shape)) * rstd.reshape(shape), _affine(rstd, weight)
    grad_weight, grad_bias = (grad * normal).sum(dims), grad.sum(dims)
    if not training:
        return grad * scale.reshape(shape), grad_weight, grad_bias
    means = grad_bias / x.count(dims), grad_weight / x.count(dims)
    return _input_gradient(grad, normal, scale.reshape(shape), *means), grad_weight, grad_bias


def _batch_norm(
    x: Array, weight: Array | None, bias: Array | None, eps: Operand
) -> tuple[Array, Array, Array, Array]:
    dims = _all_but_channels(x)
    mean, biased = x.mean(dims).stored(), variance(x, dims)
    rstd = (1 / (biased + eps).sqrt()).stored()
    scale = _affine(rstd, _per_channel(weight, x))
    return _affine(x - mean, scale, _per_channel(bias, x)), mean, rstd, biased


def _statistics(x: Array, dims: Dims, eps: Operand) -> tuple[Array, Array]:
    mean = x.sum(dims) if x.count(dims) == 0 else x.mean(dims)  # eager's mean of nothing is 0 here
    return mean.stored(), (1 / (variance(x, dims) + eps).sqrt()).stored()


def _input_gradient(
    grad: Array, normal: Array, scale: Array, mean_grad: Array, mean_product: Array
) -> Array:
    return (grad - mean_grad - normal * mean_product) * scale


def _affine(x: Array, weight: Array | None, bias: Array | None = None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _grouped(x: Array, groups: Int) -> Array:
    """As (batch, group, channel of the group, positions...), with at least one position."""
    return x.reshape((x.shape[0], groups, x.shape[1] // groups, *(x.shape[2:] or [1])))


def _per_channel(values: Array | None, x: Array, dims: int = 1) -> Array | None:
    """Shaped to broadcast against `x`, whose channels are the `dims` dimensions after the batch."""
    shape = (*x.shape[1 : 1 + dims], *[ONE] * (x.rank - 1 - dims))
    return None if values is None else values.reshape(shape)


def _all_but_channels(x: Array) -> list[int]:
    return [0, *range(2, x.rank)]
