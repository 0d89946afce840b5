"""Compiles one kernel to an object file, with the LLVM inside the MLIR bindings."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager

from npucc.dialects.context import context
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, product
from npucc.dialects.targets import Target
from npucc.dialects.tile import TileKernel
from npucc.passes.cpu.vectorize import emit_function, messages, scratch_offsets
from npucc.passes.pipeline import kernel_passes, once_per_kernel, schedule_passes
from npucc.passes.runner import as_unit, dump, run_passes

ENTRY = "npucc_kernel"
_TO_LLVM = """builtin.module(
    convert-scf-to-cf, convert-vector-to-llvm, convert-math-to-llvm, convert-arith-to-llvm,
    convert-cf-to-llvm, convert-ub-to-llvm, reconcile-unrealized-casts)"""


@dataclass(frozen=True)
class NativeKernel:
    """`code` exports `ENTRY`, the function that `Vectorize` describes."""

    code: bytes
    tiles: Index
    scratch_bytes: Index
    messages: tuple[str, ...]
    tile_sizes: tuple[int, ...]


@once_per_kernel
def compile_kernel(kernel: Graph, target: Target) -> NativeKernel:
    with context():
        scheduled = as_unit(run_passes(replace(kernel, name=ENTRY), schedule_passes(target)))
        tiled = as_unit(run_passes(scheduled, kernel_passes(target)))
        assert isinstance(scheduled, Graph) and isinstance(tiled, TileKernel)
        module = ir.Module.create()
        emit_function(module, tiled, target)
        dump(module, "vectorize")
        code = _object_code(module)
    sizes = scheduled.stages[0].tiles[: scheduled.shared]
    return NativeKernel(
        code, product(tiled.grid), scratch_offsets(tiled)[-1], messages(tiled), sizes
    )


def _object_code(module: ir.Module) -> bytes:
    lowering = PassManager.parse(_TO_LLVM)
    lowering.enable_verifier(False)
    lowering.run(module.operation)
    # Level 0 skips only the middle end: instruction selection and scheduling still optimize.
    engine = ExecutionEngine(module, opt_level=0, enable_pic=True)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.o")
        engine.dump_to_object_file(str(path))
        return path.read_bytes()
