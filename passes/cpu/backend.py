"""The CPU back end: vector loops, compiled by the LLVM inside the MLIR bindings."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager

from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, product, total
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tile import TileKernel
from npucc.passes.analysis.cost import point_cost
from npucc.passes.backend import ENTRY, Backend, KernelCode, Room
from npucc.passes.base import Pass
from npucc.passes.cpu.dispatch import SLICES, Callee, emit_dispatch
from npucc.passes.cpu.products.copy_operands import CopyOperands
from npucc.passes.cpu.products.flip_signs import FlipSigns
from npucc.passes.cpu.products.mark_short_weights import MarkShortWeights
from npucc.passes.cpu.products.matching import features_used
from npucc.passes.cpu.products.pack_panels import PackPanels
from npucc.passes.cpu.products.pack_weights import PackWeights
from npucc.passes.cpu.products.sink_epilogues import SinkEpilogues
from npucc.passes.cpu.products.stagger_steps import StaggerSteps
from npucc.passes.cpu.products.transpose_filters import TransposeFilters
from npucc.passes.cpu.products.winograd import Winograd
from npucc.passes.cpu.sorting.pack_sorts import PackSorts
from npucc.passes.cpu.sorting.share_sorts import ShareSorts
from npucc.passes.cpu.split_spans import SplitSpans
from npucc.passes.cpu.stage_outputs import StageOutputs
from npucc.passes.cpu.turn_lookups import TurnLookups
from npucc.passes.cpu.vectorize import emit_function, scratch_offsets
from npucc.passes.graph.fold_rescaling import FoldRescaling
from npucc.passes.runner import dump
from npucc.passes.schedule.bundles import BundleLimits
from npucc.passes.schedule.double_scans import DoubleScans

_POINTS_PER_CYCLE = 16  # for each instruction: two vector pipes of eight lanes
_TO_LLVM = """builtin.module(
    convert-scf-to-cf, convert-vector-to-llvm, convert-math-to-llvm, convert-arith-to-llvm,
    convert-cf-to-llvm, convert-ub-to-llvm, reconcile-unrealized-casts)"""


class CpuBackend(Backend):
    name = "cpu"
    # A launch costs so little that a few are worth their own rows in a profile.
    bundle_limits = BundleLimits(least=4, most=256)

    def before_fusion(self, target: Target, weights: tuple[int, ...]) -> list[Pass]:
        return [
            TurnLookups(target),
            ShareSorts(target, weights),
            FoldRescaling(),
            FlipSigns(target),
            MarkShortWeights(target),
            CopyOperands(target),
            Winograd(target, weights),
            TransposeFilters(),
            PackWeights(target, weights),
        ]

    def after_tiling(self, target: Target) -> list[Pass]:
        return [
            StaggerSteps(target),
            PackPanels(target),
            SinkEpilogues(),
            PackSorts(target),
            DoubleScans(),
            SplitSpans(),
            StageOutputs(target),
        ]

    def lower(self, kernel: TileKernel, target: Target, room: Room) -> ir.Module:
        module = ir.Module.create()
        emit_function(module, kernel, target)
        dump(module, "vectorize")
        return module

    def assemble(
        self, module: ir.Module, tiled: TileKernel, kernel: Graph, target: Target
    ) -> KernelCode:
        properties = {
            "tile_sizes": list(kernel.stages[0].tiles[: kernel.shared]),
            "tiles": product(tiled.grid),
            "scratch_bytes": scratch_offsets(tiled)[-1],
            "work": _work(kernel),
            "messages": list(tiled.messages),
        }
        return KernelCode(
            {"kernel.o": _object_code(module)}, properties, features_used(tiled, target)
        )

    def bundle(
        self, codes: Sequence[KernelCode], arguments: Sequence[Sequence[int]], target: Target
    ) -> KernelCode:
        """Each distinct kernel keeps its object file, which is named for the symbol that it is."""
        objects = dict.fromkeys(code.files["kernel.o"] for code in codes)
        symbols = {data: f"member_{number}" for number, data in enumerate(objects)}
        callees = [
            Callee(symbols[code.files["kernel.o"]], code.properties["tiles"], positions)
            for code, positions in zip(codes, arguments, strict=True)
        ]
        module = ir.Module.create()
        emit_dispatch(module, ENTRY, callees, target)
        dump(module, "bundle")
        properties = {
            "tiles": SLICES,
            "scratch_bytes": _enough_for([code.properties["scratch_bytes"] for code in codes]),
            "work": total(code.properties["work"] for code in codes),
            "messages": [],
        }
        files = {f"{symbol}.o": data for data, symbol in symbols.items()}
        features = tuple(dict.fromkeys(name for code in codes for name in code.features))
        return KernelCode(
            {"kernel.o": _object_code(module, symbols.values()), **files}, properties, features
        )


BACKEND = CpuBackend()


def _work(kernel: Graph) -> Index:
    """About how many cycles the kernel takes on one core."""
    compute = total(stage.volume * point_cost(stage) for stage in kernel.stages)
    stored = total(kernel.producers[tensor].stored_bytes for tensor in kernel.outputs)
    # With few rows, a product waits for its operands.
    products = (stage for stage in kernel.stages if stage.kind is Kind.CONTRACT)
    operands = {tensor for stage in products for tensor in stage.operands} & {*kernel.inputs}
    loaded = total(tensor.volume * tensor.dtype.bytes for tensor in operands)
    return (compute + stored + loaded) // _POINTS_PER_CYCLE


def _enough_for(lengths: Sequence[Index]) -> Index:
    """The longest, if that is known now."""
    static = max(length.constant or 0 for length in lengths)
    return total(length for length in dict.fromkeys(lengths) if length.constant is None) + static


def _object_code(module: ir.Module, imports: Iterable[str] = ()) -> bytes:
    lowering = PassManager.parse(_TO_LLVM)
    lowering.enable_verifier(False)
    lowering.run(module.operation)
    # Level 0 skips only the middle end: instruction selection and scheduling still optimize.
    engine = ExecutionEngine(module, opt_level=0, enable_pic=True)
    for symbol in imports:  # the engine links what it compiles, though nothing runs here
        engine.raw_register_runtime(symbol, ctypes.c_void_p(1))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.o")
        engine.dump_to_object_file(str(path))
        return path.read_bytes()
