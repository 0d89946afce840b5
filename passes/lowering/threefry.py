"""Random bits from Threefry-2x32 with 20 rounds (Salmon et al., 2011).

An element is a function of a key, the number of its draw and its row-major position. So a draw is a
map like any other, and neither tiles, layouts, threads nor the target change its bits. Threefry
needs only 32-bit sums, shifts and xors. Philox needs the high half of a product, which the Ascend's
vector unit lacks.
"""

import math
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, axes_of, dot, product
from npucc.dialects.scalar import Scalar
from npucc.dialects.tensor import Shape, dense_strides
from npucc.passes.lowering.array import Array, checked, where
from npucc.passes.lowering.registry import Out, lowering
from npucc.passes.math.floats import polynomial

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_MOST_ELEMENTS = 2**31

# sin(x) / x in x^2, to float32's precision for |x| <= pi / 2
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]


def threefry(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """Two words from two of each, in any type whose operators are those of a wrapping int32."""
    keys = *key, key[0] ^ key[1] ^ _PARITY
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for step in range(1, 6):
        for bits in _ROTATIONS[(step - 1) % 2]:
            x = x + y
            y = (y << bits | (y >> 32 - bits) & (2**bits - 1)) ^ x
        x, y = x + keys[step % 3], y + (keys[(step + 1) % 3] + step)
    return x, y


@lowering("npucc_random::key")
def call_key(out: Out, generator: Array) -> Array:
    seed, calls = ((x.cast(DType.I32), (x >> 32).cast(DType.I32)) for x in _pair(generator))
    first, second = threefry(seed, calls)
    return Array.of(out.shape, scalar.select(scalar.holds(-generator.axes[0]), first, second))


@lowering("npucc_random::bits")
def bits(out: Out, size: Any, dtype: Any, key: Array, draw: int) -> Array:
    low, high = _words(out.shape, key, draw)
    if out.dtype is DType.I64:
        low = high.cast(DType.I64) << 32 | low.cast(DType.I64) & 0xFFFFFFFF
    return Array.of(out.shape, low)


@lowering("npucc_random::normal")
def normal(out: Out, size: Any, key: Array, draw: int) -> Array:
    """Box and Muller's transform. Half a turn gives every sine, and needs no range reduction."""
    first, second = _words(out.shape, key, draw)
    uniform = (first & 0x7FFFFFFF).cast(DType.F32) * 2.0**-31 + 2.0**-32
    radius = scalar.apply("sqrt", abs(scalar.apply("log", uniform)) * 2)
    angle = second.cast(DType.F32) * (math.pi * 2.0**-32)
    return Array.of(out.shape, radius * angle * polynomial(angle * angle, _SINE))


def _words(shape: Shape, key: Array, draw: int) -> tuple[Scalar, Scalar]:
    fits = Array.of((), scalar.holds(_MOST_ELEMENTS - product(shape)))
    key = where(checked(fits, "a random op can draw at most 2^31 numbers"), key, 0).stored()
    flat = dot(axes_of(shape), dense_strides(shape))
    counter = scalar.index_value(flat, DType.I32), scalar.const(draw, DType.I32)
    return threefry(_pair(key), counter)


def _pair(x: Array) -> tuple[Scalar, Scalar]:
    return x[[Index.of(0)]], x[[Index.of(1)]]
