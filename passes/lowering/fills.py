"""Tensors made from numbers. An `empty` tensor holds zeros."""

from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, axis
from npucc.passes.lowering.array import Array, Operand, apply, as_array, positions
from npucc.passes.lowering.registry import Out, lowering


@lowering("zeros", "zeros_like", "new_zeros", "zero")
@lowering("empty.memory_format", "empty_like", "empty_strided", "empty_permuted")
@lowering("new_empty", "new_empty_strided")
def zeros(out: Out, *options: Any) -> Array:
    return as_array(0, out.dtype)


@lowering("ones", "ones_like", "new_ones")
def ones(out: Out, *options: Any) -> Array:
    return as_array(1, out.dtype)


@lowering("scalar_tensor", "prims::scalar_tensor")
def scalar_tensor(out: Out, value: Operand, *options: Any) -> Array:
    return as_array(value, out.dtype)


@lowering("full", "full_like", "fill.Scalar", "fill.Tensor")
def full(out: Out, like: Any, value: Operand, *options: Any) -> Array:
    return as_array(value, out.dtype)


@lowering("new_full")
def new_full(out: Out, like: Array, size: Any, value: Operand, *options: Any) -> Array:
    return as_array(value, out.dtype)


lowering("arange")(lambda out, *_: _arange(out, 0, 1))
lowering("arange.start")(lambda out, start, *_: _arange(out, start, 1))
lowering("arange.start_step")(lambda out, start, end, step, *_: _arange(out, start, step))
lowering("prims::iota")(lambda out, length, start, step, *_: _arange(out, start, step))


def _arange(out: Out, start: Operand, step: Operand) -> Array:
    counter = axis(0, out.shape[0])
    if isinstance(start, int | Index) and isinstance(step, int | Index):
        return positions(out.shape, counter * step + start)
    dtype = out.dtype.compute
    steps = positions(out.shape, counter).cast(dtype)
    if (
        dtype is not DType.F32
        or not isinstance(start, int | float)
        or not isinstance(step, int | float)
    ):
        return steps * as_array(step, dtype) + as_array(start, dtype)
    # Eager computes in float64, which not every target has. Add back what float32 rounds off.
    lost_start, lost_step = (x - scalar.const(x, dtype).detail for x in (start, step))
    return apply("fma", steps, step, start) + (steps * lost_step + lost_start)
