"""`interpolate` and its gradient, one dimension at a time.

Each output is a weighted sum of a few taps. Small tables hold their places and their weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, Index, axes_of
from npucc.dialects.stage import Combiner
from npucc.passes.lowering.array import (
    Array,
    Int,
    apply,
    as_array,
    loops,
    positions,
    reduce,
    replaced,
    where,
)
from npucc.passes.lowering.indexing import lookup, scatter, take
from npucc.passes.lowering.registry import Out, lowering


def triangle(distance: Array) -> Array:
    return (1 - distance).maximum(0)


def cubic(distance: Array, slope: float = -0.75) -> Array:
    """Keys's kernel, which has that slope at a distance of one."""
    inner = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    outer = ((slope * distance - 5 * slope) * distance + 8 * slope) * distance - 4 * slope
    return where(distance < 1, inner, where(distance < 2, outer, 0))


def _lanczos(distance: Array) -> Array:
    angle = distance * math.pi
    lobes = apply("sin", angle) / angle * (apply("sin", angle / 3) / (angle / 3))
    return where(distance.eq(0), 1, where(distance < 3, lobes, 0))


@dataclass(frozen=True)
class _Filter:
    """With no `weigh`, the one tap is the element at `shift` into the output's cell."""

    weigh: Callable[[Array], Array] | None = None
    radius: int = 0
    antialiases: bool = False
    shift: float = 0


_FILTERS = {
    **{f"upsample_nearest{rank}d": _Filter() for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _Filter(shift=0.5) for rank in (1, 2, 3)},
    "upsample_linear1d": _Filter(triangle, 1),
    "upsample_bilinear2d": _Filter(triangle, 1),
    "upsample_trilinear3d": _Filter(triangle, 1),
    "upsample_bicubic2d": _Filter(cubic, 2),
    "_upsample_bilinear2d_aa": _Filter(triangle, 1, antialiases=True),
    "_upsample_bicubic2d_aa": _Filter(partial(cubic, slope=-0.5), 2, antialiases=True),
    "_upsample_lanczos2d_aa": _Filter(_lanczos, 3, antialiases=True),
}
RESIZES = tuple(_FILTERS)


