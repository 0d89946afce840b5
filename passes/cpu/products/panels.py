"""The layout in which a microkernel streams an operand: panels as wide as its register block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.index import Index, axes_of, conditions
from npucc.dialects.scalar import Scalar
from npucc.dialects.tensor import Shape
from npucc.passes.analysis.roles import Roles


@dataclass(frozen=True)
class Panels:
    """A copy with the dims (batch and other columns..., panel, depth..., column in the panel)."""

    shape: Shape
    value: Scalar
    """What the copy holds, where none of `where` is negative."""
    where: tuple[Index, ...]
    indices: tuple[Index, ...]
    """Where the contraction reads the copy."""


def panels_of(
    roles: Roles, where: Sequence[Index], depth: Sequence[int], width: int, first_axis: int = 0
) -> Panels:
    """`where` is the contraction's, and `depth` orders its reduced axes."""
    outer, vector = [*roles.batch, *roles.columns[:-1]], roles.vector
    depth = [position for position in depth if position in roles.right.axes]
    column, columns = roles.axis(vector), roles.extents[vector]
    shape = (
        *(roles.extents[position] for position in outer),
        columns.ceil_div(width),
        *(roles.extents[position] for position in depth),
        Index.of(width),
    )
    *own, lane = axes_of(shape, first_axis)
    axes = dict(zip([*outer, vector, *depth], own))
    axes[vector] = axes[vector] * width + lane
    others = roles.extents.keys() - axes.keys()
    bounds = [c for c in (*where, columns - 1 - column) if c.axes.isdisjoint(others)]
    return Panels(
        shape,
        scalar.substitute(scalar.load(roles.right), axes),
        conditions(_by_panel(bound.substitute(axes), width) for bound in bounds),
        (*map(roles.axis, outer), column // width, *map(roles.axis, depth), column % width),
    )


def _by_panel(condition: Index, width: int) -> Index:
    """The same condition, on the panel alone if it never ends inside one."""
    return condition if (coarse := condition // width).quotients else coarse
