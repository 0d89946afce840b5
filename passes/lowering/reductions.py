"""Sums, extremes, variances, scans and softmax, over any dimensions."""

import math
from collections.abc import Sequence
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import dot
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.tensor import dense_strides
from npucc.passes.lowering.array import Array, Dims, Operand, as_array, emit, positions, where
from npucc.passes.lowering.pointwise import power
from npucc.passes.lowering.registry import Out, lowering


@lowering("sum.dim_IntList", "prims::sum")
def sum_(out: Out, x: Array, dims: Dims, *options: Any) -> Array:
    counts = x.dtype is DType.BOOL and out.dtype is DType.I64
    return x.cast(as_array(x.count(dims)).dtype if counts else out.dtype).sum(dims)


lowering("sum")(lambda out, x, dtype: sum_(out, x, None))
lowering("mean")(lambda out, x, dtype: x.cast(out.dtype).mean())
lowering("mean.dim")(lambda out, x, dims, *_: x.cast(out.dtype).mean(dims))
lowering("prod")(lambda out, x, dtype: x.cast(out.dtype).reduce(Combiner.PROD))
lowering("prod.dim_int")(lambda out, x, dim, *_: x.cast(out.dtype).reduce(Combiner.PROD, dim))
lowering("amax", "max")(lambda out, x, dims=None, *_: x.max(dims))
lowering("amin", "min")(lambda out, x, dims=None, *_: x.reduce(Combiner.MIN, dims))
lowering("aminmax")(lambda out, x, dim, _: (x.reduce(Combiner.MIN, dim), x.max(dim)))
lowering("argmax")(lambda out, x, dim, _: _extreme(Combiner.MAX, x, dim)[1])
lowering("argmin")(lambda out, x, dim, _: _extreme(Combiner.MIN, x, dim)[1])
lowering("max.dim")(lambda out, x, dim, _: _extreme(Combiner.MAX, x, dim))
lowering("min.dim")(lambda out, x, dim, _: _extreme(Combiner.MIN, x, dim))
lowering("any", "any.dim", "any.dims")(lambda out, x, dims=None, *_: _truth(Combiner.MAX, x, dims))
lowering("all", "all.dim", "all.dims")(lambda out, x, dims=None, *_: _truth(Combiner.MIN, x, dims))
lowering("cumsum")(lambda out, x, dim, _: scan(Combiner.SUM, x.cast(out.dtype), dim))
lowering("cumprod")(lambda out, x, dim, _: scan(Combiner.PROD, x.cast(out.dtype), dim))
lowering("logcumsumexp", "_logcumsumexp")(lambda out, x, dim: scan(Combiner.LOG_SUM, x, dim))


def _truth(combiner: Combiner, x: Array, dims: Dims) -> Array:
    truths = x.cast(DType.BOOL)
    return truths if dims == [] else truths.reduce(combiner, dims)


def _extreme(combiner: Combiner, x: Array, dim: int | None) -> tuple[Array, Array]:
    """The extreme value, and where it first occurs. If there is a NaN, only NaNs match."""
    dims, best = x.dims(dim), x.reduce(combiner, dim)
    flat = dot((x.axes[d] for d in dims), dense_strides([x.shape[d] for d in dims]))
    place = positions(x.shape, flat)
    matching = where(x.eq(best) | x.isnan(), place, place.dtype.highest)
    return best, matching.reduce(Combiner.MIN, dim)


def scan(combiner: Combiner, x: Array, dim: int) -> Array:
    if x.count(dim) in (0, 1):
        return x
    along = tuple(x.dims(dim))
    return emit(Kind.SCAN, x.shape, x.dtype.compute, x.value, combiner=combiner, along=along)


def variance(x: Array, dims: Dims, correction: Operand = 0) -> Array:
    count = as_array(x.count(dims), x.dtype.compute)
    if not isinstance(correction, int) or correction:
        count = (count - correction).maximum(0)
    return x.reduce(Combiner.SPREAD, dims) / count


@lowering("var.correction")
def var(out: Out, x: Array, dims: Dims, correction: Operand | None, keepdim: bool) -> Array:
    return variance(x, dims, 1 if correction is None else correction)


lowering("std.correction")(lambda *arguments: var(*arguments).sqrt())
lowering("var_mean.correction")(
    lambda out, x, dims, *rest: (var(out, x, dims, *rest), x.mean(dims))
)
lowering("std_mean.correction")(
    lambda out, x, dims, *rest: (var(out, x, dims, *rest).sqrt(), x.mean(dims))
)


def norm(x: Array, order: float, dims: Dims) -> Array:
    if order == 0:
        return x.ne(0).cast(x.dtype.compute).sum(dims)
    if x.count(dims) == 1:
        return abs(x)
    if math.isinf(order) and x.count(dims) != 0:
        return abs(x).reduce(Combiner.MAX if order > 0 else Combiner.MIN, dims)
    total = power(x if order % 2 == 0 else abs(x), order).sum(dims)
    return total if math.isinf(order) else power(total, 1 / order)


@lowering("linalg_vector_norm")
def vector_norm(out: Out, x: Array, order: float, dims: Dims, *options: Any) -> Array:
    return norm(x.cast(out.dtype), order, dims)


@lowering("logsumexp")
def logsumexp(out: Out, x: Array, dims: Sequence[int], keepdim: bool) -> Array:
    x = x.cast(out.dtype)
    top = x.max(dims)
    return where(abs(top).eq(math.inf), top, (x - top).exp().sum(dims).log() + top)


@lowering("_softmax")
def softmax(out: Out, x: Array, dim: int, half_to_float: bool) -> Array:
    weights = (x - x.max(dim)).exp().stored()
    return weights * (1 / weights.sum(dim))


@lowering("_safe_softmax")
def safe_softmax(out: Out, x: Array, dim: int, dtype: Any) -> Array:
    weights, scale, _ = masked_softmax_parts(x.cast(out.dtype), dim)
    return weights * scale


def masked_softmax_parts(x: Array, dim: int) -> tuple[Array, Array, Array]:
    """Weights, the factor that normalizes them, and logsumexp. A row of -inf has no weight."""
    top = x.max(dim)
    weights = Array.of(x.shape, scalar.exp_below(x.value, top.broadcast(x.shape).value)).stored()
    total = weights.sum(dim)
    total = where(total.eq(0), 1, total)
    return weights, 1 / total, where(top.eq(-math.inf), 0, top) + total.log()


@lowering("_log_softmax")
def log_softmax(out: Out, x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = x - x.max(dim)
    return shifted - shifted.exp().sum(dim).log()


@lowering("_softmax_backward_data")
def softmax_backward(out: Out, grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    return y * (grad - (grad * y).sum(dim))


@lowering("_log_softmax_backward_data")
def log_softmax_backward(out: Out, grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    return grad - y.exp() * grad.sum(dim)
