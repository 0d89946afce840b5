"""Pointwise ops of three tensors, which optimizers are made of. Each rounds only its result."""

from npucc.passes.lowering.array import Array, Operand, as_array, where
from npucc.passes.lowering.registry import elementwise


@elementwise("prims::fma", rounds_numbers=False)
def multiply_add(x: Array, factor: Operand, addend: Array) -> Array:
    return x * as_array(factor, x.dtype) + addend


@elementwise("addcmul", rounds_numbers=False)
def add_product(x: Array, left: Array, right: Array, value: Operand) -> Array:
    return x + left * as_array(value, x.dtype) * right


@elementwise("addcdiv", rounds_numbers=False)
def add_quotient(x: Array, dividend: Array, divisor: Array, value: Operand) -> Array:
    return x + dividend * as_array(value, x.dtype) / divisor


@elementwise("lerp.Scalar", "lerp.Tensor", rounds_numbers=False)
def interpolate(start: Array, end: Array, weight: Operand) -> Array:
    """From the nearer end, so that weights of 0 and 1 are exact."""
    weight = as_array(weight, start.dtype)
    is_low = abs(weight) < 0.5
    return where(is_low, start, end) + where(is_low, weight, weight - 1) * (end - start)
