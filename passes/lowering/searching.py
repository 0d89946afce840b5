"""Binary searches. They probe where eager does, so even NaNs and disorder give its results."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, Index
from npucc.dialects.scalar import Scalar, select
from npucc.passes.lowering.array import Array, Operand, as_array, checked, where
from npucc.passes.lowering.indexing import lookup
from npucc.passes.lowering.keys import LONGEST_ROW
from npucc.passes.lowering.ordering import sorted_values
from npucc.passes.lowering.pointwise import result_type
from npucc.passes.lowering.registry import Out, lowering

_LEVELS = (LONGEST_ROW - 1).bit_length()
_UNROLLED_LEVELS = 4  # comparing with all of their elements costs less than looking any up
_SPARE_LEVELS = 2  # that are always searched, beyond those of the length seen while compiling


def places_in(table: Array, x: Array, right: bool) -> Array:
    """Where each of `x` goes in the last dim of `table`, whose other dims are its first."""
    length = table.shape[-1]
    if length == 0:
        return as_array(0).broadcast(x.shape)
    x = x if x.rank else x.reshape([1])
    search = _Search(table.stored(), x if x.is_free else x.stored(), right)
    if length.constant is not None:
        state = Array.of(x.shape, search.decided(0, length.constant + 1, _UNROLLED_LEVELS))
        return search.halved(state, range(_UNROLLED_LEVELS, length.constant.bit_length())) >> 1

    most = min(_LEVELS, (length.limit or LONGEST_ROW).bit_length())
    usual = min(most, length.hint.bit_length() + _SPARE_LEVELS)
    state = search.halved(as_array(0).broadcast(x.shape), range(usual))
    if usual < most:
        # The other levels have no elements, unless the table is long enough to need them.
        count = x.shape[-1] * ((length + LONGEST_ROW - 2**usual) // LONGEST_ROW)
        state = state.stored()
        some, start = (each.along(-1, count, lambda n: n) for each in (search.x, state))
        deep = replace(search, x=some).halved(start, range(usual, most)).stored()
        found = lookup(deep, x.axes)
        state = Array.of(x.shape, scalar.guarded([length - 2**usual], found, state.value))
    return state >> 1


@dataclass(frozen=True)
class _Search:
    """Its state is `2 * start + extra`. After some levels, each range that is left holds
    `(length + 1) >> levels` places, or one extra."""

    table: Array
    x: Array
    right: bool

    def lies_after(self, place: Index | Scalar) -> Scalar:
        element = lookup(self.table, (*self.x.axes[: self.table.rank - 1], place))
        return ~(element > self.x.value if self.right else element >= self.x.value)

    def decided(self, start: int, places: int, levels: int) -> Scalar:
        """The state after the first levels, as a tree of choices."""
        if not levels or places == 1:
            least = (self.table.shape[-1].hint + 1) >> _UNROLLED_LEVELS
            return scalar.const(2 * start + places - least, DType.I32)
        lower = -(-places // 2)
        return select(
            self.lies_after(Index.of(start + lower - 1)),
            self.decided(start + lower, places - lower, levels - 1),
            self.decided(start, lower, levels - 1),
        )

    def halved(self, state: Array, levels: Iterable[int]) -> Array:
        for level in levels:
            state = state if state.is_free else state.stored()
            state = Array.of(state.shape, self._step(state.value, level))
        return state

    def _step(self, state: Scalar, level: int) -> Scalar:
        length = self.table.shape[-1]
        least, after = ((length + 1) // 2**n for n in (level, level + 1))
        start, places = state >> 1, _number(least) + (state & 1)
        lower = (places + 1) >> 1
        if (least - 2).nonnegative:
            goes_on = self.lies_after(start + lower - 1)
        else:  # a range of one place has nothing to probe
            middle = scalar.apply("min", start + lower, _number(length)) - 1
            goes_on = self.lies_after(middle) & (places > 1)
        return 2 * start + lower + select(goes_on, places, 0) - _number(after)


def _number(index: Index) -> Scalar:
    return scalar.index_value(index, DType.I32)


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
        nearest = places_in(searched, x, right=False).minimum(as_array(count - ONE, DType.I32))
        is_nearest = lookup(table, [nearest.value]).eq(x.value)
        found = Array.of(x.shape, scalar.guarded([count - 1], is_nearest, False))
    return ~found if invert else found
