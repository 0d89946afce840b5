"""The few elements of a tensor that one tile reads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from npucc.dialects.index import Axis, Index

_MOST_PLACES = 32


def places_in_tile(at: Sequence[Index], own: Collection[int]) -> tuple[tuple[Index, ...], ...]:
    """Each value of `at` as the axes in `own` vary; none if there are many, or any number."""
    samples: dict[int, list[int]] = {}
    for atom, step in (pair for index in at for pair in _steps(index, 1)):
        if atom.position in own:
            if (extent := atom.extent.constant) is None:
                return ()
            taken = {*range(0, extent, step), extent - 1, *samples.get(atom.position, ())}
            samples[atom.position] = sorted(taken)
    if math.prod(map(len, samples.values())) > _MOST_PLACES:
        return ()
    points = (dict(zip(samples, map(Index.of, x))) for x in itertools.product(*samples.values()))
    return tuple(dict.fromkeys(tuple(index.substitute(point) for index in at) for point in points))


def _steps(index: Index, divisor: int) -> list[tuple[Axis, int]]:
    """Each axis, and a step along it that passes over no value of `index // divisor`."""
    found = []
    for atom, scale in index.parts.items():
        if isinstance(atom, Axis):
            found.append((atom, divisor if scale == 1 and not index.quotients else 1))
        elif atom is not None:
            found += _steps(atom.dividend, atom.divisor.constant or 1)
    return found
