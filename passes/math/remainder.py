"""The exact remainder of a division, as C's fmod."""

import math

from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar, apply, select
from npucc.passes.math.floats import SINGLE, format_of


def rem_of_few(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """While a float can count the quotient, that is at most one too large, and the rest exact."""
    size, step = abs(x), abs(y)
    quotient = size / step
    rest = apply("fma", apply("trunc", quotient), -step, size)
    rest = apply("copysign", select(rest < 0, rest + step, rest), x)
    return (quotient < 2.0 ** format_of(x).fraction_bits) & (step < math.inf), rest


def rem(x: Scalar, y: Scalar) -> Scalar:
    """In f32. With x = a 2^i and y = m 2^j for whole a and m, it is (a 2^(i - j) mod m) 2^j."""
    (a, i), (m, j) = _integer_form(x), _integer_form(y)
    m, distance = apply("max", m, 1), apply("max", i - j, 0)
    power = _reduced(_integer(SINGLE.power_of_two((distance >> 4) + SINGLE.bias)), m)
    for bit in (8, 4, 2, 1):
        power = _product(power, select((distance & bit).eq(0), power, power + power), m)
    rest = _product(a, power, m)
    size = _float(select(rest < 0, rest + m, rest)) * 2.0**-23 * SINGLE.power_of_two(j)
    is_defined = (abs(x) < math.inf) & (abs(y) > 0)
    return select(abs(x) < abs(y), x, select(is_defined, apply("copysign", size, x), math.nan))


def _integer_form(x: Scalar) -> tuple[Scalar, Scalar]:
    """The significand and the biased exponent, which for a denormal is 1."""
    bits = SINGLE.bits(abs(x))
    exponent = apply("max", bits >> 23, 1)
    return bits - (exponent - 1 << 23), exponent


def _product(a: Scalar, b: Scalar, m: Scalar) -> Scalar:
    """a b mod m. The quotient in floats is off by a few at most, so what wraps cancels."""
    quotient = _integer(_float(a) * _float(b) * (1 / _float(m)))
    return _reduced(a * b - quotient * m, m)


def _reduced(a: Scalar, m: Scalar) -> Scalar:
    """The residue of a that is nearest to zero, or very nearly so."""
    return a - _integer(apply("round", _float(a) * (1 / _float(m)))) * m


def _float(a: Scalar) -> Scalar:
    return a.cast(DType.F32)


def _integer(x: Scalar) -> Scalar:
    return x.cast(DType.I32)
