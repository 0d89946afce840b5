"""sin, cos, atan2 and pow in f64, to within one unit in the last place.

A fused multiply-add gives the error of a product exactly, so a number can be kept as a pair: a
head, and the rest. Each function also says where it holds, and leaves the rest to the C library.
"""

import math

from npucc.dialects.scalar import Scalar, ScalarLike, apply, const, select
from npucc.passes.math.exponential import exp_excess, rounded, scaled
from npucc.passes.math.floats import DOUBLE, clamp, is_negative, polynomial
from npucc.passes.math.logarithm import split_exponent
from npucc.passes.math.power import with_signs

Pair = tuple[Scalar, Scalar]

# fmt: off
# (sin(r) - r) / r^3 and (cos(r) - 1 + r^2 / 2) / r^4 in r^2, for |r| <= pi / 4
_SIN = (
    -0.16666666666666666, 0.008333333333333331, -0.00019841269841265017, 2.755731921930192e-06,
    -2.5052106219521895e-08, 1.6058529572267874e-10, -7.586576588170975e-13,
)
_COS = (
    0.041666666666666664, -0.0013888888888887382, 2.480158729874307e-05, -2.7557317260008837e-07,
    2.087614382799313e-09, -1.1382456778061164e-11,
)

# (atan(t) - t) / t^3 in t^2, for |t| <= 1 / 2
_ATAN = (
    -0.3333333333333333, 0.19999999999999488, -0.14285714285599188, 0.11111111100917376,
    -0.09090908620322523, 0.07692294712540283, -0.06666435677235936, 0.058795784295823265,
    -0.052400995079941365, 0.04628024868567895, -0.03806653672051701, 0.025006503566407295,
    -0.009215792047037354,
)

# (2 atanh(s) - 2 s - 2 s^3 / 3) / s^5 in s^2, for |s| <= 3 - 2 sqrt(2)
_ATANH = (
    0.4, 0.28571428571429364, 0.22222222221655885, 0.18181818335392802, 0.15384594962518428,
    0.13334804693847518, 0.11706236339486488, 0.11723178623919275,
)
# fmt: on

_QUARTER_TURN = (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33)
_TWO_THIRDS = (2 / 3, 3.700743415417188e-17)
_MODERATE = 1e12  # up to here, three parts of pi / 2 leave enough bits of any remainder
_ROOMY = 2.0**500  # within this factor of 1, a quotient's remainder cannot underflow


def sin(x: Scalar, quarters: int = 0) -> tuple[Scalar, Scalar]:
    first, second, third = _QUARTER_TURN
    quadrant, n = rounded(x * (2 / math.pi), 0)
    step, step_rest = _product(n, -second)
    r, rest = _sum(apply("fma", n, -first, x), step)
    rest, square = rest + (n * -third + step_rest), r * r
    near, near_rest = _sum(const(1, x.dtype), square * -0.5)
    sine = r + (r * square * polynomial(square, _SIN) + rest * near)
    cosine = near + (square * square * polynomial(square, _COS) + (r * -rest + near_rest))
    quadrant += quarters
    value = select((quadrant & 1).eq(0), apply("copysign", sine, r), cosine)
    return abs(x) < _MODERATE, (DOUBLE.bits(value) ^ (quadrant >> 1 << 63)).bitcast(x.dtype)


def cos(x: Scalar) -> tuple[Scalar, Scalar]:
    return sin(x, quarters=1)


def atan(x: Scalar) -> tuple[Scalar, Scalar]:
    return atan2(x, const(1, x.dtype))


def atan2(y: Scalar, x: Scalar) -> tuple[Scalar, Scalar]:
    """A number of eighths of a turn, and the arctangent of at most a half."""
    is_steep = abs(y) > abs(x)
    small, large = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    is_diagonal = small + small > large
    above = small - select(is_diagonal, large, 0)
    below = _sum(select(large > 0, large, 1), select(is_diagonal, small, 0))
    t, rest = _quotient(select(is_steep ^ is_negative(x), -above, above), below)
    eighths = select(is_diagonal, 1, select(is_steep, 2, const(0, x.dtype)))
    eighths, square = select(is_negative(x), 4 - eighths, eighths), t * t
    angle, angle_rest = _sum(eighths * (_QUARTER_TURN[0] / 2), t)  # pi ends in three zero bits
    rest = eighths * (_QUARTER_TURN[1] / 2) + (square * -rest + rest) + angle_rest
    angle += t * square * polynomial(square, _ATAN) + rest
    return _is_roomy(x) & _is_roomy(y), apply("copysign", angle, y)


def pow(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    log, log_rest = _log(abs(x))
    head, rest = _product(y, select(x.eq(0), -(2.0**900), log))
    rest = select(abs(head) < 800, y * log_rest + rest, 0)
    holds = (abs(x) < math.inf) & (abs(y) < 2.0**64)
    return holds, with_signs(_exp(clamp(head, -800, 800), rest), x, y)


def _log(x: Scalar) -> Pair:
    """To 64 bits, since y log x reaches 745 and its fraction needs 53."""
    e, f = split_exponent(x)
    s, s_rest = _quotient(f, _sum(const(2, x.dtype), f))
    square, square_rest = _product(s, s)
    cube, cube_rest = _product(s, square)
    term, term_rest = _product(cube, _TWO_THIRDS[0])
    term_rest += (s * square_rest + cube_rest) * _TWO_THIRDS[0] + cube * _TWO_THIRDS[1]
    series, series_rest = _sum(s + s, term)
    total, rest = _sum(e * DOUBLE.ln2[0], series)
    rest += series_rest + term_rest + s_rest * polynomial(square, (2, 2, 2)) + e * DOUBLE.ln2[1]
    return _sum(total, cube * square * polynomial(square, _ATANH) + rest)


def _exp(head: Scalar, rest: Scalar) -> Scalar:
    exponent, n = rounded(head * math.log2(math.e), 2 * DOUBLE.bias)
    r, rest = n * -DOUBLE.ln2[0] + head, n * -DOUBLE.ln2[1] + rest
    near, near_rest = _sum(const(1, head.dtype), r)
    return scaled(near + (exp_excess(r + rest) + (rest + near_rest)), exponent)


def _sum(large: Scalar, small: Scalar) -> Pair:
    """`large` has the larger exponent, or ends no lower than `small` does."""
    head = large - -small  # `expand-math` would fuse a sum with the product before it
    return head, small - (head - large)


def _product(a: Scalar, b: ScalarLike) -> Pair:
    head = a * b
    return head, apply("fma", a, b, -head)


def _quotient(above: Scalar, below: Pair) -> Pair:
    reciprocal = 1 / below[0]
    head = above * reciprocal
    return head, (-head * below[1] + apply("fma", -head, below[0], above)) * reciprocal


def _is_roomy(x: Scalar) -> Scalar:
    return (abs(x) < _ROOMY) & ((abs(x) > 1 / _ROOMY) | x.eq(0))
