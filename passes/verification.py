"""Verifies the IR between two passes, in whichever form it has there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from weakref import WeakSet

from torch_mlir import ir

from npucc.dialects.control import ControlGraph, ControlOp, control_faults, nested
from npucc.dialects.graph import FusedGraph
from npucc.dialects.reader import Unit
from npucc.dialects.rules import stage_faults
from npucc.dialects.stage import Stage
from npucc.dialects.tensor import Tensor
from npucc.dialects.tile import TileKernel, TileOp

# Mirrors never change, and a pass leaves most of them as they are.
_valid: WeakSet[Stage | TileOp] = WeakSet()


def verify(program: ir.Module | Unit) -> None:
    """Mirrors meet the rules of their ops' verifiers without the cost of becoming MLIR."""
    if isinstance(program, ir.Module):
        program.operation.verify()
    elif fault := next(_faults(program), None):
        raise AssertionError(f"@{program.name} is invalid: {fault}")


def _faults(unit: Unit) -> Iterator[str]:
    if isinstance(unit, TileKernel):
        defined = {*unit.arguments, *unit.scratch}
        for op in unit.ops:
            yield from _undefined((op.result, *op.operands), defined)
            yield from _broken_rules(op)
        return
    defined = set(unit.inputs)
    if isinstance(unit, FusedGraph):
        defined.update(unit.unwritten)
        for launch in unit.launches:
            yield from _undefined(launch.operands, defined)
            defined.update(launch.results)
        for kernel in unit.kernels:
            yield from _faults(kernel)
    else:
        if isinstance(unit, ControlGraph):
            yield from control_faults(unit.steps, unit.outputs)
        for stage in nested(unit.steps) if isinstance(unit, ControlGraph) else unit.stages:
            if isinstance(stage, ControlOp):
                defined.update(stage.results, stage.carried or ())
                continue
            yield from _undefined(stage.operands, defined)
            yield from _broken_rules(stage)
            defined.add(stage.result)
    yield from _undefined(unit.outputs, defined)


def _undefined(used: Iterable[Tensor], defined: set[Tensor]) -> Iterator[str]:
    return (f"{tensor} is used before it is defined" for tensor in used if tensor not in defined)


def _broken_rules(stage: Stage | TileOp) -> Iterator[str]:
    if stage not in _valid:
        yield from (f"'{stage.kind.value}' op {fault}" for fault in stage_faults(stage))
        _valid.add(stage)  # reached only if no fault was taken
