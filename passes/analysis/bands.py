"""How a side of a product with several axes, such as an image's rows and columns, becomes one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import ZERO
from npucc.passes.analysis.roles import Roles

_WASTE = 1.35  # the rows that one copy may move for each that is wanted


@dataclass(frozen=True)
class Side:
    """The rows or columns of the unit's matrix that a step along each of `axes` moves by."""

    axes: tuple[int, ...]
    pitches: tuple[int, ...]
    granule: int
    banded: tuple[int, ...]
    """The axes on which each step needs a copy of its own."""
    is_flat: bool = False
    """Whether the unit walks any points of `axes` as one run, so that `pitches` do not count."""

    @staticmethod
    def rows(roles: Roles, unit: MatrixUnit, extents: Sequence[int] | dict[int, int]) -> Side:
        """If the gaps between its bands are small, one copy takes them all, gaps included."""
        address, axes = roles.left.address, roles.rows
        steps = [(address.stride(position) or ZERO).constant or 0 for position in axes]
        upright = roles.depth and address.stride(roles.depth[-1]) == 1
        granule = unit.m if upright else _turned(unit.m, unit)
        return _side(axes, extents, unit, steps if upright else None, granule)

    @staticmethod
    def columns(roles: Roles, unit: MatrixUnit, extents: Sequence[int] | dict[int, int]) -> Side:
        address = roles.right.address
        deep = roles.depth and address.stride(roles.depth[-1]) == 1 != address.stride(roles.vector)
        return _side(roles.columns, extents, unit, None, unit.n if deep else _turned(unit.n, unit))

    def length(self, tile: Sequence[int] | dict[int, int]) -> int:
        """Padded to whole instructions."""
        last = sum([(tile[axis] - 1) * pitch for axis, pitch in zip(self.axes, self.pitches)])
        last = math.prod([tile[axis] for axis in self.axes]) - 1 if self.is_flat else last
        return (last // self.granule + 1) * self.granule


def _turned(granule: int, unit: MatrixUnit) -> int:
    """A matrix that does not run along the depth is turned over in squares."""
    return max(granule, unit.k) if unit.takes_matrices else granule


def _side(
    axes: Sequence[int],
    extents: Sequence[int] | dict[int, int],
    unit: MatrixUnit,
    steps: Sequence[int] | None,
    granule: int,
) -> Side:
    """Without `steps`, each band must start on a whole instruction."""
    pitches, banded = [1] * len(axes), list[int]()
    for level in reversed(range(len(axes) - 1)):
        span = extents[axes[level + 1]] * pitches[level + 1]
        pitch, rest = divmod(steps[level], steps[-1]) if steps and steps[-1] else (0, 0)
        if unit.takes_matrices and not banded and not rest and span <= pitch <= span * _WASTE:
            pitches[level] = pitch
        else:
            pitches[level] = span if steps else -(-span // granule) * granule
            banded.append(axes[level])
    if not unit.takes_matrices:
        return Side(tuple(axes), tuple(pitches), granule, (), is_flat=True)
    return Side(tuple(axes), tuple(pitches), granule, tuple(banded))
