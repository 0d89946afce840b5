"""The `copy-operands` pass."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import ZERO, Index, axes_of, product, total
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.passes.analysis.roles import Roles, roles_of, slowest_first, unit_of, with_operand
from npucc.passes.base import GraphPass

_MANY_COLUMNS = 32  # from here on, an element is used often enough to repay transposing it


@dataclass(frozen=True)
class CopyOperands(GraphPass):
    """Pads, widens or transposes a contraction's operand once, so that its inner loop need not.

    contract<8x16> over 4x3                       %p = map<10x4> { %x[d1, d0 - 1] or zero }
      where 0 <= d0 + d3 - 1 < 8 {           ->   contract<8x16> over 4x3 {
      %x[d2, d0 + d3 - 1], %w[d1, d2, d3] }         %p[d0 + d3, d2], %w[d1, d2, d3] }
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        stages: list[Stage] = []
        copies: dict[Hashable, Stage] = {}
        for stage in graph.stages:
            for access, edges, dtype in self._wanted(stage):
                if (found := dense_copy(stage, access, edges, dtype)) is not None:
                    copy, read = found
                    known = copies.setdefault((copy.values, copy.extents, dtype), copy)
                    stages += [copy] * (known is copy)
                    stage = with_operand(stage, access, replace(read, tensor=known.result))
                    stage = replace(stage, where=tuple(c for c in stage.where if c not in edges))
            stages.append(stage)
        return graph.with_stages(stages)

    def _wanted(self, stage: Stage) -> list[tuple[Access, list[Index], DType]]:
        """The operands to copy, with the conditions that padding replaces and the copy's dtype."""
        if (roles := roles_of(stage)) is None or (unit := unit_of(stage, self.target)) is None:
            return []
        left, right = roles.left, roles.right
        rows, columns = edges_of(stage, roles.rows), edges_of(stage, roles.columns)
        dtype = left.tensor.dtype if unit.mixed_signs else unit.operands
        is_slow = left.tensor.dtype is not dtype or _is_worth_transposing(roles, unit)
        wanted = [(left, rows, dtype)] if rows or is_slow else []
        return wanted + [(right, columns, right.tensor.dtype)] * bool(columns)


def edges_of(stage: Stage, side: Sequence[int]) -> list[Index]:
    """The conditions that bear on these axes."""
    return [condition for condition in stage.where if not condition.axes.isdisjoint(side)]


def _is_worth_transposing(roles: Roles, unit: MatrixUnit) -> bool:
    steps = [roles.left.address.stride(position) for position in roles.depth]
    if unit.k > 1:
        return 1 not in steps
    columns = product(roles.extents[position] for position in roles.columns)
    return 1 not in steps and -1 not in steps and columns.hint >= _MANY_COLUMNS


def dense_copy(
    stage: Stage, access: Access, edges: Sequence[Index], dtype: DType
) -> tuple[Stage, Access] | None:
    """A copy of what `access` reads, zero beyond `edges`, and where the stage reads that."""
    windows = _windows(stage, access, edges)
    plain = slowest_first(access.axes.difference(*(window.axes for window in windows)), access)
    outer = [stage.axes[position] for position in plain if position < stage.result.rank]
    inner = [stage.axes[position] for position in plain if position >= stage.result.rank]
    dims = [*outer, *windows, *inner]
    lows, highs = [dim.lower for dim in dims], [dim.upper for dim in dims]
    bounds = [(low, high) for low, high in zip(lows, highs) if low is not None and high is not None]
    if len(bounds) < len(dims):
        return None
    shape = tuple(high - low + 1 for low, high in bounds)
    places = {dim: at + low for dim, at, (low, _) in zip(dims, axes_of(shape), bounds)}

    # A condition on the operand's own axes may be all that keeps its reads inside it.
    guards = [*edges, *(c for c in stage.where if c not in edges and c.axes <= {*plain})]
    moved = [_in_terms_of(places, windows, index) for index in (*access.indices, *guards)]
    found = [index for index in moved if index is not None]
    if len(found) < len(moved):
        return None
    rank = access.tensor.rank
    value = scalar.guarded(found[rank:], scalar.read(access.tensor, found[:rank]), 0)
    result = Tensor(shape, dtype, dense_strides(shape))
    indices = tuple(dim - low for dim, (low, _) in zip(dims, bounds))
    return Stage(Kind.MAP, result, (value,), origins=stage.origins), Access(result, indices)


def _windows(stage: Stage, access: Access, edges: Sequence[Index]) -> list[Index]:
    """The sums of an output position and a tap, such as `2 * d0 + d3`, slowest first."""
    rank = stage.result.rank
    sliding = (i for i in access.indices if i.axes and min(i.axes) < rank <= max(i.axes))
    windows: dict[int, Index] = {}
    for index in (*edges, *sliding):
        window = index - index.parts.get(None, ZERO)
        if all(window.axes.isdisjoint(other.axes) for other in windows.values()):
            windows[min(window.axes)] = window if window.terms[0][1] > 0 else -window
    return [windows[position] for position in slowest_first(windows, access)]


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
