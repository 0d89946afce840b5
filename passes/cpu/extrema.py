"""The maximum or minimum of several floats, for processors whose own instruction drops NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from torch_mlir.dialects.arith import CmpFPredicate

from npucc.dialects.dtypes import DType
from npucc.passes.cpu.builder import LlvmBuilder, Value


def extreme(
    builder: LlvmBuilder, name: str, values: Sequence[Value], numbers: Sequence[Value], masks: bool
) -> Value:
    """`numbers` are known not to be NaN. With `masks`, a select costs nothing.

    One instruction keeps a NaN in its first operand, and one comparison finds a NaN in either of
    two others. So n values cost about 2n instructions, and an accumulator in first place is free.
    """
    beaten = CmpFPredicate.OLT if name == "max" else CmpFPredicate.OGT
    op = builder.elementwise

    def better(kept: Value, other: Value) -> Value:
        return op("arith.select", builder.compare(beaten, kept, other), other, kept)

    def best(group: Sequence[Value]) -> Value:
        half = len(group) // 2
        return better(best(group[:half]), best(group[half:])) if half else group[0]

    first, *others = values
    result = reduce(better, [first, *([best(others)] if others else []), *numbers])
    if not others:
        return result
    pairs = (others[n : n + 2] for n in range(0, len(others), 2))
    if masks:
        tests = (builder.compare(CmpFPredicate.ORD, pair[0], pair[-1]) for pair in pairs)
        assert first.dtype is not None
        nan = others[0] if len(others) == 1 else builder.constant(math.nan, first.dtype)
        return op("arith.select", reduce(partial(op, "arith.andi"), tests), result, nan)
    bits = DType.I64 if first.dtype is DType.F64 else DType.I32
    result = op("arith.bitcast", result, dtype=bits)
    for pair in pairs:
        found = builder.compare(CmpFPredicate.UNO, pair[0], pair[-1])
        result = op("arith.ori", result, op("arith.extsi", found, dtype=bits))  # which is a NaN
    return op("arith.bitcast", result, dtype=first.dtype)
