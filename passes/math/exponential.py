"""exp and expm1: x = n ln 2 + r with |r| <= ln 2 / 2, and then exp(x) = 2^n exp(r)."""

import math

from npucc.dialects.scalar import Scalar, apply, select
from npucc.passes.math.floats import DOUBLE, SINGLE, FloatFormat, clamp, format_of, polynomial

# (exp(r) - 1 - r) / r^2
# fmt: off
_EXPM1 = {
    SINGLE: (0.5, 0.16666576, 0.041666374, 0.008363236, 0.0013941221),
    DOUBLE: (
        0.5, 0.1666666666666667, 0.041666666666666685, 0.008333333333326082,
        0.0013888888888874285, 0.00019841269875003908, 2.480158734760818e-05,
        2.755725516803221e-06, 2.755725264751426e-07, 2.510531350444237e-08,
        2.0921680359799264e-09,
    ),
}
# fmt: on

# exp(r)
_EXP = {
    SINGLE: (1, 0.9999997, 0.49999145, 0.1666764, 0.04189839, 0.008290237),
    DOUBLE: (1, 1, *_EXPM1[DOUBLE]),
}

# How far below the least normal number to go for a zero. Results that only just underflow are
# slow on many processors, and a masked softmax is full of them.
_UNDERFLOW_BITS = 60


def exp(x: Scalar) -> Scalar:
    form = format_of(x)
    exponent, r = _reduce(clamp(x, _underflow(form), _overflow(form)), 2 * form.bias)
    return scaled_exp(exponent, r)


def exp2(x: Scalar) -> Scalar:
    form = format_of(x)
    x = clamp(x, -(form.bias + _UNDERFLOW_BITS), form.bias + 1)
    exponent, n = rounded(x, 2 * form.bias)
    r = (x - n) * math.log(2)
    return scaled(exp_excess(r) + r + 1, exponent)


def exp_at_most_zero(x: Scalar) -> Scalar:
    return _exp_in_one_factor(apply("max", x, _underflow(format_of(x))), _UNDERFLOW_BITS + 1)


def exp_beside_one(x: Scalar) -> Scalar:
    """exp for a sum such as a sigmoid's 1 + exp(x), which rounds away any tiny value."""
    form = format_of(x)
    return _exp_in_one_factor(clamp(x, (30 - form.bias) * math.log(2), _overflow(form)), -1)


def scaled_exp(exponent: Scalar, r: Scalar) -> Scalar:
    return scaled(polynomial(r, _EXP[format_of(r)]), exponent)


def scaled(x: Scalar, exponent: Scalar) -> Scalar:
    """2^n x, where the low bits of `exponent` are n plus twice the bias.

    Each half of 2^n is a normal number, so the last product alone overflows or underflows.
    """
    form, half = format_of(x), exponent >> 1
    return x * form.power_of_two(half) * form.power_of_two(exponent - half)


def exp_excess(r: Scalar) -> Scalar:
    """exp(r) - 1 - r"""
    return r * r * polynomial(r, _EXPM1[format_of(r)])


def expm1(x: Scalar) -> Scalar:
    form = format_of(x)
    exponent, r = _reduce(clamp(x, -form.fraction_bits, _overflow(form)), form.bias - 1)
    half_scale = form.power_of_two(exponent)  # 2^n itself may overflow where the result does not
    half = half_scale * (exp_excess(r) + r) + (half_scale - 0.5)
    return select(abs(x) < 2.0 ** -(form.fraction_bits + 1), x, half + half)


def rounded(x: Scalar, offset: int) -> tuple[Scalar, Scalar]:
    """The integer n nearest to x: as the bits of a float that end in n + offset, and as a float."""
    form = format_of(x)
    magic = 1.5 * 2**form.fraction_bits + offset  # a sum this large has no bits left for fractions
    shifted = x + magic
    return form.bits(shifted), shifted - magic


def _reduce(x: Scalar, offset: int) -> tuple[Scalar, Scalar]:
    head, rest = format_of(x).ln2
    exponent, n = rounded(x * math.log2(math.e), offset)
    return exponent, n * -rest + (n * -head + x)


def _exp_in_one_factor(x: Scalar, shift: int) -> Scalar:
    """For an x whose 2^(n + shift) is normal. The coefficients undo the shift for free."""
    form = format_of(x)
    exponent, r = _reduce(x, form.bias + shift)
    return polynomial(r, [c * 2.0**-shift for c in _EXP[form]]) * form.power_of_two(exponent)


def _underflow(form: FloatFormat) -> float:
    return -(form.bias + _UNDERFLOW_BITS) * math.log(2)


def _overflow(form: FloatFormat) -> float:
    return (form.bias + 1.25) * math.log(2)
