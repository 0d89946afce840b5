"""The layout in which a microkernel reads its right operand: panels as wide as its block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import Index, axes_of, conditions
from npucc.dialects.scalar import Scalar
from npucc.dialects.tensor import Shape
from npucc.passes.analysis.roles import Roles, panel_axes


@dataclass(frozen=True)
class Panels:
    """A copy with the dims (batch and other columns..., panel, depth..., column in the panel).

    For a unit that takes `k` elements of the depth at a time, its innermost axis counts
    groups, and one more dim runs through a group.
    """

    shape: Shape
    value: Scalar
    """What the copy holds, where none of `where` is negative."""
    where: tuple[Index, ...]
    indices: tuple[Index, ...]
    """Where the contraction reads the copy."""


def panels_of(
    roles: Roles,
    unit: MatrixUnit,
    where: Sequence[Index],
    depth: Sequence[int],
    first_axis: int = 0,
) -> Panels:
    """`where` is the contraction's, and `depth` orders its reduced axes."""
    runs = panel_axes(roles, unit, unit.width(roles.extents[roles.vector].constant))
    depth = [position for position in depth if position in roles.right.axes or position in runs]
    outer = {n: runs.get(n, 1) for n in (*roles.batch, *roles.columns, *depth)}
    shape = (
        *(roles.extents[position].ceil_div(run) for position, run in outer.items()),
        *map(Index.of, runs.values()),
    )
    own = axes_of(shape, first_axis)
    axes = {position: at * run for (position, run), at in zip(outer.items(), own)}
    for position, at in zip(runs, own[len(outer) :]):
        axes[position] += at
    others = roles.extents.keys() - axes.keys()
    ends = (roles.extents[position] - 1 - roles.axis(position) for position in runs)
    bounds = [c for c in (*where, *ends) if c.axes.isdisjoint(others)]
    return Panels(
        shape,
        scalar.substitute(scalar.load(roles.right), axes),
        conditions(_by_run(bound, runs, axes) for bound in bounds),
        (
            *(roles.axis(position) // run for position, run in outer.items()),
            *(roles.axis(position) % run for position, run in runs.items()),
        ),
    )


def _by_run(condition: Index, runs: dict[int, int], axes: dict[int, Index]) -> Index:
    """The condition on the copy's `axes`: on whole runs alone, if it never ends inside one."""
    moved = condition.substitute(axes)
    coarse = (moved // run for position, run in runs.items() if position in condition.axes)
    return next((each for each in coarse if not each.quotients), moved)
