"""Arithmetic, comparisons, logic, casts and the elementary functions."""

import math
from collections.abc import Callable
from typing import Any

from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index
from npucc.passes.lowering.array import Array, Operand, apply, as_array, checked, where
from npucc.passes.lowering.registry import Out, elementwise, lowering

for _op in ("neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"):
    elementwise(_op)(lambda x, op=_op: apply(op, x))

for _op in ("floor", "ceil", "round", "trunc"):
    elementwise(_op)(lambda x, op=_op: apply(op, x) if x.dtype.is_float else x)

for _op in ("and", "or", "xor"):
    elementwise(f"bitwise_{_op}.Tensor", f"bitwise_{_op}.Scalar", f"logical_{_op}")(
        lambda x, y, op=_op: apply(op, x, y)
    )

elementwise("bitwise_not", "logical_not")(lambda x: ~x)
elementwise("mul.Tensor", "mul.Scalar", rounds_numbers=False)(lambda x, y: x * _like(y, x))
elementwise("maximum", "clamp_min", "clamp_min.Tensor")(lambda x, y: x.maximum(y))
elementwise("minimum", "clamp_max", "clamp_max.Tensor")(lambda x, y: x.minimum(y))
elementwise("fmax")(lambda x, y: where(y.isnan() | (x > y), x, y))
elementwise("fmin")(lambda x, y: where(y.isnan() | (x < y), x, y))
elementwise("copysign.Tensor", "copysign.Scalar")(lambda x, y: apply("copysign", x, y))
elementwise("reciprocal")(lambda x: 1 / x)
elementwise("rsqrt")(lambda x: 1 / x.sqrt())
elementwise("exp2")(lambda x: apply("pow", 2, x))
elementwise("atan")(lambda x: apply("atan", x))
elementwise("atan2")(lambda y, x: apply("atan2", y, x))
elementwise("tan")(lambda x: apply("sin", x) / apply("cos", x))
elementwise("asin")(lambda x: apply("atan2", x, ((1 - x) * (1 + x)).sqrt()))
elementwise("acos")(lambda x: apply("atan2", ((1 - x) * (1 + x)).sqrt(), x))
elementwise("atanh")(lambda x: 0.5 * (x.log1p() - (-x).log1p()))
lowering("isnan")(lambda out, x: x.isnan())
lowering("isinf")(lambda out, x: abs(x).eq(math.inf) if x.dtype.is_float else x.isnan())


@lowering(
    "clone",
    "_to_copy",
    "lift_fresh_copy",
    "prims::convert_element_type",
)
def convert(out: Out, x: Operand, *options: Any) -> Array:
    return as_array(x, out.dtype)


@lowering("copy")
def copy(out: Out, destination: Array, source: Operand, non_blocking: bool) -> Array:
    source = as_array(source, out.dtype)
    return source.reshape(source.shape[max(source.rank - len(out.shape), 0) :]).broadcast(out.shape)


@lowering("where.self")
def choose(out: Out, condition: Array, x: Operand, y: Operand) -> Array:
    return where(condition, as_array(x, out.dtype), as_array(y, out.dtype))


