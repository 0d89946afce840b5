"""The `bytes-as-floats` pass."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.tile import Statement, TileKernel, TileOp, replace_ops
from npucc.passes.analysis.quantization import BYTES, limits_of
from npucc.passes.ascend.tile_ops import is_on_cube
from npucc.passes.base import TilePass

_EXACT = 2**24
_WHOLE = ("round", "floor", "ceil", "trunc")
_ANY = -math.inf, math.inf


class _Float(NamedTuple):
    value: Scalar
    low: float
    high: float


@dataclass(frozen=True)
class BytesAsFloats(TilePass):
    """Do the arithmetic of bytes in floats, which hold it exactly.

        map %y <64xi8> { cast<i32>(round(clamp(%x[d0], 0, 255))) - 128 }

    becomes

        map %y <64xi8> { cast<i32>(round(clamp(%x[d0], 0, 255)) - 128.0) }

    The vector unit converts bytes only to and from f16, so an i32 is three casts away. After this
    pass a map whose bytes are the cast of a float is sure to be in range, and the others wrap.
    """

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        return replace_ops(kernel.body, lambda op: [op if is_on_cube(op) else _in_one_op(op)])


def _in_one_op(op: TileOp) -> TileOp:
    if op.kind is Kind.MAP and (dtype := op.result.dtype) in BYTES:
        found = _in_floats(op.term, takes_floats=True).get(op.term)
        is_float = found and op.term.op not in ("read", "const") and _fits(found, dtype)
        value = found.value.cast(DType.I32) if found and is_float else op.term.narrow(dtype)
        op = replace(op, values=(value,))
    return op.map_values(lambda value: scalar.rewrite(value, _without_integers))


def _without_integers(node: Scalar) -> Scalar:
    if node.op != "cast" or (node.args[0].dtype, node.dtype) != (DType.I32, DType.F32):
        return node
    found = _in_floats(node.args[0], takes_floats=False).get(node.args[0])
    return found.value if found and _is_exact(found) else node


def is_rounded_to_bytes(value: Scalar, dtype: DType) -> bool:
    return dtype in BYTES and value.op == "cast" and value.args[0].dtype.is_float


def before_saturation(value: Scalar, dtype: DType) -> Scalar | None:
    """A float that the conversion from f16 rounds and clamps to a map's bytes, if there is one."""
    return _unrounded(value.args[0], dtype) if is_rounded_to_bytes(value, dtype) else None


def _unrounded(value: Scalar, dtype: DType) -> Scalar:
    if value.op == "select":
        return scalar.select(value.args[0], *(_unrounded(x, dtype) for x in value.args[1:]))
    value = _unclamped(value, dtype)
    if value.op == "const":
        return value
    inner = _unclamped(value.args[0], dtype) if value.op == "round" else value
    return inner if inner.op == "narrow" and inner.detail is DType.F16 else value.narrow(DType.F16)


def _unclamped(value: Scalar, dtype: DType) -> Scalar:
    while value.op in ("max", "min") and value.args[1].op == "const":
        bound = value.args[1].detail
        if bound > dtype.lowest if value.op == "max" else bound < dtype.highest:
            break
        value = value.args[0]
    return value


def _in_floats(root: Scalar, takes_floats: bool) -> dict[Scalar, _Float]:
    """With `takes_floats` also what is cast from a float, which may stay a NaN or be -0.0."""
    found: dict[Scalar, _Float] = {}
    for node in (each for each in scalar.walk(root) if each.dtype is DType.I32):
        args = [found[arg] for arg in node.args if arg in found]
        if node.op == "read" and (dtype := node.detail.tensor.dtype) in BYTES:
            found[node] = _Float(node.cast(DType.F32), dtype.lowest, dtype.highest)
        elif node.op == "const" and node.detail == DType.I32.lowest:  # a maximum's start
            found[node] = _Float(scalar.const(-math.inf, DType.F32), -math.inf, -math.inf)
        elif node.op == "const" and abs(node.detail) <= _EXACT:
            found[node] = _Float(node.cast(DType.F32), node.detail, node.detail)
        elif node.op == "cast" and takes_floats and node.args[0].dtype is DType.F32:
            if _is_exact(whole := _truncated(node.args[0])):
                found[node] = whole
        elif node.op == "narrow" and args and _fits(args[0], node.detail):
            found[node] = args[0]
        elif len(args) == 2 and (made := _applied(node, *args)):
            found[node] = made
    return found


def _applied(node: Scalar, first: _Float, second: _Float) -> _Float | None:
    if node.op not in ("select", "max", "min", "add", "sub"):
        return None
    low, high = limits_of(node.op, [first[1:], second[1:]]) or _ANY
    if node.op == "select":
        return _Float(scalar.select(node.args[0], first.value, second.value), low, high)
    made = _Float(scalar.apply(node.op, first.value, second.value), low, high)
    return made if node.op in ("max", "min") or all(map(_is_exact, (first, second, made))) else None


def _truncated(value: Scalar) -> _Float:
    low, high = _range(value)
    whole = value if _is_whole(value) else scalar.apply("trunc", value)
    return _Float(whole, low // 1, -(-high // 1))


def _range(value: Scalar, depth: int = 4) -> tuple[float, float]:
    """Of a float that is no NaN, as far as it has just been clamped."""
    if value.op == "const":
        return _ANY if math.isnan(value.detail) else (value.detail, value.detail)
    if depth and value.op in _WHOLE:
        low, high = _range(value.args[0], depth - 1)
        return (low // 1, -(-high // 1)) if math.isfinite(high - low) else _ANY
    if depth and value.op in ("max", "min"):
        return limits_of(value.op, [_range(arg, depth - 1) for arg in value.args]) or _ANY
    return _ANY


def _is_whole(value: Scalar, depth: int = 4) -> bool:
    if value.op in ("max", "min", "add"):
        return depth > 0 and all(_is_whole(arg, depth - 1) for arg in value.args)
    return value.op in _WHOLE or (value.op == "const" and value.detail % 1 == 0)


def _is_exact(found: _Float) -> bool:
    return found.low >= -_EXACT and found.high <= _EXACT


def _fits(found: _Float, dtype: DType) -> bool:
    return dtype.lowest <= found.low and found.high <= dtype.highest
