"""The bits of a float, and polynomials: what every expansion is built from.

Coefficients run from the constant term up. Each table is a minimax fit (by Remez exchange, or
Lawson's iteration for a ratio) or a Chebyshev series, for the function and interval named beside
it. No expansion needs a fused multiply-add, and all gain from one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar, apply, const


@dataclass(frozen=True)
class FloatFormat:
    dtype: DType
    integer: DType
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]
    """A head that is short enough to multiply by any exponent exactly, and the rest."""

    def bits(self, x: Scalar) -> Scalar:
        return x.bitcast(self.integer)

    def power_of_two(self, biased_exponent: Scalar) -> Scalar:
        """Only the low bits of the exponent matter: the others are shifted out."""
        return (biased_exponent << self.fraction_bits).bitcast(self.dtype)


SINGLE = FloatFormat(DType.F32, DType.I32, 23, 127, (0.693145751953125, 1.4286068203094173e-06))
DOUBLE = FloatFormat(DType.F64, DType.I64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10))


def format_of(x: Scalar) -> FloatFormat:
    return SINGLE if x.dtype is DType.F32 else DOUBLE


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def fused_polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """For a lowering, whose products `expand-math` leaves as they are."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = apply("fma", total, x, coefficient)
    return total


def clamp(x: Scalar, lowest: float, highest: float) -> Scalar:
    """NaN stays NaN."""
    return apply("min", apply("max", x, lowest), highest)


def is_negative(x: Scalar) -> Scalar:
    """Unlike `x < 0`, this holds for -0.0."""
    return format_of(x).bits(x) < 0


def copysign(magnitude: Scalar, sign: Scalar) -> Scalar:
    form = format_of(sign)
    size = form.bits(magnitude) & form.integer.highest
    return (size | form.bits(sign) & form.integer.lowest).bitcast(form.dtype)
