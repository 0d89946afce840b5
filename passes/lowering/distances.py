"""Distances between pairs of rows, and their gradients."""

import math
from typing import Any

from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, axes_of
from npucc.passes.lowering.array import Array, apply, as_array, positions, where
from npucc.passes.lowering.indexing import take
from npucc.passes.lowering.pointwise import power, sign
from npucc.passes.lowering.reductions import norm
from npucc.passes.lowering.registry import Out, lowering


@lowering("_cdist_forward")
def cdist(out: Out, x: Array, y: Array, order: float, mode: Any) -> Array:
    return norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


@lowering("_cdist_backward")
def cdist_backward(out: Out, grad: Array, x: Array, y: Array, order: float, result: Array) -> Array:
    slope = _slope(x.unsqueeze(-2) - y.unsqueeze(-3), result.unsqueeze(-1), order)
    return (slope * grad.unsqueeze(-1)).sum(-2)


@lowering("_pdist_forward")
def pdist(out: Out, x: Array, order: float) -> Array:
    if 0 in out.shape:
        return as_array(0)
    # Counted from the last pair, those of row `rows - 2 - t` begin at the triangular number t.
    rows, (pair,) = x.shape[0], axes_of(out.shape)
    from_last = positions(out.shape, out.shape[0] - 1 - pair).cast(_pair_type(rows))
    t = ((from_last.cast(DType.F32) * 2 + 0.25).sqrt() - 0.5).cast(from_last.dtype)
    t = t + (_triangle(t + 1) <= from_last) - (_triangle(t) > from_last)
    first, second = -t + (rows - 2), _triangle(t) - from_last + (rows - 1)
    return norm(take(x, 0, first.stored()) - take(x, 0, second.stored()), order, 1)


@lowering("_pdist_backward")
def pdist_backward(out: Out, grad: Array, x: Array, order: float, result: Array) -> Array:
    if 0 in grad.shape:
        return as_array(0)
    rows, square = x.shape[0], (x.shape[0], x.shape[0])
    i, j = (positions(square, index).cast(_pair_type(rows)) for index in axes_of(square))
    low, high = i.minimum(j), i.maximum(j)
    pair = where(i.eq(j), 0, low * (rows - 1) - _triangle(low) + high - 1).stored()
    grads, distances = (where(i.eq(j), 0, take(each, 0, pair)) for each in (grad, result))
    return cdist_backward(out, grads, x, x, order, distances)


def _pair_type(rows: Index) -> DType:
    return as_array(rows * rows).dtype


def _triangle(n: Array) -> Array:
    return n * (n + 1) >> 1


def _slope(difference: Array, distance: Array, order: float) -> Array:
    """The derivative of a distance, taken as zero where it has none."""
    if order == 0:
        return difference * 0
    if order == 1:
        return sign(difference)
    if math.isinf(order):
        return where(abs(difference).eq(distance), sign(difference), 0)
    slope = apply("copysign", power(abs(difference) / distance, order - 1), difference)
    return where(distance.eq(0) | difference.eq(0), 0, slope)
