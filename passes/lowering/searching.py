"""Binary searches. They probe where eager does, so even NaNs and disorder give its results."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, Index
from npucc.dialects.scalar import Scalar, select
from npucc.dialects.stage import Combiner
from npucc.passes.lowering.array import Array, Operand, as_array, checked, reduce, where
from npucc.passes.lowering.indexing import lookup
from npucc.passes.lowering.keys import LONGEST_ROW
from npucc.passes.lowering.ordering import sorted_values
from npucc.passes.lowering.pointwise import result_type
from npucc.passes.lowering.registry import Out, lowering

_LEVELS = (LONGEST_ROW - 1).bit_length()
_UNROLLED_LEVELS = 4  # comparing with all of their elements costs less than looking any up
_SPARE_LEVELS = 1  # that are always searched, beyond those of the length seen while compiling
_RARE_LEVELS = 10  # in a stage that runs only for longer rows

Probe = Callable[[Index | Scalar], Scalar]
"""Whether the place that is sought lies after the given one."""


def places_in(table: Array, x: Array, right: bool) -> Array:
    """Where each of `x` goes in the last dim of `table`, whose other dims are its first.

    The state of a search is `2 * start + extra`. After some levels, all the ranges that are left
    hold `(length + 1) >> levels` places, or one extra.
    """
    length, rows = table.shape[-1], x.axes[: table.rank - 1]
    if length == 0:
        return as_array(0).broadcast(x.shape)
    table, x = table.stored(), x if x.is_free else x.stored()

    def probe(place: Index | Scalar) -> Scalar:
        element = lookup(table, (*rows, place))
        return ~(element > x.value if right else element >= x.value)

    if length.constant is None:
        most = min(_LEVELS, (length.limit or LONGEST_ROW).bit_length())
        done, usual = 0, min(most, length.hint.bit_length() + _SPARE_LEVELS)
        state = Array.of(x.shape, scalar.const(0, DType.I32))
    else:
        most = usual = length.constant.bit_length()
        done = min(most, _UNROLLED_LEVELS)
        places = length.constant + 1
        state = Array.of(x.shape, _decided(probe, 0, places, done, places >> done))
    for level in range(done, usual):
        state = state if state.is_free else state.stored()
        state = Array.of(x.shape, _halved(probe, state.value, length, [level]))
    for level in range(usual, most, _RARE_LEVELS):
        state = state.stored()
        deeper = _halved(probe, state.value, length, range(level, min(most, level + _RARE_LEVELS)))
        # A reduction over one point, or none.
        is_needed = (length + LONGEST_ROW - 2**level) // LONGEST_ROW
        found = reduce(Combiner.MAX, x.shape, [is_needed], deeper)
        state = where(found < 0, state, found)
    return state >> 1


def _decided(probe: Probe, start: int, places: int, levels: int, least: int) -> Scalar:
    """The state after some levels, as a tree of choices."""
    if not levels or places == 1:
        return scalar.const(2 * start + places - least, DType.I32)
    lower = -(-places // 2)
    return select(
        probe(Index.of(start + lower - 1)),
        _decided(probe, start + lower, places - lower, levels - 1, least),
        _decided(probe, start, lower, levels - 1, least),
    )


def _halved(probe: Probe, state: Scalar, length: Index, levels: Iterable[int]) -> Scalar:
    for level in levels:
        least, after = (
            scalar.index_value((length + 1) // 2**n, DType.I32) for n in (level, level + 1)
        )
        start, places = state >> 1, least + (state & 1)
        lower = (places + 1) >> 1
        if ((length + 1) // 2**level - 2).nonnegative:
            goes_on = probe(start + lower - 1)
        else:
            middle = scalar.apply("min", start + lower, scalar.index_value(length, DType.I32)) - 1
            goes_on = probe(middle) & (places > 1)
        state = select(goes_on, 2 * start + lower + places, 2 * start + lower) - after
    return state


def _comparable(x: Operand, y: Operand) -> tuple[Array, Array]:
    dtype = result_type(x, y)
    return as_array(x, dtype), as_array(y, dtype)


@lowering("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    out: Out, table: Array, x: Operand, narrow: bool, right: bool, side: Any, sorter: Array | None
) -> Array:
    table, x = _comparable(table, x)
    if sorter is not None:
        valid = (sorter >= 0) & (sorter < table.shape[-1])
        valid = checked(valid, "searchsorted: sorter index out of range")
        places = where(valid, sorter.cast(DType.I32), 0).stored()
        table = Array(table.shape, table.dtype, lookup(table, (*table.axes[:-1], places.value)))
    return places_in(table, x, right or side == "right")


@lowering("bucketize.Tensor", "bucketize.Scalar")
def bucketize(out: Out, x: Operand, boundaries: Array, narrow: bool, right: bool) -> Array:
    return places_in(*_comparable(boundaries, x), right)


@lowering("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def isin(out: Out, x: Operand, tests: Operand, unique: bool, invert: bool) -> Array:
    x, tests = _comparable(x, tests)
    tests = tests.reshape([count := tests.count()])
    if count.constant is not None and count.constant < 2**_UNROLLED_LEVELS:
        found = as_array(False).broadcast(x.shape)
        for place in map(Index.of, range(count.constant)):
            found |= Array.of(x.shape, x.value.eq(tests[[place]]))
    else:
        table = sorted_values(tests).stored()
        searched = table
        if table.dtype.is_float:  # a search goes on past a NaN
            searched = where(table.isnan(), table.dtype.highest, table)
        place = places_in(searched, x, right=False).minimum(as_array(count - ONE, DType.I32))
        found = Array.of(x.shape, lookup(table, [place.value]).eq(x.value))
    return ~found if invert else found
