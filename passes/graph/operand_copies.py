"""Copies of a contraction's operand that need no conditions: padded, and channels-last."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index, axes_of, product, total, within
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Access, Shape, Tensor, dense_strides
from npucc.passes.analysis.locality import slides
from npucc.passes.analysis.roles import slowest_first


def edges_of(stage: Stage, side: Sequence[int]) -> list[Index]:
    """The conditions that bear on these axes."""
    return [condition for condition in stage.where if not condition.axes.isdisjoint(side)]


def dense_copy(
    stage: Stage, access: Access, edges: Sequence[Index], dtype: DType, as_it_lies: bool = False
) -> tuple[Stage, Access] | None:
    """A copy of what `access` reads, zero beyond `edges`, and where the stage reads that.

    Its depth is innermost. With `as_it_lies`, a depth that lies outside an image's channels stays
    there, as the batch does for the gradient of a filter.
    """
    windows = _windows(stage, access, edges)
    plain = slowest_first(access.axes.difference(*(window.axes for window in windows)), access)
    outer = [stage.axes[position] for position in plain if position < stage.result.rank]
    inner = [stage.axes[position] for position in plain if position >= stage.result.rank]
    dims = [*outer, *windows, *inner]
    if as_it_lies and windows and inner and plain[-1] < stage.result.rank:
        dims = [*inner, *windows, *outer]
    lows, highs = [dim.lower for dim in dims], [dim.upper for dim in dims]
    bounds = [(low, high) for low, high in zip(lows, highs) if low is not None and high is not None]
    if len(bounds) < len(dims):
        return None
    shape = tuple(high - low + 1 for low, high in bounds)
    places = {dim: at + low for dim, at, (low, _) in zip(dims, axes_of(shape), bounds)}

    # A condition on the operand's own axes may be all that keeps its reads inside it.
    guards = [*edges, *(c for c in stage.where if c not in edges and c.axes <= {*plain})]
    moved = [
        _in_terms_of(places, windows, index) or _through_divisions(places, shape, index)
        for index in (*access.indices, *guards)
    ]
    found = [index for index in moved if index is not None]
    if len(found) < len(moved):
        return None
    rank = access.tensor.rank
    # The box around a window may hold places that the stage never reads.
    inside = [c for at, extent in zip(found, access.tensor.shape) for c in within(at, extent)]
    conditions = list(dict.fromkeys([*found[rank:], *inside]))
    value = scalar.guarded(conditions, scalar.read(access.tensor, found[:rank]), 0)
    result = Tensor(shape, dtype, dense_strides(shape))
    indices = tuple(dim - low for dim, (low, _) in zip(dims, bounds))
    return Stage(Kind.MAP, result, (value,), origins=stage.origins), Access(result, indices)


def _windows(stage: Stage, access: Access, edges: Sequence[Index]) -> list[Index]:
    """The sums of an output position and a tap, such as `2 * d0 + d3`, slowest first."""
    sliding = (index for index in access.indices if slides(stage, index))
    windows: dict[int, Index] = {}
    for index in (*edges, *map(_undivided, sliding)):
        window = index - index.parts.get(None, ZERO)
        if all(window.axes.isdisjoint(other.axes) for other in windows.values()):
            windows[min(window.axes)] = window if window.terms[0][1] > 0 else -window
    found = [windows[position] for position in slowest_first(windows, access)]
    # Groups of channels look like windows too, and belong innermost with the channels.
    return sorted(found, key=lambda x: bool(edges) and _is_groups(stage, x, edges))


def _is_groups(stage: Stage, window: Index, edges: Sequence[Index]) -> bool:
    is_padded = any(edge.axes & window.axes for edge in edges)
    points = product(stage.extents[position] for position in window.axes)
    return not is_padded and window.upper == points - 1


def _undivided(index: Index) -> Index:
    """What a view divides, if that is a window."""
    inner = (each.dividend for each in index.quotients if len(each.dividend.axes) > 1)
    return next(map(_undivided, inner), index)


def _in_terms_of(
    places: dict[Index, Index], windows: Collection[Index], index: Index
) -> Index | None:
    """`index` on the copy's axes. None if it depends on a window's axes but through the window."""
    terms = []
    for window in windows:
        steps = ((index.stride(n), window.stride(n)) for n in sorted(window.axes))
        scales = (a.exact_div(b) for a, b in steps if a is not None and b is not None)
        if (scale := next(scales, None)) is not None:
            index -= window * scale
            terms.append(places[window] * scale)
    plain = {dim.as_axis: at for dim, at in places.items() if dim.as_axis is not None}
    return total([index.substitute(plain), *terms]) if index.axes <= plain.keys() else None


def _through_divisions(places: dict[Index, Index], shape: Shape, index: Index) -> Index | None:
    """The same for an image that is a view, such as a pixel shuffle, of its tensor."""
    first = 1 + max(position for dim in (*places, index) for position in dim.axes)
    solved: dict[int, Index] = {}
    for (dim, at), new in zip(places.items(), axes_of(shape, first)):
        if (position := next((n for n in dim.axes if dim.stride(n) == 1), None)) is not None:
            solved[position] = new + at.offset - dim.substitute({position: ZERO})
    moved = index.substitute(solved)
    back = {n: at - at.offset for n, at in enumerate(places.values(), first)}
    return moved.substitute(back) if moved.axes <= back.keys() else None
