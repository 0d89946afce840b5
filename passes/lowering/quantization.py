"""PT2E's ops. They spell fake quantization, from which `factor-scales` makes integer products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from npucc.dialects.dtypes import DType
from npucc.passes.lowering.array import Array, apply, as_array, where
from npucc.passes.lowering.contractions import matmul
from npucc.passes.lowering.registry import Out, lowering

Number = Array | float

F32 = DType.F32
_VARIANTS = "", ".tensor", ".tensor2"


def _decomposed(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lowering(*(f"quantized_decomposed::{name}" for name in names))


def _levels(
    x: Array, scale: Number, zero: Number, low: Number, high: Number, rounds_sum: bool = False
) -> Array:
    """The ops differ in whether they add the zero point before rounding, which settles ties."""
    scaled, zero = x.cast(F32) * as_array(1 / scale, F32), as_array(zero, F32)
    rounded = apply("round", scaled + zero) if rounds_sum else apply("round", scaled) + zero
    return rounded.maximum(as_array(low, F32)).minimum(as_array(high, F32))


def _values(levels: Array, scale: Number, zero: Number | None) -> Array:
    values = levels.cast(F32)
    if isinstance(zero, Array) and zero.dtype.is_integer:
        values = (levels - zero).cast(F32)
    elif zero is not None:
        values -= as_array(zero, F32)
    return values * as_array(scale, F32)


def _single(*numbers: Any) -> list[Any]:
    return [each.reshape(()) if isinstance(each, Array) else each for each in numbers]


def _by_channel(x: Array, axis: int, *factors: Any) -> list[Any]:
    shape = [extent if dim == axis % x.rank else 1 for dim, extent in enumerate(x.shape)]
    return [None if each is None else each.reshape(shape) for each in factors]


def _by_group(x: Array, size: int, *factors: Any) -> list[Any]:
    """Each factor for each element. A group may be the whole of a shorter row."""
    shape = (*x.shape[:-1], x.shape[-1].ceil_div(size))
    return [
        None if each is None else each.reshape(shape).along(-1, x.shape[-1], lambda k: k // size)
        for each in factors
    ]


@_decomposed(*(f"quantize_per_tensor{variant}" for variant in _VARIANTS))
def quantize_per_tensor(out: Out, x: Array, *numbers: Any) -> Array:
    return _levels(x, *_single(*numbers[:4]))


@_decomposed(*(f"dequantize_per_tensor{variant}" for variant in _VARIANTS))
def dequantize_per_tensor(out: Out, levels: Array, *numbers: Any) -> Array:
    return _values(levels, *_single(*numbers[:2]))


@_decomposed("quantize_per_channel")
def quantize_per_channel(out: Out, x: Array, scale: Array, zero: Array, *options: Any) -> Array:
    axis, low, high, _ = options
    scale, zero = _by_channel(x, axis, scale, zero)
    return _levels(x, scale, zero, low, high)


@_decomposed("dequantize_per_channel")
def dequantize_per_channel(out: Out, levels: Array, scale: Array, zero: Any, *rest: Any) -> Array:
    return _values(levels, *_by_channel(levels, rest[0], scale, zero))


@_decomposed("quantize_per_token")
def quantize_per_token(out: Out, x: Array, scale: Array, zero: Array, *options: Any) -> Array:
    return _levels(x, scale, zero, options[0], options[1], rounds_sum=True)


@_decomposed("dequantize_per_token")
def dequantize_per_token(out: Out, levels: Array, scale: Array, zero: Array, *_: Any) -> Array:
    return _values(levels, scale, zero)


@_decomposed("quantize_per_channel_group")
def quantize_per_group(out: Out, x: Array, scale: Array, zero: Array, *options: Any) -> Array:
    low, high, _, size = options
    scale, zero = _by_group(x, size, scale, zero)
    return _levels(x, scale, zero, low, high, rounds_sum=True)


@_decomposed("dequantize_per_channel_group")
def dequantize_per_group(out: Out, levels: Array, scale: Array, zero: Any, *rest: Any) -> Array:
    return _values(levels, *_by_group(levels, rest[3], scale, zero))


def _span(x: Array, dims: int | None = None) -> tuple[Array, Array]:
    """The least and the greatest of zero and the elements."""
    wide = x.cast(F32)
    return -(-wide).max(dims).maximum(0), wide.max(dims).maximum(0)


def _clamped(zero: Array, low: int, high: int) -> Array:
    """As integers, so that the range is known even of a NaN."""
    return zero.cast(DType.I32).maximum(low).minimum(high)


@_decomposed("choose_qparams.tensor")
def choose_qparams(out: Out, x: Array, low: int, high: int, eps: float, _: Any) -> list[Array]:
    least, greatest = _span(x)
    scale = ((greatest - least) / (high - low)).maximum(eps).stored()
    return [scale, _clamped(low - apply("round", least / scale), low, high)]


@_decomposed("choose_qparams_symmetric.tensor")
def choose_symmetric(out: Out, x: Array, low: int, high: int, eps: float, kind: int) -> list[Array]:
    is_unsigned = kind == 0  # torch's number for uint8
    scale = (abs(x.cast(F32)).max() / ((high - low) / 2)).maximum(eps)
    return [scale, as_array(128 * is_unsigned)]


@_decomposed("choose_qparams_per_token")
def choose_per_token(out: Out, x: Array, _: Any) -> list[Array]:
    return [abs(x.cast(F32)).max(-1).maximum(1e-5) / 127, as_array(0)]


@_decomposed("choose_qparams_per_token_asymmetric")
def choose_per_token_asymmetric(out: Out, x: Array, _: Any) -> list[Array]:
    least, greatest = _span(x, -1)
    scale = ((greatest - least) / 255).maximum(float(np.finfo(np.float32).eps)).stored()
    below, above = least / scale, greatest / scale
    zero = where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
    return [scale, _clamped(apply("round", zero), -128, 127)]


@lowering("_weight_int8pack_mm")
def int8_weights(out: Out, x: Array, levels: Array, scales: Array) -> Array:
    return matmul(x, levels.permute([1, 0]).cast(F32).stored()) * scales
