"""An orthogonal map of a row that spreads each outlier over many elements."""

import functools
import math
import operator

from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, axes_of
from npucc.dialects.stage import Kind
from npucc.passes.lowering.array import Array, emit, positions, replaced

_MOST_MIXED = 64
_FEWEST_RUNS = 8
_RADICES = 4, 4, 4, 2, 3, 3, 5, 5


def rotated(rows: Array, shortest_run: int, is_pinned: bool = False) -> Array:
    """The map is its own inverse, and two rotated rows have the dot product that they had before.

    It sees a row as a tensor with a few short dims, and reflects it along each of them. So it
    takes a few additions for each element, and only between whole runs of elements.
    Those are multiples of `shortest_run`, if the row has enough such.

    With `is_pinned`, what `rows` reads stays stored too.
    """
    *outer, depth = rows.shape
    # A short row is mixed well at any price.
    is_long = depth % shortest_run == 0 and depth.hint >= _FEWEST_RUNS * shortest_run
    run = shortest_run if is_long else 1
    mixed, turned = 1, _pinned(rows, len(outer)) if is_pinned else rows.cast(DType.F32).stored()
    for radix in _RADICES:
        if depth % (mixed * radix * run) == 0 and mixed * radix <= _MOST_MIXED:
            runs = turned.reshape((*outer, mixed, radix, depth // (mixed * radix)))
            mixed, turned = mixed * radix, _pinned(_reflected(runs, radix, run > 1), len(outer))
    return _pinned(turned.reshape(rows.shape), len(outer)) if mixed > 1 else turned


def _reflected(runs: Array, radix: int, is_long: bool) -> Array:
    """Along the last dim but one. For two and for four elements it is a Hadamard matrix."""
    *outer, last = (runs.axes[dim] for dim in range(runs.rank) if dim != runs.rank - 2)
    each_run = (runs[(*outer, Index.of(at), last)] for at in range(radix))
    shape = replaced(runs.shape, -2, Index.of(1))
    total = Array(shape, DType.F32, functools.reduce(operator.add, each_run))
    if radix > 2:
        return runs - _pinned(total * (2 / radix), runs.rank - 3)
    if is_long:  # a table is cheaper to read than a position is to spread over long runs
        both = runs.shape[-2:]
        factors = (positions(both, axes_of(both)[0]) * math.sqrt(2)).stored()
        return _pinned(total * math.sqrt(0.5), runs.rank - 3) - runs * factors
    twice = runs * positions(runs.shape, 2 * runs.axes[-2])
    return (_pinned(total, runs.rank - 3) - twice) * math.sqrt(0.5)


def _pinned(values: Array, rows: int) -> Array:
    """Each step has a shape of its own, which must not spread to the norm or product beside it."""
    own = (dim for dim in range(rows, values.rank) if values.shape[dim] != 1)
    return emit(Kind.MAP, values.shape, DType.F32, values.value, along=tuple(own))
