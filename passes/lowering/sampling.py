"""`grid_sample` in two and three dimensions, and its gradients."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from npucc.dialects.index import Index, product
from npucc.dialects.stage import Combiner
from npucc.passes.lowering.array import Array, apply, as_array, loops, where
from npucc.passes.lowering.indexing import lookup, scatter
from npucc.passes.lowering.registry import Out, lowering
from npucc.passes.lowering.resizing import cubic

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@dataclass(frozen=True)
class _Tap:
    """Along one dimension, for each batch and point. `slope` is its weight's, along the grid."""

    place: Array
    is_inside: Array
    weight: Array
    slope: Array


@dataclass(frozen=True)
class _Side:
    extent: Index
    mode: int
    padding: int
    aligned: bool

    def taps(self, coordinate: Array) -> list[_Tap]:
        extent = as_array(self.extent, coordinate.dtype.compute)
        half = (extent - 1) / 2 if self.aligned else extent / 2
        centre, rate = apply("fma", coordinate + 1, half, 0 if self.aligned else -0.5), half
        if self.mode != _CUBIC:
            centre, direction = self._folded(centre)
            rate = half * direction
        one = as_array(1, extent.dtype)
        if self.mode == _NEAREST:
            return [self._tap(apply("round", centre), one, one * 0)]
        below = apply("floor", centre)
        past = centre - below
        if self.mode == _LINEAR:
            return [self._tap(below, 1 - past, -rate), self._tap(below + 1, past, rate)]
        return [
            self._tap(
                self._folded(below + n)[0], cubic(abs(past - n)), _cubic_slope(past - n) * rate
            )
            for n in range(-1, 3)
        ]

    def _folded(self, place: Array) -> tuple[Array, Array]:
        """The place that padding takes this one from, and which way it moves with it."""
        last, direction = as_array(self.extent - 1, place.dtype), as_array(1, place.dtype)
        if self.padding == _REFLECTION:
            margin = 0 if self.aligned else 0.5
            distance, span = place + margin, last + 2 * margin
            extra = apply("rem", abs(distance), 2 * span)
            place = where(span.eq(0), 0, extra.minimum(2 * span - extra) - margin)
            direction = where((distance < 0) ^ (extra > span), -direction, direction)
        if self.padding == _ZEROS:
            return place, direction
        is_inside = (place > 0) & (place < last)
        return where(place > 0, place.minimum(last), 0), where(is_inside, direction, 0)

    def _tap(self, place: Array, weight: Array, slope: Array) -> _Tap:
        is_inside = (place >= 0) & (place < self.extent)
        return _Tap(where(is_inside, place, 0), is_inside, weight, slope)


def _cubic_slope(offset: Array) -> Array:
    distance = abs(offset)
    inner, outer = (3.75 * distance - 4.5) * distance, (7.5 - 2.25 * distance) * distance - 6
    return where(distance < 1, inner, outer) * apply("copysign", 1, offset)


@dataclass(frozen=True)
class _Corner:
    """A tap on each side. Its arrays are by batch, a single channel, and point."""

    taps: Sequence[_Tap]
    place: Array
    is_inside: Array

    def weight(self, varied: int | None = None) -> Array:
        """Or its slope along one side."""
        factors = (x.slope if side == varied else x.weight for side, x in enumerate(self.taps))
        return math.prod(factors, start=as_array(1))

    def elements(self, planes: Array) -> Array:
        shape = (*planes.shape[:2], self.place.shape[2])
        at, _ = loops(shape, ())
        return where(self.is_inside, Array.of(shape, lookup(planes, (*at[:2], self.place[at]))), 0)


def _corners(x: Array, grid: Array, *options: Any) -> Iterator[_Corner]:
    extents = x.shape[2:]
    grid = grid.reshape((grid.shape[0], 1, product(grid.shape[1:-1]), len(extents)))
    sides = (
        _Side(extent, *options).taps(grid.view(grid.shape[:3], lambda *at, n=n: (*at, Index.of(n))))
        for n, extent in zip(reversed(range(len(extents))), extents)
    )
    dtype = as_array(product(extents)).dtype
    for taps in itertools.product(*sides):
        place = as_array(0, dtype)
        for tap, extent in zip(taps, extents):
            place = place * extent + tap.place.cast(dtype)
        is_inside = reduce(operator.and_, (tap.is_inside for tap in taps))
        yield _Corner(taps, place.cast(dtype).stored(), is_inside.stored())


def _planes(x: Array) -> Array:
    return x.reshape((*x.shape[:2], product(x.shape[2:])))


@lowering("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(out: Out, x: Array, grid: Array, *options: Any) -> Array:
    planes = _planes(x).stored()
    terms = (each.elements(planes) * each.weight() for each in _corners(x, grid, *options))
    return reduce(operator.add, terms).stored()


@lowering("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    out: Out, grad: Array, x: Array, grid: Array, *options: Any
) -> list[Array]:
    planes, grad, sides = _planes(x).stored(), _planes(grad), x.rank - 2
    grad_x, slopes = as_array(0, x.dtype.compute).broadcast(planes.shape), [as_array(0)] * sides
    at, (point,) = loops(planes.shape, grad.shape[2:])
    at = (*at[:2], point)
    for corner in _corners(x, grid, *options[:3]):
        share = where(corner.is_inside, grad * corner.weight(), 0)
        grad_x = scatter(Combiner.SUM, grad_x, grad.shape[2:], share[at], {2: corner.place[at]})
        pull = (corner.elements(planes) * grad).sum(1)
        slopes = [total + pull * corner.weight(side) for side, total in enumerate(slopes)]
    shape = (*slopes[0].shape, Index.of(sides))
    side = Array.of(shape, as_array(sides - 1 - loops(shape, ())[0][3]).value)
    grad_grid = slopes[0].unsqueeze(3).broadcast(shape)
    for number in range(1, sides):
        grad_grid = where(side.eq(number), slopes[number].unsqueeze(3), grad_grid)
    return [grad_x, grad_grid]
