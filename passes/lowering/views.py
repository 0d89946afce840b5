"""Ops that only move elements: views, padding and concatenation, and their gradients."""

from collections.abc import Sequence
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index, axes_of, dot, within
from npucc.passes.lowering.array import (
    Array,
    Int,
    Operand,
    as_array,
    checked,
    positions,
    replaced,
    where,
)
from npucc.passes.lowering.indexing import in_range, overwritten, put_slices, take
from npucc.passes.lowering.registry import Out, lowering

Start = Int | Array | None
"""An array is a number that is data, such as a loop's counter."""


@lowering("view", "_unsafe_view", "_reshape_alias", "unsqueeze")
@lowering("squeeze", "squeeze.dim", "squeeze.dims", "alias", "detach", "lift_fresh")
@lowering("prims::squeeze", "prims::split_dim", "prims::collapse_view", "prims::view_of")
def reshape(out: Out, x: Array, *arguments: Any) -> Array:
    return x.reshape(out.shape)


@lowering("expand")
def expand(out: Out, x: Array, *arguments: Any) -> Array:
    return x.broadcast(out.shape)


@lowering("prims::broadcast_in_dim")
def broadcast_in_dim(out: Out, x: Array, shape: Any, dims: Sequence[int]) -> Array:
    return x.view(out.shape, lambda *at: [at[dim] for dim in dims])


@lowering("permute", "prims::transpose")
def permute(out: Out, x: Array, order: Sequence[int]) -> Array:
    return x.permute(order)


@lowering("transpose.int", "t")
def transpose(out: Out, x: Array, first: int = 0, second: int = -1) -> Array:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@lowering("flip", "prims::rev")
def flip(out: Out, x: Array, dims: Sequence[int]) -> Array:
    flipped = x.dims(dims) if dims else []
    return x.view(
        x.shape, lambda *at: [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]
    )


@lowering("roll")
def roll(out: Out, x: Array, shifts: Sequence[Int], dims: Sequence[int]) -> Array:
    x = x if dims and x.rank else x.reshape([x.count()])
    for shift, dim in zip(shifts, dims or [0]):
        source = x.axes[dim] - Index.of(shift) % x.shape[dim]
        early, late = (x[replaced(x.axes, dim, at)] for at in (source + x.shape[dim], source))
        x = Array(x.shape, x.dtype, scalar.either(source, late, early))
    return x.reshape(out.shape)


@lowering("repeat")
def repeat(out: Out, x: Array, repeats: Any) -> Array:
    return x.view(out.shape, lambda *at: [i % n for i, n in zip(at[len(at) - x.rank :], x.shape)])


@lowering("slice.Tensor")
def slice_(out: Out, x: Array, dim: int, start: Start, end: Any, step: Int) -> Array:
    if isinstance(start, Array) or isinstance(end, Array):
        return take(x, dim % x.rank, _places(start, end, step, out.shape[dim], x.shape[dim]))
    first = _position(start, x.shape[dim])
    return x.along(dim, out.shape[dim], lambda i: first + i * step)


@lowering("select.int")
def select(out: Out, x: Array, dim: int, index: Int | Array) -> Array:
    if isinstance(index, Array):
        return take(x, dim % x.rank, in_range(index, x.shape[dim], "select", wrap=True))
    return x.along(dim, 1, lambda _: _position(index, x.shape[dim]))


@lowering("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unsafe_split_with_sizes")
def split(out: Out, x: Array, sizes: Any, dim: int) -> list[Array]:
    pieces, start = [], ZERO
    for shape in out.shapes:
        pieces.append(x.along(dim, shape[dim], start.__add__))
        start += shape[dim]
    return pieces


@lowering("unbind.int")
def unbind(out: Out, x: Array, dim: int) -> list[Array]:
    return [select(out, x, dim, index) for index in range(len(out.shapes))]


@lowering("diagonal")
def diagonal(out: Out, x: Array, offset: int, first: int, second: int) -> Array:
    def source(*at: Index) -> list[Index]:
        fixed = {first % x.rank: at[-1] + max(-offset, 0), second % x.rank: at[-1] + max(offset, 0)}
        others = iter(at)
        return [fixed[dim] if dim in fixed else next(others) for dim in range(x.rank)]

    return x.view(out.shape, source)


@lowering("unfold")
def unfold(out: Out, x: Array, dim: int, size: Any, step: Int) -> Array:
    if not x.rank:
        return x
    return x.view(out.shape, lambda *at: replaced(at[:-1], dim, at[dim % x.rank] * step + at[-1]))


@lowering("pixel_shuffle")
def pixel_shuffle(out: Out, x: Array, factor: Int) -> Array:
    def source(*at: Index) -> tuple[Index, ...]:
        *batch, channel, row, column = at
        channel = (channel * factor + row % factor) * factor + column % factor
        return *batch, channel, row // factor, column // factor

    return x.view(out.shape, source)


@lowering("pixel_unshuffle")
def pixel_unshuffle(out: Out, x: Array, factor: Int) -> Array:
    def source(*at: Index) -> tuple[Index, ...]:
        *batch, channel, row, column = at
        down, across = channel // factor % factor, channel % factor
        return *batch, channel // factor // factor, row * factor + down, column * factor + across

    return x.view(out.shape, source)


