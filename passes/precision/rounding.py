"""Rounds arrays to a few levels, with the scales that bring them back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from npucc.dialects.dtypes import DType
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.passes.analysis.unpacking import SHORT
from npucc.passes.lowering.array import Array, apply, emit, positions, where

GROUP = 32
"""How many 4-bit weights share a scale."""

TINY = 2.0**-119
"""The least range whose scale and its reciprocal are both normal numbers."""

_TRIED_STEPS = 7.0, 0.5, 5  # from a group's extreme to zero: the first, the increment, how many


@dataclass(frozen=True)
class Bytes:
    """The levels from `lowest` to `highest`, which are stored with `zero` added."""

    dtype: DType
    lowest: int
    highest: int
    zero: int = 0
    through: DType | None = None
    """The float type from which the target converts to bytes, which clamps them for nothing."""

    def clipped(self, levels: Array, name: str | None = None) -> Array:
        """As `stored`, for floats of any size."""
        inside = levels if self.through else levels.maximum(self.lowest).minimum(self.highest)
        return self.stored(inside, name)

    def stored(self, levels: Array, name: str | None = None) -> Array:
        """`levels` are floats within the range. `name` is that of the value that they stand for."""
        if self.through is None:
            whole = apply("round", levels).cast(DType.I32) + self.zero
            if self.highest == SHORT:  # which later passes can tell only from integers
                whole = whole.maximum(self.lowest).minimum(self.highest)
        else:
            moved = (levels + self.zero if self.zero else levels).cast(self.through)
            inside = moved.maximum(self.dtype.lowest).minimum(self.dtype.highest)
            whole = apply("round", inside).cast(DType.I32)
        return emit(Kind.MAP, whole.shape, self.dtype, whole.value, name=name)

    def levels(self, stored: Array) -> Array:
        return (stored - self.zero).cast(DType.F32)


SIGNED, UNSIGNED = Bytes(DType.I8, -127, 127), Bytes(DType.U8, 0, 255)
SHIFTED = Bytes(DType.U8, -127, 127, zero=128)


@dataclass(frozen=True)
class Forms:
    """For activations of either sign, for those that are never negative, and for weights."""

    signed: Bytes
    unsigned: Bytes
    weights: Bytes = SIGNED

    @staticmethod
    def of(target: Target, may_shorten: bool) -> Forms:
        """With `may_shorten`, weights have seven bits if the target multiplies those faster."""
        if (through := target.core.bytes_from) is not None:
            return Forms(replace(SIGNED, through=through), Bytes(DType.I8, 0, 255, -128, through))
        unit = target.unit([DType.U8, DType.I8], DType.I32, short=may_shorten)
        weights = Bytes(DType.I8, -SHORT, SHORT) if unit and unit.short else SIGNED
        return Forms(SHIFTED if unit and unit.mixed_signs else SIGNED, UNSIGNED, weights)


def in_bytes(values: Array, dims: Sequence[int], form: Bytes) -> tuple[Array, Array]:
    """Bytes, and one scale for all that lies along `dims`: NaN if any of that is not finite."""
    top = abs(values).max(dims).maximum(TINY)
    scale = (top * (1 / form.highest) + (top - top)).stored()
    return form.stored(values * (form.highest / top)), scale


def through_bytes(values: Array, dims: Sequence[int], form: Bytes) -> Array:
    stored, scale = in_bytes(values, dims, form)
    return (form.levels(stored) * scale).stored()


def through_nibbles(rows: Array) -> Array:
    """With the levels from -8 to 7, and for each group the best of a few scales."""
    groups = rows.reshape((*rows.shape[:-1], rows.shape[-1] // GROUP, GROUP))
    scale = _best_scale(groups).cast(DType.BF16).stored()
    levels = _nibbles(_ratio(groups, scale)).cast(DType.I32).maximum(-8).minimum(7)
    stored = levels.reshape(rows.shape).cast(DType.I8).stored()
    return (stored.cast(DType.F32) * scale.broadcast(groups.shape).reshape(rows.shape)).stored()


def _best_scale(groups: Array) -> Array:
    """The extreme element goes to the side that has eight levels."""
    high, low = groups.max(-1), -(-groups).max(-1)
    extreme = where(high > -low, high, low).stored()
    unit = _ratio(groups, extreme).stored().unsqueeze(-2)
    first, increment, count = _TRIED_STEPS
    tries = unit.along(-2, count, lambda _: unit.axes[-2])
    levels = _nibbles(tries * -(positions(tries.shape, tries.axes[-2]) * increment + first))
    overlap = (levels * tries).sum(-1)
    fitted = (overlap / (levels * levels).sum(-1).maximum(1)).stored()  # by least squares
    gain = (fitted * overlap).stored()
    best = where(gain < gain.max(-2), -float("inf"), fitted).max(-2)
    return best.reshape(extreme.shape) * extreme


def _nibbles(levels: Array) -> Array:
    return apply("round", levels.maximum(-8).minimum(7))


def _ratio(values: Array, scale: Array) -> Array:
    return values / where(scale.eq(0), 1, scale.cast(DType.F32))
