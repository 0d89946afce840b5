"""Runs passes, dumps the IR after each, and says how to reproduce one that fails."""

from __future__ import annotations

import itertools
import os
import shlex
import tempfile
from collections.abc import Iterable
from pathlib import Path

from torch_mlir import ir

from npucc.dialects.context import context
from npucc.dialects.reader import Unit, read_module
from npucc.dialects.writer import to_module
from npucc.passes.base import Pass, UnitPass
from npucc.passes.levels import TORCH, levels_of
from npucc.passes.verification import verify

DUMP_VARIABLE = "NPUCC_DUMP"
"""Names a directory that receives the verified IR after each pass."""

VERIFY_VARIABLE = "NPUCC_VERIFY"
"""If it is set, each pass's level is checked and its result is verified."""

_dump_numbers = itertools.count()


def run_passes(program: ir.Module | Unit, passes: Iterable[Pass]) -> ir.Module | Unit:
    """Run `passes` on a module or on the mirror of its one function, converting only as needed."""
    verifies = bool(os.environ.get(VERIFY_VARIABLE))
    with context():
        if os.environ.get(DUMP_VARIABLE) and TORCH in levels_of(program):
            dump(program, "torch")
        for step in passes:
            try:
                if verifies:
                    step.check_level(program)
                if isinstance(step, UnitPass):
                    (result,) = step.apply(as_unit(program))
                else:
                    result = program = as_module(program)
                    step.run(program)
                if verifies:
                    verify(result)
            except (ArithmeticError, AssertionError, LookupError, TypeError) as error:
                error.add_note(f"To reproduce: {_reproducer(program, step)}")
                raise
            program = result
            dump(program, step.name())
        return program


def as_unit(program: ir.Module | Unit) -> Unit:
    if not isinstance(program, ir.Module):
        return program
    (unit,) = read_module(program)
    return unit


def as_module(program: ir.Module | Unit) -> ir.Module:
    return program if isinstance(program, ir.Module) else to_module(program)


def as_text(module: ir.Module, locations: bool = False) -> str:
    """With each affine map where it is used, and not in a numbered list at the top."""
    return str(module.operation.get_asm(use_local_scope=True, enable_debug_info=locations))


def dump(program: ir.Module | Unit, label: str) -> None:
    if directory := os.environ.get(DUMP_VARIABLE):
        module = as_module(program)
        module.operation.verify()
        Path(directory).mkdir(parents=True, exist_ok=True)
        Path(directory, f"{next(_dump_numbers):04}-{label}.mlir").write_text(as_text(module))


def _reproducer(program: ir.Module | Unit, step: Pass) -> str:
    with tempfile.NamedTemporaryFile("w", prefix="npucc-", suffix=".mlir", delete=False) as file:
        file.write(as_text(as_module(program)))
    return shlex.join(["npucc-opt", file.name, step.flag()])
