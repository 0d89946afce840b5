"""sin, cos, atan and atan2 in f32."""

import math

from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar, apply, const, select
from npucc.passes.math.exponential import rounded
from npucc.passes.math.floats import SINGLE, is_negative, polynomial

# (sin(r) - r) / r^3 and cos(r) in r^2, for |r| <= pi / 4
_SIN = (-0.16666655, 0.008332178, -0.00019517235)
_COS = (1, -0.5, 0.041666623, -0.0013886763, 2.439037e-05)

# (atan(t) - t) / t^3 in t^2, for |t| <= 1
# fmt: off
_ATAN = (
    -0.33333167, 0.19994137, -0.1421421, 0.10678944, -0.07580589, 0.043553684, -0.016581284,
    0.0029746178,
)
# fmt: on

# pi / 2 as a sum. All three are positive, which keeps the sign of a zero.
_QUARTER_TURN = (1.570796251296997, 7.549789415861596e-08, 5.390302953474238e-15)
_MODERATE = 1e5  # up to here, those leave enough bits of any remainder

# The fraction 2^-24 / (2 pi), 24 bits at a time.
_TURNS = (
    0,
    0x28BE60,
    0xDB9391,
    0x054A7F,
    0x09D5F4,
    0x7D4D37,
    0x7036D8,
    0xA5664F,
    0x10E410,
    0x7F9458,
)


def sin(x: Scalar) -> Scalar:
    quadrant, r = _reduce(x)
    return _sine(quadrant, r)


def cos(x: Scalar) -> Scalar:
    quadrant, r = _reduce(x)
    return _sine(quadrant + 1, r)


def moderate_sin(x: Scalar, quarters: int = 0) -> tuple[Scalar, Scalar]:
    """Whether Cody and Waite's reduction will do for x, and the result if so."""
    (quadrant, n), r = rounded(x * (2 / math.pi), 0), x
    for part in _QUARTER_TURN:
        r = apply("fma", n, -part, r)
    return abs(x) < _MODERATE, _sine(quadrant + quarters, r)


def moderate_cos(x: Scalar) -> tuple[Scalar, Scalar]:
    return moderate_sin(x, quarters=1)


def atan(x: Scalar) -> Scalar:
    return apply("copysign", _first_quadrant_angle(abs(x), const(1, x.dtype)), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    angle = _first_quadrant_angle(abs(y), abs(x))
    angle = select(abs(x).eq(abs(y)), select(y.eq(0), y, math.pi / 4), angle)  # 0/0 and inf/inf
    return apply("copysign", select(is_negative(x), math.pi - angle, angle), y)


def _first_quadrant_angle(y: Scalar, x: Scalar) -> Scalar:
    is_steep = y > x
    t = select(is_steep, x, y) / select(is_steep, y, x)
    angle = t * (t * t) * polynomial(t * t, _ATAN) + t
    return select(is_steep, math.pi / 2 - angle, angle)


def _sine(quadrant: Scalar, r: Scalar) -> Scalar:
    """sin(quadrant pi / 2 + r)"""
    sine = r * polynomial(r * r, (1, *_SIN))  # a product keeps the sign of a zero
    value = select((quadrant & 1).eq(0), sine, polynomial(r * r, _COS))
    return (SINGLE.bits(value) ^ (quadrant >> 1 << 31)).bitcast(r.dtype)


def _reduce(x: Scalar) -> tuple[Scalar, Scalar]:
    """The quadrant and r with x = quadrant pi / 2 + r, for every x, after Payne and Hanek.

    x is m 2^e for a 24-bit integer m, so it is m frac(2^e / 2 pi) turns. Integers that wrap drop
    the whole turns of that product, and keep the 56 bits that can cancel exact.
    """
    bits = SINGLE.bits(abs(x))
    m = bits & 0x7FFFFF | 0x800000
    top, middle, rest = _window(apply("max", (bits >> 23) - 126, 0))
    turns = m * top + _high_product(m, middle)  # in units of 2^-32
    fraction = (m * middle & 0xFFFFFF).cast(x.dtype) + m.cast(x.dtype) * rest
    r = ((turns << 2 >> 2).cast(x.dtype) + fraction * 2.0**-24) * (math.tau * 2.0**-32)
    quadrant = (turns + (1 << 29)) >> 30
    sign = SINGLE.bits(x) >> 31
    r = (SINGLE.bits(r) ^ (sign << 31)).bitcast(x.dtype) + x * 0  # NaN for an infinity
    is_large = abs(x) >= 0.5
    return select(is_large, (quadrant ^ sign) - sign, 0), select(is_large, r, x)


def _window(start: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """`_TURNS` from bit `start` on: 32 bits, the next 24, and what remains as a fraction.

    Selects stand in for a table, and float products for shifts by a vector, which an NPU lacks.
    """
    words = [const(word, DType.F32) for word in _TURNS]
    for step in (3, 1, 1):
        is_far = start >= 24 * step
        words = [select(is_far, far, near) for near, far in zip(words, words[step:])]
        start = select(is_far, start - 24 * step, start)
    shifted = [word * SINGLE.power_of_two(start + (SINGLE.bias - 24)) for word in words]
    carried = [apply("floor", word) for word in shifted]
    kept = [word - carry for word, carry in zip(shifted, carried)]
    a, b, c = ((kept[i] * 2.0**24 + carried[i + 1]).cast(DType.I32) for i in range(3))
    rest = (c & 0xFFFF).cast(DType.F32) + (shifted[4] * 2.0**-24 + kept[3])
    return a << 8 | b >> 16, (b & 0xFFFF) << 8 | c >> 16, rest * 2.0**-16


def _high_product(a: Scalar, b: Scalar) -> Scalar:
    """The top half of the product of two 24-bit integers."""
    a_high, a_low, b_high, b_low = a >> 12, a & 0xFFF, b >> 12, b & 0xFFF
    return a_high * b_high + (a_high * b_low + a_low * b_high + (a_low * b_low >> 12) >> 12)
