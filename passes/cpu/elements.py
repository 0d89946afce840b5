"""Converts between what memory holds and the compute types."""

from __future__ import annotations

import math

from torch_mlir.dialects.arith import CmpFPredicate, CmpIPredicate

from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar
from npucc.passes.cpu.builder import LlvmBuilder, Value

_SIGNLESS = {8: DType.I8, 16: DType.I16, 32: DType.I32, 64: DType.I64}


def in_memory(dtype: DType) -> DType:
    """The type that loads and stores move. LLVM's own bf16 calls helpers that are not linked."""
    return dtype if dtype.is_float and dtype is not DType.BF16 else _SIGNLESS[dtype.bits]


def widen(builder: LlvmBuilder, raw: Value, dtype: DType) -> Value:
    op = builder.elementwise
    if dtype is DType.BOOL:
        return builder.compare(CmpIPredicate.ne, raw, 0)
    if dtype is DType.BF16:
        bits = op("arith.shli", op("arith.extui", raw, dtype=DType.I32), 16)
        return op("arith.bitcast", bits, dtype=DType.F32)
    if raw.dtype is dtype.compute:
        return raw
    name = "arith.extf" if dtype.is_float else "arith.extui" if dtype.is_unsigned else "arith.extsi"
    return op(name, raw, dtype=dtype.compute)


def shrink(builder: LlvmBuilder, value: Value, dtype: DType) -> Value:
    """The inverse of `widen`, for a value that `dtype` holds exactly."""
    op, raw = builder.elementwise, in_memory(dtype)
    if dtype is DType.BF16:
        value = op("arith.shrui", op("arith.bitcast", value, dtype=DType.I32), 16)
    if value.dtype is raw:
        return value
    name = (
        "arith.extui" if dtype is DType.BOOL else "arith.truncf" if raw.is_float else "arith.trunci"
    )
    return op(name, value, dtype=raw)


def narrow(builder: LlvmBuilder, value: Value, dtype: DType, masks: bool, tame: bool) -> Value:
    """The nearest value that `dtype` holds, in the compute type. With `masks`, selects are free."""
    if dtype is not DType.BF16:
        return widen(builder, shrink(builder, value, dtype), dtype)
    op = builder.elementwise
    bits = op("arith.bitcast", value, dtype=DType.I32)
    rounded = op("arith.addi", bits, 0x7FFF)
    if masks:
        odd = builder.compare(CmpIPredicate.ne, op("arith.andi", bits, 1 << 16), 0)
        rounded = op("arith.select", odd, op("arith.addi", bits, 0x8000), rounded)
    else:
        rounded = op("arith.addi", rounded, op("arith.andi", op("arith.shrui", bits, 16), 1))
    if not tame:  # rounding could carry a NaN into the sign, so set all its bits instead
        nan = builder.compare(CmpFPredicate.UNO, value, value)
        if masks:
            rounded = op("arith.select", nan, 0x7FFF0000, rounded)
        else:
            rounded = op("arith.ori", rounded, op("arith.extsi", nan, dtype=DType.I32))
    return op("arith.bitcast", op("arith.andi", rounded, -(2**16)), dtype=DType.F32)


def is_tame(node: Scalar, depth: int = 4) -> bool:
    """Whether any NaN that it gives fits in a bf16, as those of arithmetic on bf16s do."""
    if node.op in ("add", "sub", "mul", "div", "neg", "abs"):
        return depth > 0 and all(is_tame(arg, depth - 1) for arg in node.args)
    source = node.detail.tensor.dtype if node.op == "read" else node.detail
    return not math.isnan(source) if node.op == "const" else source is DType.BF16
