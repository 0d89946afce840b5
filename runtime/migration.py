"""Brings the contents of an artifact of an earlier format up to the current one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from npucc.runtime.errors import ArtifactError

Entries = dict[str, np.ndarray]
Json = dict[str, Any]

_OVERRUN = "is from an earlier npucc, and may overrun the card's L0B buffer"


def migrate(version: int, manifest: Json, entries: Entries) -> None:
    """Change both in place. Fields that format 2 added have defaults that suit format 1."""
    if version == 1:
        plan = manifest["plan"]
        if plan["target"].startswith("ascend"):
            plan["spare_bytes"] = 32
        for number, kernel in enumerate(plan["kernels"]):
            if _overruns_l0b(plan, number, entries):
                source = kernel["files"]["ascend.mlir"]
                repaired = _with_whole_columns(entries[source].tobytes())
                entries[source] = np.frombuffer(repaired, np.uint8)
                kernel["properties"]["card_fault"] = _OVERRUN  # its HIVM and binary stay wrong


def _overruns_l0b(plan: Json, number: int, entries: Mapping[str, np.ndarray]) -> bool:
    """Whether an Ascend kernel predates the rule on L0B, and has a tile that can break it."""
    files, facts = (plan["kernels"][number][field] for field in ("files", "properties"))
    if "revision" in facts or "hivm.mlir" not in files:
        return False
    if b"b_transpose" not in entries[files["hivm.mlir"]].tobytes():
        return False
    from npucc.dialects.ascend.cube import may_overrun_l0b

    operand = next(each["operands"][0] for each in plan["launches"] if each["kernel"] == number)
    _, columns, depth = facts["tile_sizes"]
    element_bytes = 4 if plan["buffers"][operand]["dtype"] == "float32" else 2
    return may_overrun_l0b(columns, depth * element_bytes)


def _with_whole_columns(source: bytes) -> bytes:
    """The kernel with each product over all of its right tile's columns, and the same lines."""
    try:
        from torch_mlir import ir

        from npucc.dialects.ascend.footprint import nested_ops
    except ModuleNotFoundError as error:
        raise ArtifactError(f"mending this format 1 artifact needs {error.name}") from error

    # The `ascend` dialect stays unloaded, since its verifier refuses the kernel as it is.
    with ir.Context(load_on_create_dialects=["arith"]) as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(source.decode())
        for op in list(nested_ops(module.body)):
            if op.name == "ascend.matmul":
                index, (columns, _) = ir.IndexType.get(), op.operands[1].type.shape
                op.operands[5] = ir.Operation.create(
                    "arith.constant",
                    [index],
                    attributes={"value": ir.IntegerAttr.get(index, columns)},
                    loc=op.location,
                    ip=ir.InsertionPoint(op),
                ).result
        return module.operation.get_asm(enable_debug_info=True).encode()
