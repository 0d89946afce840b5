"""The layout in which a microkernel reads its right operand: panels as wide as its block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import Index, axes_of, conditions
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Computation
from npucc.dialects.tensor import Access, Shape, Tensor
from npucc.passes.analysis.roles import Roles, panel_axes
from npucc.passes.analysis.unpacking import NIBBLE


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
    shift: Index | None = None
    """If a byte holds the nibbles of two steps, what brings the contraction's own down."""

    def read(self, copy: Tensor) -> Scalar:
        element = scalar.read(copy, self.indices)
        if self.shift is None:
            return element
        return element >> scalar.index_value(self.shift, DType.I32) & NIBBLE


@dataclass(frozen=True)
class PanelMaker:
    """`where` is the contraction's, and `depth` orders its reduced axes."""

    roles: Roles
    unit: MatrixUnit
    where: Sequence[Index]
    depth: Sequence[int]
    first_axis: int = 0

    def of_operand(self, value: Scalar) -> Panels:
        """The right operand, or the read that it is unpacked from."""
        return self._panels(value, self._runs, self._steps)

    def of_nibbles(self, value: Scalar) -> Panels:
        """So that one load serves two steps, and a mask or a shift gives the operand of each."""
        inner, k = self.roles.inner, self.unit.k
        steps = self._steps | {inner: 2 * k}
        low, high = (self._panels(value, self._runs, steps, {inner: n * k}) for n in range(2))
        first, second = (scalar.guarded(half.where, half.value, 0) for half in (low, high))
        shift = self.roles.axis(inner) // k % 2 * 4
        return replace(low, value=first | second << 4, where=(), shift=shift)

    def of_factor(self, access: Access) -> Panels:
        """A scale or the like, once for each run of the depth in which it stays the same."""
        vector, width = self.roles.vector, self._runs[self.roles.vector]
        axes = (
            n for n in (*self.roles.batch, *self.roles.columns, *self.depth) if n in access.axes
        )
        steps = {n: width if n == vector else self._steady(access, n) for n in axes}
        return self._panels(scalar.load(access), {vector: width}, steps)

    @property
    def _runs(self) -> dict[int, int]:
        roles, unit = self.roles, self.unit
        return panel_axes(roles, unit, unit.width(roles.extents[roles.vector].constant))

    @property
    def _steps(self) -> dict[int, int]:
        roles, runs = self.roles, self._runs
        depth = [n for n in self.depth if n in roles.right.axes or n in runs]
        return {n: runs.get(n, 1) for n in (*roles.batch, *roles.columns, *depth)}

    def _steady(self, access: Access, position: int) -> int:
        divisions = (x for x in access.address.quotients if position in x.dividend.axes)
        run = math.gcd(*(each.divisor.constant or 1 for each in divisions)) or 1
        first = access.address.substitute({position: self.roles.axis(position) // run * run})
        is_bounded = any(position in condition.axes for condition in self.where)
        return run if first == access.address and not is_bounded else 1

    def _panels(
        self,
        value: Scalar,
        runs: dict[int, int],
        steps: dict[int, int],
        offsets: dict[int, int] | None = None,
    ) -> Panels:
        """Each outer dim moves its axis by its step, and the last dims go through `runs`."""
        roles = self.roles
        shape = (
            *(roles.extents[position].ceil_div(step) for position, step in steps.items()),
            *map(Index.of, runs.values()),
        )
        own = axes_of(shape, self.first_axis)
        axes = {position: at * step for (position, step), at in zip(steps.items(), own)}
        for position, at in zip(runs, own[len(steps) :]):
            axes[position] += at
        for position, offset in (offsets or {}).items():
            axes[position] += offset
        others = roles.extents.keys() - axes.keys()
        ends = (roles.extents[position] - 1 - roles.axis(position) for position in steps)
        bounds = [c for c in self.where if c.axes.isdisjoint(others)]
        return Panels(
            shape,
            scalar.substitute(value, axes),
            conditions(_by_run(bound, runs, axes) for bound in (*bounds, *ends)),
            (
                *(roles.axis(position) // step for position, step in steps.items()),
                *(roles.axis(position) % run for position, run in runs.items()),
            ),
        )


def factors_of(op: Computation, roles: Roles) -> list[Access]:
    """What a product reads for each column besides its right operand, such as scales."""
    plain = (node.detail for node in op.nodes if scalar.is_plain(node))
    return [access for access in plain if roles.vector in access.axes and access != roles.right]


def _by_run(condition: Index, runs: dict[int, int], axes: dict[int, Index]) -> Index:
    """The condition on the copy's `axes`: on whole runs alone, if it never ends inside one."""
    moved = condition.substitute(axes)
    coarse = (moved // run for position, run in runs.items() if position in condition.axes)
    return next((each for each in coarse if not each.quotients), moved)
