"""The maximum or minimum of several floats, for processors whose own instruction drops NaN."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from torch_mlir.dialects.arith import CmpFPredicate

from npucc.dialects.dtypes import DType
from npucc.passes.cpu.builder import LlvmBuilder, Value


def extreme(
    builder: LlvmBuilder, op: str, values: Sequence[Value], numbers: Sequence[Value]
) -> Value:
    """`numbers` are known not to be NaN.

    One instruction keeps a NaN in its first operand, and one comparison finds a NaN in either of
    two others. So n values cost about 2n instructions, and an accumulator in first place is free.
    """
    beaten = CmpFPredicate.OLT if op == "max" else CmpFPredicate.OGT

    def better(kept: Value, other: Value) -> Value:
        return builder.elementwise(
            "arith.select", builder.compare(beaten, kept, other), other, kept
        )

    def best(group: Sequence[Value]) -> Value:
        half = len(group) // 2
        return better(best(group[:half]), best(group[half:])) if half else group[0]

    first, *others = values
    result = reduce(better, [first, *([best(others)] if others else []), *numbers])
    if not others:
        return result
    bits = DType.I64 if first.dtype is DType.F64 else DType.I32
    result = builder.elementwise("arith.bitcast", result, dtype=bits)
    for pair in (others[n : n + 2] for n in range(0, len(others), 2)):
        nan = builder.compare(CmpFPredicate.UNO, pair[0], pair[-1])
        ones = builder.elementwise("arith.extsi", nan, dtype=bits)  # which is a NaN
        result = builder.elementwise("arith.ori", result, ones)
    return builder.elementwise("arith.bitcast", result, dtype=first.dtype)