@lowering("channel_shuffle")
def channel_shuffle(out: Out, x: Array, groups: Int) -> Array:
    return x.along(1, x.shape[1], lambda i: i % groups * (x.shape[1] // groups) + i // groups)


@lowering("as_strided")
def as_strided(
    out: Out, x: Array, sizes: Any, strides: Sequence[Int], offset: Int, order: Sequence[int]
) -> Array:
    """The importer counts `offset` from the start of `x`, and adds the order of its memory."""
    memory = x.permute(order).reshape([x.count()])
    return memory.view(out.shape, lambda *at: [dot(at, map(Index.of, strides)) + offset])


@lowering("cat")
def cat(out: Out, pieces: Sequence[Array], dim: int) -> Array:
    at, end = axes_of(out.shape), ZERO
    spans = []
    for piece in pieces:
        if 0 not in piece.shape:
            spans.append((piece.cast(out.dtype), at[dim] - end))
            end += piece.shape[dim]
    result = None
    for piece, index in reversed(spans):
        value, inside = piece[replaced(at, dim, index)], within(index, piece.shape[dim])
        if result is None:
            result = scalar.protected(value, inside)
        else:
            before_end = scalar.holds(piece.shape[dim] - 1 - index)
            result = scalar.select(before_end, scalar.protected(value, inside), result)
    return as_array(0) if result is None else Array(out.shape, out.dtype, result)


@lowering("constant_pad_nd")
def pad(out: Out, x: Array, padding: Sequence[Int], fill: Operand) -> Array:
    before = [0] * (x.rank - len(padding) // 2) + list(padding[::2][::-1])
    at = [index - shift for index, shift in zip(axes_of(out.shape), before)]
    inside = [guard for index, extent in zip(at, x.shape) for guard in within(index, extent)]
    return Array(out.shape, x.dtype, scalar.guarded(inside, x[at], as_array(fill, x.dtype).value))


@lowering("slice_scatter")
def slice_scatter(
    out: Out, x: Array, source: Array, dim: int, start: Start, end: Any, step: Int
) -> Array:
    if isinstance(start, Array) or isinstance(end, Array):
        places = _places(start, end, step, source.shape[dim], x.shape[dim])
        return put_slices(x, dim % x.rank, places, source)
    return overwritten(x, source, {dim % x.rank: _position(start, x.shape[dim])}, step)


@lowering("select_scatter")
def select_scatter(out: Out, x: Array, source: Array, dim: int, index: Int | Array) -> Array:
    if isinstance(index, Array):
        place = in_range(index, x.shape[dim], "select", wrap=True)
        return put_slices(x, dim % x.rank, place, source)
    return slice_scatter(out, x, source.unsqueeze(dim), dim, index, None, 1)


@lowering("diagonal_scatter")
def diagonal_scatter(
    out: Out, x: Array, source: Array, offset: int, first: int, second: int
) -> Array:
    row, column = x.axes[first], x.axes[second]
    others = [index for dim, index in enumerate(x.axes) if dim not in x.dims([first, second])]
    step = row - max(-offset, 0)
    inside = (column - row - offset, row + offset - column, *within(step, source.shape[-1]))
    value = source.cast(x.dtype)[(*others, step)]
    return Array(x.shape, x.dtype, scalar.guarded(inside, value, x.value))


@lowering("slice_backward")
def slice_backward(out: Out, grad: Array, sizes: Any, *where: Any) -> Array:
    return slice_scatter(out, as_array(0, out.dtype).broadcast(out.shape), grad, *where)


@lowering("select_backward")
def select_backward(out: Out, grad: Array, sizes: Any, dim: int, index: Int) -> Array:
    return select_scatter(out, as_array(0, out.dtype).broadcast(out.shape), grad, dim, index)


def _places(start: Start, end: Start, step: Int, count: Index, extent: Index) -> Array:
    """The positions in a slice whose bounds are data. Tracing has taken it to have `count`."""

    def clamped(bound: Int | Array) -> Array:
        bound = as_array(bound, DType.I64)
        return where(bound < 0, bound + extent, bound).maximum(0).minimum(extent)

    first, last = clamped(0 if start is None else start), clamped(extent if end is None else end)
    span = (last - first).maximum(0)
    fits = (span > (count - 1) * step) & (span <= count * step)
    size = "" if extent.constant is None else f" for a dimension of size {extent}"
    fits = checked(fits, f"slice: bounds out of range{size}, or not as far apart as when traced")
    offsets = positions((count,), axes_of((count,))[0] * step)
    return where(fits, (first + offsets).cast(as_array(extent).dtype), 0).stored()


def _position(index: Int | None, extent: Index) -> Index:
    """A Python index as a count from the start.

    Where the answer depends on a dynamic size, the importer has already made that count.
    """
    if not isinstance(index, int) or index >= 0:
        return Index.of(index or 0)
    return ZERO if (-extent - index).nonnegative else extent + index
