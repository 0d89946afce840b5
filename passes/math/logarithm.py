"""log and log1p: x = 2^e (1 + f), and log(1 + f) = 2 atanh(s) for s = f / (2 + f)."""

import math

import numpy as np

from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar, apply, select
from npucc.passes.math.floats import DOUBLE, SINGLE, format_of, polynomial

# (2 atanh(s) - 2 s) / s^3 in s^2, for |s| <= 3 - 2 sqrt(2)
# fmt: off
_ATANH = {
    SINGLE: (0.6666666, 0.40000337, 0.28537238, 0.23583563),
    DOUBLE: (
        0.6666666666666735, 0.3999999999941111, 0.28571428743259497, 0.22222198476215627,
        0.18183569731704352, 0.1531390338153366, 0.1479750688659582,
    ),
}
# fmt: on


def log(x: Scalar) -> Scalar:
    head, rest = format_of(x).ln2
    e, f = split_exponent(x)
    s = f / (f + 2)
    small = f - s * (f - atanh_excess(s))  # since 2 s = f - s f, and f is exact
    result = select(x < math.inf, e * head + (e * rest + small), x)
    return select(x <= 0, select(x < 0, x * math.nan, -math.inf), result)


def log1p(x: Scalar) -> Scalar:
    total = x + 1
    lost = (x - (total - 1)) / apply("max", total, 2.0**-60)
    is_zero_or_infinity = x.eq(abs(x) * 2)
    return select(is_zero_or_infinity, x, apply("log", total) + lost)


def split_exponent(x: Scalar) -> tuple[Scalar, Scalar]:
    """e and f such that a positive, finite x is 2^e (1 + f), with 1 + f within sqrt(2) of 1."""
    form = format_of(x)
    width = form.fraction_bits
    is_denormal = x < 2.0 ** (1 - form.bias)
    bits = form.bits(select(is_denormal, x * 2.0**width, x))
    least = int(np.array(math.sqrt(0.5), form.dtype.value).view(form.integer.value))
    whole = (bits - least) >> width
    e = whole.cast(DType.I32).cast(form.dtype)
    return select(is_denormal, e - width, e), (bits - (whole << width)).bitcast(form.dtype) - 1


def atanh_excess(s: Scalar) -> Scalar:
    """2 atanh(s) / s - 2"""
    return s * s * polynomial(s * s, _ATANH[format_of(s)])
