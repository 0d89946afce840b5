"""An orthogonal map of a row that spreads each outlier over many elements."""

import math

from npucc.dialects.index import product
from npucc.passes.lowering.array import Array, positions

_MOST_MIXED = 64
_RADICES = 4, 4, 4, 2, 3, 3, 5, 5


def rotated(rows: Array) -> Array:
    """The map is its own inverse, and two rotated rows have the dot product that they had before.

    It sees a row as a tensor with a few short dims, and reflects it along each of them. So it
    takes a few additions for each element, and only between whole runs of elements.
    """
    *outer, depth = rows.shape
    radices = _radices(depth.hint)
    for done, radix in enumerate(radices):
        before = math.prod(radices[:done])
        runs = rows.stored().reshape((*outer, before, radix, depth // product([before, radix])))
        rows = _reflected(runs, radix).reshape(rows.shape)
    return rows.stored()


def _radices(depth: int) -> list[int]:
    chosen: list[int] = []
    for radix in _RADICES:
        mixed = math.prod(chosen) * radix
        if depth % mixed == 0 and mixed <= _MOST_MIXED:
            chosen.append(radix)
    return chosen


def _reflected(runs: Array, radix: int) -> Array:
    """Along the last dim but one. For two and for four elements it is a Hadamard matrix."""
    total = runs.sum(-2)
    if radix > 2:
        return runs - total * (2 / radix)
    return (total - runs * positions(runs.shape, 2 * runs.axes[-2])) * math.sqrt(0.5)
