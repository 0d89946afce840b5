"""Finds the cube kernels of format 1 that can overrun L0B. This needs no MLIR."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from npucc.dialects.ascend.cube import may_overrun_l0b

OVERRUNS_L0B = "overruns_l0b"
"""The property of such a kernel. The simulator repairs it, and a card refuses it."""


def mark_overruns(plan: dict[str, Any], entries: Mapping[str, np.ndarray]) -> None:
    for number, kernel in enumerate(plan["kernels"]):
        if _overruns_l0b(plan, number, entries):
            kernel["properties"][OVERRUNS_L0B] = True


def _overruns_l0b(plan: dict[str, Any], number: int, entries: Mapping[str, np.ndarray]) -> bool:
    """Whether a kernel predates the rule on L0B, and has a tile that can break it."""
    files, facts = (plan["kernels"][number][field] for field in ("files", "properties"))
    if "revision" in facts or "hivm.mlir" not in files:
        return False
    if b"b_transpose" not in entries[files["hivm.mlir"]].tobytes():
        return False
    operand = next(each["operands"][0] for each in plan["launches"] if each["kernel"] == number)
    _, columns, depth = facts["tile_sizes"]
    element_bytes = 4 if plan["buffers"][operand]["dtype"] == "float32" else 2
    return may_overrun_l0b(columns, depth * element_bytes)
