"""Matrix products and convolutions of any rank, and the gradients of convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.index import ZERO, Index, axes_of, within
from npucc.dialects.tensor import Shape
from npucc.passes.lowering.array import Array, Int, Operand, as_array, contract, loops
from npucc.passes.lowering.registry import Out, lowering
from npucc.passes.lowering.windows import Sliding, sliding


def matmul(left: Array, right: Array) -> Array:
    """Over the last two dimensions. The others are the same for both."""
    shape, depth = (*left.shape[:-1], right.shape[-1]), left.shape[-1:]
    (*batch, row, column), (k,) = loops(shape, depth)
    return contract(shape, depth, left[(*batch, row, k)], right[(*batch, k, column)])


lowering("mm", "bmm", "_int_mm")(lambda out, left, right: matmul(left, right))


@lowering("addmm", "baddbmm")
def addmm(out: Out, bias: Array, left: Array, right: Array, beta: Operand, alpha: Operand) -> Array:
    product = matmul(left, right) * as_array(alpha, out.dtype.compute)
    return product if beta == 0 else product + bias * as_array(beta, out.dtype.compute)


@lowering("convolution")
def convolution(out: Out, x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    *geometry, transposed, _, groups = options
    result = (_transposed if transposed else _direct)(out.shape, x, weight, groups, geometry)
    return result if bias is None else result + bias.reshape((*bias.shape, *[1] * (x.rank - 2)))


@lowering("convolution_backward")
def convolution_backward(
    out: Out, grad: Array, x: Array, weight: Array, bias_shape: Any, *options: Any
) -> tuple[Array, Array, Array]:
    *geometry, transposed, _, groups, _ = options
    grad_x = (_direct if transposed else _transposed)(x.shape, grad, weight, groups, geometry)
    image, features = (grad, x) if transposed else (x, grad)
    grad_weight = _correlate(weight.shape, image, features, groups, geometry)
    return grad_x, grad_weight, grad.sum([0, *range(2, grad.rank)])


Geometry = Sequence[Sequence[Int]]  # stride, padding and dilation


def _direct(shape: Shape, image: Array, weight: Array, groups: Int, geometry: Geometry) -> Array:
    windows = _windows(image.shape, shape, weight.shape, geometry)
    (batch, feature, *outputs), (channel, *taps) = loops(shape, weight.shape[1:])
    pixel, inside = _pixel(windows, outputs, taps)
    first = feature // (shape[1] // groups) * weight.shape[1]
    left, right = image[(batch, first + channel, *pixel)], weight[(feature, channel, *taps)]
    return contract(shape, weight.shape[1:], left, right, inside)


def _transposed(
    shape: Shape, features: Array, weight: Array, groups: Int, geometry: Geometry
) -> Array:
    """Each pixel gathers from the windows that cover it.

    Pixels that lie a stride apart meet the same taps. So a pixel's place in its stride has an axis
    of its own, and the result is a product for each place, with no zeros in it.
    """
    windows = _windows(shape, features.shape, weight.shape, geometry)
    phases = [_Phases.of(window) for window in windows]
    per_group = features.shape[1] // groups
    split = (*shape[:2], *(extent for each in phases for extent in (each.steps, each.places)))
    reduced = (per_group, *(window.overlaps for window in windows))
    (batch, channel, *own), (feature, *overlaps) = loops(split, reduced)
    pixel = (each.pixel(*at) for each, *at in zip(phases, own[::2], own[1::2]))
    outputs, taps, inside = [], [], list[Index]()
    for window, position, overlap in zip(windows, pixel, overlaps):
        output, covers = window.covering(position, overlap)
        offset = position - window.start(output)
        outputs.append(output)
        taps.append(offset // window.dilation)
        inside += [*covers, -(offset % window.dilation)]
    feature += channel // weight.shape[1] * per_group
    left = features[(batch, feature, *outputs)]
    right = weight[(feature, channel % weight.shape[1], *taps)]
    sums = contract(split, reduced, left, right, inside)

    batch, channel, *pixels = axes_of(shape)
    at = [index for each, pixel in zip(phases, pixels) for index in each.place(pixel)]
    covered = [c for index, extent in zip(at, split[2:]) for c in within(index, extent)]
    return Array.of(shape, scalar.guarded(covered, sums[(batch, channel, *at)], 0))


@dataclass(frozen=True)
class _Phases:
    """The pixels along a dim, as `steps` of a stride from `first`, each with some `places`."""

    first: Int
    stride: Int
    steps: Index
    places: Index

    @staticmethod
    def of(window: Sliding) -> _Phases:
        stride = Index.of(window.stride)
        if window.overlaps == 1:  # what lies between the windows is zero
            span = window.end(ZERO) - window.start(ZERO)
            return _Phases(window.start(ZERO), stride, window.outputs, span)
        return _Phases(0, stride, window.extent.ceil_div(stride), stride)

    def pixel(self, step: Index, place: Index) -> Index:
        return step * self.stride + place + self.first

    def place(self, pixel: Index) -> tuple[Index, Index]:
        return (pixel - self.first) // self.stride, (pixel - self.first) % self.stride


def _correlate(
    shape: Shape, image: Array, features: Array, groups: Int, geometry: Geometry
) -> Array:
    """The gradient of the weights."""
    windows = _windows(image.shape, features.shape, shape, geometry)
    reduced = (features.shape[0], *features.shape[2:])
    (feature, channel, *taps), (batch, *outputs) = loops(shape, reduced)
    pixel, inside = _pixel(windows, outputs, taps)
    first = feature // (shape[0] // groups) * shape[1]
    left, right = features[(batch, feature, *outputs)], image[(batch, first + channel, *pixel)]
    return contract(shape, reduced, left, right, inside)


def _windows(image: Shape, features: Shape, weight: Shape, geometry: Geometry) -> list[Sliding]:
    return sliding(image, features, len(weight) - 2, weight[2:], *geometry)


def _pixel(
    windows: Sequence[Sliding], outputs: Sequence[Index], taps: Sequence[Index]
) -> tuple[list[Index], list[Index]]:
    found = [window.element(*at) for window, *at in zip(windows, outputs, taps)]
    return [index for index, _ in found], [each for _, inside in found for each in inside]
