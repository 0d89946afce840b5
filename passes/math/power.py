"""pow: products of roots for a simple constant exponent, and otherwise 2^(y log2 x)."""

import math
from functools import reduce

from npucc.dialects.scalar import Scalar, apply, const, select
from npucc.passes.math.exponential import rounded, scaled_exp
from npucc.passes.math.floats import SINGLE, clamp, is_negative
from npucc.passes.math.logarithm import atanh_excess, split_exponent

_LOG2_E = math.log2(math.e)
_LOG2_E_HEAD = 1.44287109375  # 12 bits


def is_simple(node: Scalar) -> bool:
    """Whether it is a power that a few roundings give, with no overflow on the way."""
    if node.op != "pow" or (y := node.args[1]).op != "const":
        return False
    return -1 <= y.detail <= 5 and (4 * y.detail).is_integer()


def is_of_two(node: Scalar) -> bool:
    return node.op == "pow" and node.args[0] is const(2, node.dtype)


def simple_pow(x: Scalar, y: Scalar) -> Scalar:
    quarters = int(4 * abs(y.detail))
    if quarters % 4:
        x = select(x.eq(-math.inf), math.inf, x + 0.0)  # as in C, roots of -inf and -0 are positive
    root, square = apply("sqrt", x), x * x
    powers = apply("sqrt", root), root, x, square, square * square
    factors = [power for bit, power in enumerate(powers) if quarters >> bit & 1]
    product = reduce(Scalar.__mul__, factors, const(1, x.dtype))
    return 1 / product if y.detail < 0 else product


def single_pow(x: Scalar, y: Scalar) -> Scalar:
    return with_signs(_positive_pow(abs(x), y), x, y)


def with_signs(size: Scalar, x: Scalar, y: Scalar) -> Scalar:
    """x^y, given |x|^y."""
    is_odd = _is_integer(y) & ~_is_integer(y * 0.5)
    result = select(is_odd & is_negative(x), -size, size)
    result = select((x < 0) & (x > -math.inf) & ~_is_integer(y), math.nan, result)
    return select(x.eq(1) | y.eq(0), 1, result)


def _positive_pow(x: Scalar, y: Scalar) -> Scalar:
    """y log2 x reaches 150 and its fraction needs 24 bits, so it is kept as a head and a rest."""
    y = clamp(y, -(2.0**40), 2.0**40)
    log_head, log_rest = _log2(x)
    head = _head(y) * log_head
    rest = (y - _head(y)) * log_head + y * log_rest
    head = select(x < math.inf, select(x > 0, head, y * -math.inf), y * x)
    rest = select(abs(head) < 200, rest, 0)
    head = clamp(head, -200, 200)
    exponent, n = rounded(head + rest, 2 * SINGLE.bias)
    return scaled_exp(exponent, ((head - n) + rest) * math.log(2))


def _log2(x: Scalar) -> tuple[Scalar, Scalar]:
    e, f = split_exponent(x)
    reciprocal = 1 / (f + 2)
    s_head = _head(f * reciprocal)
    s_rest = (((f - 2 * s_head) - s_head * _head(f)) - s_head * (f - _head(f))) * reciprocal
    s = s_head + s_rest
    exact = s_head * (2 * _LOG2_E_HEAD)
    small = s_head * (2 * (_LOG2_E - _LOG2_E_HEAD)) + (s * atanh_excess(s) + 2 * s_rest) * _LOG2_E
    head = _head(e + exact + small)
    return head, ((e - head) + exact) + small


def _head(x: Scalar) -> Scalar:
    """The first 12 bits of x. The product of two heads is exact."""
    return (SINGLE.bits(x) & ~0xFFF).bitcast(x.dtype)


def _is_integer(x: Scalar) -> Scalar:
    return apply("floor", x).eq(x)
