"""Elements as integers that compare as eager orders them, and back again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from npucc.dialects.dtypes import DType
from npucc.passes.lowering.array import Array, as_array, positions, where

LONGEST_ROW = 2**30
"""A tag is an i32."""

_QUIET_NANS = {DType.I32: 0x7FC << 20, DType.I64: 0x7FF8 << 48}
_SPARE_BITS = {DType.F16: 13, DType.BF16: 16}
"""What is always zero at the low end of the float32 that holds such a number."""


@dataclass(frozen=True)
class Order:
    """A `key` rises in this order, and is the same for both zeros and for every NaN.

    A `tag` is an element's place, and below that the sign which its key may have lost.
    """

    dtype: DType
    descending: bool = False
    nan_is_least: bool = False

    @property
    def bits(self) -> DType:
        return DType.I64 if self.dtype.bits == 64 else DType.I32

    @property
    def last(self) -> float:
        """A value that nothing comes after."""
        if self.dtype.is_float and self.descending == self.nan_is_least:
            return math.nan
        return self.dtype.lowest if self.descending else self.dtype.highest

    def key(self, x: Array) -> Array:
        if not self.dtype.is_float:
            return ~x.cast(self.bits) if self.descending else x.cast(self.bits)
        size = _reinterpreted(x, self.bits) & int(self.bits.highest)
        nan = _QUIET_NANS[self.bits]
        key = where(x > 0 if self.descending else x < 0, -size, size)
        return where(x.isnan(), nan if math.isnan(self.last) else -nan, key)

    def sign(self, x: Array) -> Array:
        """One for a float whose sign bit is set, and else zero."""
        if not self.dtype.is_float:
            return as_array(0)
        return (_reinterpreted(x, self.bits) >> (self.bits.bits - 1)).cast(DType.I32) & 1

    def tag(self, x: Array, place: Array) -> Array:
        return place.cast(DType.I32) * 2 + self.sign(x)

    def value(self, key: Array, tag: Array) -> Array:
        if not self.dtype.is_float:
            return _as(~key if self.descending else key, self.dtype)
        sign = (tag & 1).cast(self.bits) << (self.bits.bits - 1)
        return _as(_reinterpreted(abs(key) | sign, self.dtype), self.dtype)

    def words(self, key: Array) -> list[Array]:
        """The key as i32, in as few bits as will do: a sort may take fewer passes."""
        if self.bits is DType.I64:
            return [(key >> 32).cast(DType.I32), key.cast(DType.I32) + int(DType.I32.lowest)]
        if self.dtype.bits == 32:
            return [key]
        return [((key >> self.spare_bits) + self._bias) & (2 * self._bias - 1)]

    def from_words(self, words: Sequence[Array]) -> Array:
        if self.bits is DType.I64:
            high, low = (word.cast(DType.I64) for word in words)
            return (high << 32) + (low + 2**31)
        (word,) = words
        return word if self.dtype.bits == 32 else (word - self._bias) << self.spare_bits

    @property
    def spare_bits(self) -> int:
        return _SPARE_BITS.get(self.dtype, 0)

    @property
    def _bias(self) -> int:
        return 2 ** (31 - self.spare_bits if self.dtype.is_float else self.dtype.bits)


def places_along(x: Array, dim: int = -1) -> Array:
    return positions(x.shape, x.axes[dim])


def _reinterpreted(x: Array, dtype: DType) -> Array:
    return Array.of(x.shape, x.value.bitcast(dtype.compute))


def _as(x: Array, dtype: DType) -> Array:
    """`x`, whose values `dtype` is known to hold."""
    return Array(x.shape, dtype, x.value.cast(dtype.compute))
