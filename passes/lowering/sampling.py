"""`grid_sample` in two and three dimensions, and its gradients."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from npucc.dialects.index import ONE, Index, axes_of
from npucc.dialects.stage import Combiner
from npucc.passes.lowering.array import Array, apply, as_array, loops, where
from npucc.passes.lowering.indexing import lookup, scatter
from npucc.passes.lowering.registry import Out, lowering
from npucc.passes.lowering.resizing import cubic
from npucc.passes.lowering.views import cat

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@dataclass(frozen=True)
class _Tap:
    """Along one dimension, by batch, one channel and point. `slope` is its weight's."""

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
        place = where(is_inside, place, 0).cast(as_array(self.extent).dtype)
        return _Tap(place.stored(), is_inside.stored(), weight, slope)


def _cubic_slope(offset: Array) -> Array:
    distance = abs(offset)
    inner, outer = (3.75 * distance - 4.5) * distance, (7.5 - 2.25 * distance) * distance - 6
    return where(distance < 1, inner, outer) * apply("copysign", 1, offset)


@dataclass(frozen=True)
class _Corner:
    """A tap on each side."""

    taps: Sequence[_Tap]

    def inside(self, x: Array) -> Array:
        return where(reduce(operator.and_, (tap.is_inside for tap in self.taps)), x, 0)

    def weight(self, varied: int | None = None) -> Array:
        """Or its slope along one side."""
        factors = (x.slope if side == varied else x.weight for side, x in enumerate(self.taps))
        return reduce(operator.mul, factors)

    def elements(self, x: Array) -> Array:
        at = axes_of(shape := (*x.shape[:2], *self.taps[0].place.shape[2:]))
        places = (tap.place[at] for tap in self.taps)
        return self.inside(Array.of(shape, lookup(x, (*at[:2], *places))))


def _corners(x: Array, grid: Array, *options: Any) -> Iterator[_Corner]:
    """The grid's last dim lists the sides from the innermost."""
    shape = (grid.shape[0], ONE, *grid.shape[1:-1])
    sides = (
        _Side(extent, *options).taps(grid.along(-1, 1, Index.of(n).__add__).reshape(shape))
        for n, extent in zip(reversed(range(x.rank - 2)), x.shape[2:])
    )
    return map(_Corner, itertools.product(*sides))


@lowering("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(out: Out, x: Array, grid: Array, *options: Any) -> Array:
    x = x.stored()
    terms = (each.elements(x) * each.weight() for each in _corners(x, grid, *options))
    return reduce(operator.add, terms)


@lowering("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    out: Out, grad: Array, x: Array, grid: Array, *options: Any
) -> tuple[Array, Array]:
    x, grad_x = x.stored(), as_array(0, x.dtype.compute).broadcast(x.shape)
    slopes, (own, points) = [as_array(0)] * (x.rank - 2), loops(x.shape, grad.shape[2:])
    at = (*own[:2], *points)
    for corner in _corners(x, grid, *options[:3]):
        share = corner.inside(grad * corner.weight())[at]
        places = {dim: tap.place[at] for dim, tap in enumerate(corner.taps, 2)}
        grad_x = scatter(Combiner.SUM, grad_x, grad.shape[2:], share, places)
        pull = (corner.elements(x) * grad).sum(1)
        slopes = [total + pull * corner.weight(side) for side, total in enumerate(slopes)]
    columns = [each.reshape((*grid.shape[:-1], 1)) for each in reversed(slopes)]
    return grad_x, cat(Out(out.shapes[1:], out.dtypes[1:]), columns, -1)
