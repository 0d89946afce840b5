"""Average, max and adaptive pooling in two and three dimensions, and their gradients.

One-dimensional pools reach us as two-dimensional ones.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, Index, dot, total
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner
from npucc.dialects.tensor import Shape, dense_strides
from npucc.passes.lowering.array import Array, as_array, loops, positions, reduce, replaced, where
from npucc.passes.lowering.registry import Out, lowering
from npucc.passes.lowering.windows import Conditions, Sliding, Window, adaptive, sliding

_Lookup = Callable[[Window, Index, Index], tuple[Index, Conditions]]


def _register(rank: int) -> None:
    @lowering(f"avg_pool{rank}d")
    def avg_pool(out: Out, x: Array, *options: Any) -> Array:
        windows = sliding(x.shape, out.shape, rank, *options[:3])
        return _average(_pool(Combiner.SUM, x, windows), windows, *options[4:])

    @lowering(f"avg_pool{rank}d_backward")
    def avg_pool_backward(out: Out, grad: Array, x: Array, *options: Any) -> Array:
        windows = sliding(x.shape, grad.shape, rank, *options[:3])
        return _spread(_average(grad, windows, *options[4:]), windows)

    @lowering(f"_adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(out: Out, x: Array, size: Any) -> Array:
        windows = adaptive(x.shape, out.shape, rank)
        return _average(_pool(Combiner.SUM, x, windows), windows)

    @lowering(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_avg_pool_backward(out: Out, grad: Array, x: Array) -> Array:
        windows = adaptive(x.shape, grad.shape, rank)
        return _spread(_average(grad, windows), windows)

    @lowering(f"max_pool{rank}d_with_indices")
    def max_pool(out: Out, x: Array, *options: Any) -> tuple[Array, Array]:
        return _maxima(x, sliding(x.shape, out.shape, rank, *options[:4]))

    @lowering(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(out: Out, grad: Array, x: Array, *options: Any) -> Array:
        return _route(grad, options[-1], x, sliding(x.shape, grad.shape, rank, *options[:4]))

    @lowering(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(out: Out, x: Array, size: Any) -> tuple[Array, Array]:
        return _maxima(x, adaptive(x.shape, out.shape, rank))

    @lowering(f"adaptive_max_pool{rank}d_backward")
    def adaptive_max_pool_backward(out: Out, grad: Array, x: Array, indices: Array) -> Array:
        return _route(grad, indices, x, adaptive(x.shape, grad.shape, rank))


_register(rank=2)
_register(rank=3)


def _pool(combiner: Combiner, x: Array, windows: Sequence[Window]) -> Array:
    """One dimension at a time, so a k by k window costs 2k steps and not k * k."""
    if whole := [window.dim for window in windows if window.is_whole]:
        x = x.reduce(combiner, whole)
    for window in windows:
        if not window.is_whole:
            shape = replaced(x.shape, window.dim, window.outputs)
            at, inside = _visit(shape, [window], [window.taps], Window.element)
            x = reduce(combiner, shape, [window.taps], x[at], inside)
    return x


def _spread(grad: Array, windows: Sequence[Window]) -> Array:
    """The transpose of summing windows. Each element gathers, so no two cores write one place."""
    grad = grad.stored()
    for window in reversed(windows):
        shape = replaced(grad.shape, window.dim, window.extent)
        at, inside = _visit(shape, [window], [window.overlaps], Window.covering)
        grad = reduce(Combiner.SUM, shape, [window.overlaps], grad[at], inside)
    return grad


def _average(
    sums: Array, windows: Sequence[Window], count_padding: bool = False, divisor: Any = None
) -> Array:
    def count(window: Window) -> Array:
        margin = window.padding if count_padding and isinstance(window, Sliding) else 0
        return window.count(sums, margin).cast(sums.dtype.compute)

    if divisor is None:
        divisor = functools.reduce(operator.mul, map(count, windows))
    divisor = as_array(divisor, sums.dtype.compute)
    if not sums.dtype.is_float:
        return sums / divisor
    return sums * ((1 / divisor).stored() if divisor.rank else 1 / divisor)


def _maxima(x: Array, windows: Sequence[Window]) -> tuple[Array, Array]:
    """Each window's maximum, and its flat position: that of the first tie, or of the last NaN."""
    best = _pool(Combiner.MAX, x, windows)
    extents = [window.taps for window in windows]
    outputs, taps = loops(best.shape, extents)
    strides = dense_strides([window.extent for window in windows])
    at, inside = _visit(best.shape, windows, extents, Window.element)
    steps = [window.offset(ONE) * stride for window, stride in zip(windows, strides)]
    place, decode = _tap_numbers(taps, extents, steps)
    key = scalar.select(x[at].eq(best.value), place, place.dtype.highest)
    key = scalar.select(x.isnan()[at], -1 - place, key)
    least = reduce(Combiner.MIN, best.shape, extents, key, inside)
    start = dot((window.start(outputs[window.dim]) for window in windows), strides)
    found = decode(where(least < 0, -1 - least, least)) + positions(best.shape, start)
    if all(window.offset(ONE) == 1 for window in windows):
        return best, found
    # Dilated taps can all miss the input. Eager then reports the first that is not before it.
    firsts = (window.first_tap(best) * stride for window, stride in zip(windows, strides))
    return best, where(least.eq(least.dtype.highest), functools.reduce(operator.add, firsts), found)


def _tap_numbers(
    taps: Sequence[Index], extents: Sequence[Index], steps: Sequence[Index]
) -> tuple[Scalar, Callable[[Array], Array]]:
    """A number that rises from tap to tap, and the function from it to the tap's distance.

    That is the distance itself, unless dynamic sizes would make the work of every tap 64-bit.
    """
    distance = scalar.index_value(dot(taps, steps))
    if distance.dtype is DType.I32 or any(extent.constant is None for extent in extents):
        return distance, lambda number: number
    bits = max(extent.hint.bit_length() for extent in extents)
    shifts = [bits * position for position in reversed(range(len(taps)))]

    def decode(number: Array) -> Array:
        digits = ((number >> shift & 2**bits - 1).cast(DType.I64) for shift in shifts)
        return functools.reduce(operator.add, map(operator.mul, digits, steps))

    return scalar.index_value(total(tap * 2**shift for tap, shift in zip(taps, shifts))), decode


def _route(grad: Array, indices: Array, x: Array, windows: Sequence[Window]) -> Array:
    """Each element sums the gradients of the windows whose maximum it was."""
    extents = [window.overlaps for window in windows]
    at, inside = _visit(x.shape, windows, extents, Window.covering)
    strides = dense_strides([window.extent for window in windows])
    place = scalar.index_value(dot((x.axes[window.dim] for window in windows), strides))
    share = scalar.select(indices.cast(place.dtype)[at].eq(place), grad[at], 0)
    return reduce(Combiner.SUM, x.shape, extents, share, inside)


def _visit(
    shape: Shape, windows: Sequence[Window], extents: Sequence[Index], step: _Lookup
) -> tuple[tuple[Index, ...], Conditions]:
    """The indices that a reduction to `shape` reads, and the conditions for reading them."""
    at, reduced = loops(shape, extents)
    inside: Conditions = ()
    for window, counter in zip(windows, reduced):
        index, conditions = step(window, at[window.dim], counter)
        at, inside = replaced(at, window.dim, index), inside + conditions
    return at, inside
