"""What each op does to memory, so that MLIR's own passes know what they may merge or drop.

An op that is not listed, such as `npu.position` or a kernel, has unknown effects and always stays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch_mlir import ir

from npucc.dialects import npu, npu_tile

OpEffects = Iterator[tuple[ir.MemoryEffect, "ir.OpOperand | ir.OpResult | None"]]
"""Each effect and what it is on; None is any memory."""


def _none(op: ir.Operation) -> OpEffects:
    yield from ()


def _of_check(op: ir.Operation) -> OpEffects:
    yield ir.MemoryEffect.Write, None  # the kernel's status


def _of_read(op: ir.Operation) -> OpEffects:
    """A tensor is a value, but a buffer is memory."""
    if not isinstance(op.operands[0].type, ir.RankedTensorType):
        yield ir.MemoryEffect.Read, op.op_operands[0]


def _of_stage(op: ir.Operation) -> OpEffects:
    """One that is returned, or that another is tied to, has memory of its own and never merges."""
    for tied in op.op_operands:
        yield ir.MemoryEffect.Write, tied
    if any(inner.name == "npu.check" for inner in op.regions[0].blocks[0]):
        yield from _of_check(op)
    if any(use.owner.operation.name != "npu.read" for use in op.result.uses):
        yield ir.MemoryEffect.Allocate, op.result


def _of_alloc(op: ir.Operation) -> OpEffects:
    yield ir.MemoryEffect.Allocate, op.result


def _of_tile_op(op: ir.Operation) -> OpEffects:
    yield ir.MemoryEffect.Read, None
    yield ir.MemoryEffect.Write, op.op_operands[0]
    yield from _of_loop(op)


def _of_loop(op: ir.Operation) -> OpEffects:
    """Those of what it holds."""
    for inner in (view.operation for view in op.regions[0].blocks[0]):
        if inner.name in _EFFECTS and inner.name != "npu_tile.alloc":
            yield from ((effect, None) for effect, _ in _EFFECTS[inner.name](inner))


_OPS: dict[Callable[[ir.Operation], OpEffects], list[Any]] = {
    _none: [
        npu.View,
        npu.Part,
        npu.IndexValue,
        npu.Holds,
        npu.Masked,
        npu.Usually,
        npu.Narrow,
        npu.Yield,
    ],
    _of_check: [npu.Check],
    _of_read: [npu.Read],
    _of_stage: npu.StageOp.__subclasses__(),
    _of_alloc: [npu.Empty, npu_tile.Alloc],
    _of_tile_op: npu_tile.ComputeOp.__subclasses__(),
    _of_loop: [npu_tile.Loop],
}
_EFFECTS = {op.OPERATION_NAME: effects for effects, ops in _OPS.items() for op in ops}


class _Interface(ir.MemoryEffectsOpInterface):
    @staticmethod
    def get_effects(op: ir.OpView, effects: ir.MemoryEffectInstancesList) -> None:
        for effect, target in _EFFECTS[op.operation.name](op.operation):
            effects.append(effect, target)


def declare_effects() -> None:
    """In the current context, whose dialects are loaded."""
    for name in _EFFECTS:
        _Interface.attach(name)