@lowering("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(out: Out, x: Array, mask: Array, value: Operand) -> Array:
    return choose(out, mask, value, x)


@lowering("_functional_assert_async.msg")
def assertion(out: Out, condition: Array, message: str, token: Any) -> Array:
    return checked(condition.cast(DType.BOOL), message)


@elementwise("add.Tensor", "add.Scalar")
def add(x: Array, y: Operand, alpha: Operand) -> Array:
    return x + _like(y, x) * _like(alpha, x)


@elementwise("sub.Tensor", "sub.Scalar")
def sub(x: Array, y: Operand, alpha: Operand) -> Array:
    return x - _like(y, x) * _like(alpha, x)


@elementwise("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode", rounds_numbers=False)
def div(x: Array, y: Operand, rounding: str | None = None) -> Array:
    if rounding == "floor":
        return floor_divide(x, y)
    if not x.dtype.is_float:
        return x / _divisor(y, x)
    # Only for a power of two does multiplying by the reciprocal give the same bits.
    exact = isinstance(y, int | float) and math.frexp(y)[0] == 0.5 and 1e-30 < y < 1e30
    quotient = x * (1 / y) if exact and isinstance(y, int | float) else x / y
    return apply("trunc", quotient.cast(_precision(x, y))) if rounding else quotient


@elementwise("floor_divide", "floor_divide.Scalar", rounds_numbers=False)
def floor_divide(x: Array, divisor: Operand) -> Array:
    y = _divisor(divisor, x)
    rest = apply("rem", x, y)
    step = as_array(_signs_differ(rest, y), x.dtype.compute)
    if not x.dtype.is_float:
        return x / y - step
    dtype = _precision(x, divisor)
    near = (((x - rest).cast(dtype) / y).cast(dtype) - step).cast(dtype)
    below = apply("floor", near)
    whole = where(near - below > 0.5, below + 1, below)
    return where(y.eq(0), x / y, where(whole.eq(0), apply("copysign", 0, x / y), whole))


def _precision(x: Array, divisor: Operand) -> DType:
    """Eager rounds each step of a division to 16 bits, unless the divisor is a single number."""
    return divisor.dtype if isinstance(divisor, Array) and divisor.count() != 1 else x.dtype


@elementwise("fmod.Tensor", "fmod.Scalar")
def fmod(x: Array, y: Operand) -> Array:
    return apply("rem", x, _divisor(y, x))


@elementwise("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def remainder(x: Array, y: Operand) -> Array:
    rest = fmod(x, y)
    return where(_signs_differ(rest, _like(y, x)), rest + y, rest)


@elementwise("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def power(x: Array, exponent: Array | float) -> Array:
    """Small whole powers become products. `expand-math` turns multiples of 1/4 into roots."""
    if isinstance(exponent, Array):
        return apply("pow", x, exponent) if x.dtype.is_float else _integer_power(x, exponent)
    if exponent == 0:
        return as_array(1, x.dtype)
    if exponent in (-0.5, -1, -2):
        return 1 / power(x, -exponent)
    if exponent == 0.5:
        return x.sqrt()
    if exponent in range(1, 9) or not x.dtype.is_float:
        half = power(x * x, exponent // 2)
        return half * x if exponent % 2 else half
    return apply("pow", x, exponent)


@elementwise("clamp", "clamp.Tensor", "hardtanh")
def clamp(x: Array, low: Operand | None, high: Operand | None) -> Array:
    x = x if low is None else x.maximum(_like(low, x))
    return x if high is None else x.minimum(_like(high, x))


@elementwise("sign", "sgn")
def sign(x: Array) -> Array:
    return x if x.dtype is DType.BOOL else where(x > 0, 1, where(x < 0, -1, as_array(0, x.dtype)))


@lowering("signbit")
def signbit(out: Out, x: Array) -> Array:
    return (apply("copysign", 1, x) if x.dtype.is_float else x) < 0


@elementwise("round.decimals", rounds_numbers=False)
def round_decimals(x: Array, decimals: int) -> Array:
    scale = 10.0 ** abs(decimals)
    return apply("round", x * scale) / scale if decimals >= 0 else apply("round", x / scale) * scale


@lowering(*(f"bitwise_left_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar")))
@lowering("__lshift__.Tensor", "__lshift__.Scalar")
def shift_left(out: Out, x: Array, by: Operand) -> Array:
    count = as_array(by, out.dtype)
    fits = (count >= 0) & (count < out.dtype.bits)
    return where(fits, x.cast(out.dtype) << where(fits, count, 0), 0)


@lowering(*(f"bitwise_right_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar")))
@lowering("__rshift__.Tensor", "__rshift__.Scalar")
def shift_right(out: Out, x: Array, by: Operand) -> Array:
    count, most = as_array(by, out.dtype), out.dtype.compute.bits - 1
    return x.cast(out.dtype) >> where(count < 0, most, count.minimum(most))


def logarithm(base: float, x: Array) -> Array:
    """Exact at the powers of `base`, since programs take the floor or ceiling of it."""
    estimate = x.log() * (1 / math.log(base))
    whole, epsilon = apply("round", estimate), 2.0 ** (-52 if x.dtype is DType.F64 else -23)
    return where(abs(estimate - whole) < abs(whole) * 1.5 * epsilon, whole, estimate)


elementwise("log2")(lambda x: logarithm(2, x))
elementwise("log10")(lambda x: logarithm(10, x))


def _times_logarithm(op: str, out: Out, x: Operand, y: Operand) -> Array:
    x, y = as_array(x, out.dtype), as_array(y, out.dtype)
    product = x * apply(op, y).cast(out.dtype)
    return where(x.eq(0) & ~y.isnan(), 0, product).broadcast(out.shape)


lowering("xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other")(
    lambda *arguments: _times_logarithm("log", *arguments)
)
lowering("special_xlog1py", "special_xlog1py.self_scalar", "special_xlog1py.other_scalar")(
    lambda *arguments: _times_logarithm("log1p", *arguments)
)


@elementwise("hypot")
def hypot(x: Array, y: Array) -> Array:
    large, small = abs(x).maximum(abs(y)), abs(x).minimum(abs(y))
    ratio = where(large.eq(0), 0, small / large)  # the squares themselves could overflow
    infinite = abs(x).eq(math.inf) | abs(y).eq(math.inf)
    return where(infinite, math.inf, large * (1 + ratio * ratio).sqrt())


@elementwise("cosh")
def cosh(x: Array) -> Array:
    root = (abs(x) * 0.5).exp()  # squared last, so that it overflows only when the result does
    return root * 0.5 * root + 0.5 / (root * root)


@elementwise("sinh")
def sinh(x: Array) -> Array:
    return apply("tanh", x) * cosh(x)


@elementwise("asinh")
def asinh(x: Array) -> Array:
    size = abs(x)
    moderate = (size + x * x / (1 + (x * x + 1).sqrt())).log1p()
    return apply("copysign", where(size > 1e9, size.log() + math.log(2), moderate), x)


@elementwise("acosh")
def acosh(x: Array) -> Array:
    moderate = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()
    return where(x > 1e9, x.log() + math.log(2), moderate)


def _compare(relation: Callable[[Array, Array], Array], out: Out, x: Operand, y: Operand) -> Array:
    dtype = result_type(x, y)
    return relation(as_array(x, dtype), as_array(y, dtype))


for _op in ("eq", "ne", "lt", "le", "gt", "ge"):
    _relation = getattr(Array, _op if _op in ("eq", "ne") else f"__{_op}__")
    lowering(f"{_op}.Tensor", f"{_op}.Scalar")(
        lambda out, x, y, relation=_relation: _compare(relation, out, x, y)
    )


def result_type(x: Operand, y: Operand) -> DType:
    """torch's promotion. Within bools, ints or floats, tensors outrank rank 0 and then numbers."""

    def precedence(value: Operand) -> tuple[tuple[int, int], DType]:
        if isinstance(value, Array):
            dtype, priority = value.dtype, 1 + bool(value.rank)
        else:
            kinds = {bool: DType.BOOL, int: DType.I64, Index: DType.I64, float: DType.F32}
            dtype, priority = kinds[type(value)], 0
        return (2 * dtype.is_float + dtype.is_integer, priority), dtype

    (first, a), (second, b) = precedence(x), precedence(y)
    if first != second or a is b:
        return a if first > second else b
    if a.bits == b.bits:
        return DType.F32 if a.is_float else DType.I16
    return a if a.bits > b.bits else b


def _like(value: Operand, x: Array) -> Array:
    return as_array(value, x.dtype.compute)


def _divisor(value: Operand, x: Array) -> Array:
    y = _like(value, x)
    if x.dtype.is_float or (isinstance(value, int) and value):
        return y
    return where(checked(y.ne(0), "ZeroDivisionError"), y, 1)


def _signs_differ(rest: Array, divisor: Array) -> Array:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _integer_power(x: Array, exponent: Array) -> Array:
    result, square = as_array(1, x.dtype.compute), x.broadcast((x + exponent).shape)
    for bit in range(exponent.dtype.bits):
        result = where((exponent >> bit & 1).ne(0), result * square, result)
        square *= square
    return where((exponent < 0) & abs(x).ne(1), 0, result)