@dataclass(frozen=True)
class _Resize:
    """From `extent` elements of one dimension to `outputs` of them."""

    filter: _Filter
    dim: int
    extent: Index
    outputs: Index
    aligned: bool
    factor: float | None
    dtype: DType
    trusts_sizes: bool
    """Whether sizes that are equal, or for the nearest element doubled, overrule the factor."""

    def forward(self, x: Array) -> Array:
        if (copies := self._copies()) is not None:
            return x.along(self.dim, self.outputs, lambda at: at // copies)
        places, weights = self._taps()
        if weights is None:
            return take(x, self.dim, places.reshape([self.outputs]))
        shape = replaced(x.shape, self.dim, self.outputs)
        at, (tap,) = loops(shape, places.shape[:1])
        weight = weights[tap, at[self.dim]]
        element = lookup(x, replaced(at, self.dim, places[tap, at[self.dim]]))
        term = weight * self._unless_idle(weight, element)
        return reduce(Combiner.SUM, shape, places.shape[:1], term)

    def backward(self, grad: Array) -> Array:
        shape = replaced(grad.shape, self.dim, self.extent)
        if (copies := self._copies()) is not None:
            at, (copy,) = loops(shape, [copies])
            source = replaced(at, self.dim, at[self.dim] * copies + copy)
            return reduce(Combiner.SUM, shape, [copies], grad[source])
        places, weights = self._taps()
        at, (output, tap) = loops(shape, reduced := places.shape[::-1])
        share = grad[replaced(at, self.dim, output)]
        if weights is not None:
            share = weights[tap, output] * self._unless_idle(weights[tap, output], share)
        zeros = as_array(0, grad.dtype).broadcast(shape)
        return scatter(Combiner.SUM, zeros, reduced, share, {self.dim: places[tap, output]})

    def _unless_idle(self, weight: scalar.Scalar, value: scalar.Scalar) -> scalar.Scalar:
        """A window with spare taps must not turn an infinity into NaN."""
        return scalar.select(weight.eq(0), 0, value) if self.filter.antialiases else value

    def _copies(self) -> int | None:
        """How often each element is repeated, if that is all. Only powers of two are exact."""
        ratio = self.outputs.exact_div(self.extent)
        copies = ratio.constant if ratio is not None else None
        if copies == 1 and (self.trusts_sizes or self.factor in (None, 1)):
            return 1
        repeats = copies and copies.bit_count() == 1 and self.factor in (None, copies)
        return copies if repeats and self.filter.weigh is None else None

    def _step(self) -> Array:
        """From one output to the next, in elements, rounded as in eager."""
        extent, outputs = (as_array(each, self.dtype) for each in (self.extent, self.outputs))
        if self.aligned:
            return where(outputs > 1, (extent - 1) / (outputs - 1), 0)
        if self.factor is None:
            return extent / outputs
        step = as_array(1 / self.factor, self.dtype)
        if self.trusts_sizes and self.filter.weigh is None:
            step = where(outputs.eq(2 * extent), 0.5, step)
        return where(outputs.eq(extent), 1, step) if self.trusts_sizes else step

    def _count(self) -> Index:
        """At least as many taps as any output has."""
        width, extent, outputs = 2 * self.filter.radius, self.extent, self.outputs
        if not self.filter.antialiases:
            return Index.of(max(1, width))
        if self.factor is not None and not self.aligned:
            return Index.of(math.ceil(width / min(1, self.factor)))
        if extent.constant is None or outputs.constant is None:
            return extent * width * (1 + self.aligned) // outputs + width
        step = (extent.hint - self.aligned) / max(1, outputs.hint - self.aligned)
        return Index.of(min(extent.hint, math.ceil(width * max(1, step))))

    def _taps(self) -> tuple[Array, Array | None]:
        """The places and the weights, by tap and then by output."""
        row, column = (ONE, self.outputs), (self._count(), ONE)
        output = positions(row, axes_of(row)[1]).cast(self.dtype)
        tap, step = positions(column, axes_of(column)[0]).cast(self.dtype), self._step()
        weigh, radius = self.filter.weigh, self.filter.radius
        if weigh is None:
            return self._in_range((output + self.filter.shift) * step), None
        if self.filter.antialiases:
            centre, stretch = (output + 0.5) * step, step.maximum(1)
            place = apply("floor", centre - radius * stretch + 0.5).maximum(0) + tap
            weights = weigh(abs(place - centre + 0.5) * (1 / stretch))
            weights = where(place < self.extent, weights, 0).stored()
            total = weights.sum(0)
            return self._in_range(place), (weights / where(total.eq(0), 1, total)).stored()
        centre = output * step if self.aligned else apply("fma", output + 0.5, step, -0.5)
        centre = centre.maximum(0) if radius == 1 else centre
        below, offset = apply("floor", centre), tap - (radius - 1)
        return self._in_range(below + offset), weigh(abs(centre - below - offset)).stored()

    def _in_range(self, place: Array) -> Array:
        return place.cast(as_array(self.extent).dtype).maximum(0).minimum(self.extent - 1).stored()


def _resizes(
    name: str, source: Sequence[Index], result: Sequence[Index], dtype: DType, *options: Any
) -> list[_Resize]:
    """In the order that does least work. The last dim is dearest, so it goes when least is left."""
    aligned, factors, is_gradient = options
    chosen = _FILTERS[name]
    if chosen.weigh is None:  # eager's kernels differ in what they trust
        trusts_sizes, dtype = is_gradient and not chosen.shift, DType.F32
    else:
        trusts_sizes = not is_gradient if chosen.antialiases else chosen.radius == 1
    found = [
        _Resize(chosen, dim, source[dim], result[dim], aligned, factor or None, dtype, trusts_sizes)
        for dim, factor in enumerate(factors, 2)
    ]
    shrinking = [each for each in found if each.outputs.hint < each.extent.hint]
    return shrinking + [each for each in reversed(found) if each not in shrinking]


def resize(name: str, out: Out, x: Array, size: Sequence[Int], *options: Any) -> Array:
    aligned = len(options) > len(size) and options[0]
    settings = aligned, options[-len(size) :], False
    for each in _resizes(name, x.shape, out.shape, x.dtype.compute, *settings):
        x = each.forward(x)
    return x


for _name in _FILTERS:
    lowering(_name)(lambda *arguments, name=_name: resize(name, *arguments))


@lowering("npucc::resize_backward")
def resize_backward(
    out: Out, name: str, grad: Array, size: Any, aligned: bool, factors: Sequence[float]
) -> Array:
    grad = grad.cast(grad.dtype.compute)
    for each in reversed(_resizes(name, out.shape, grad.shape, grad.dtype, aligned, factors, True)):
        grad = each.backward(grad)
    return grad
