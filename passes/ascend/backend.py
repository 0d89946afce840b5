"""The Ascend back end: ops of the `ascend` dialect for the simulator, and HIVM for a card."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from npucc.dialects.ascend.chip import MemorySpace
from npucc.dialects.ascend.footprint import footprint
from npucc.dialects.ascend.ops import ascend_context
from npucc.dialects.graph import Graph
from npucc.dialects.targets import Target
from npucc.dialects.tile import TileKernel
from npucc.passes.ascend.bounds import static
from npucc.passes.ascend.bundling import joined
from npucc.passes.ascend.bytes_as_floats import BytesAsFloats
from npucc.passes.ascend.double_buffer import DoubleBuffer
from npucc.passes.ascend.emit_hivm import EmitHivm
from npucc.passes.ascend.hand_on_epilogues import HandOnEpilogues
from npucc.passes.ascend.insert_dma import InsertDma
from npucc.passes.ascend.invert_scatters import InvertScatters
from npucc.passes.ascend.keep_results import KeepResults
from npucc.passes.ascend.legalize import WORKSPACES, Legalize
from npucc.passes.ascend.load_ahead import LoadAhead
from npucc.passes.ascend.load_matrices import LoadMatrices
from npucc.passes.ascend.prepare_contracts import PrepareContracts
from npucc.passes.ascend.reuse_buffers import ReuseBuffers
from npucc.passes.ascend.reuse_values import ReuseValues
from npucc.passes.ascend.select_instructions import SelectInstructions
from npucc.passes.ascend.share_taps import ShareTaps
from npucc.passes.ascend.split_cores import SplitCores
from npucc.passes.ascend.spread_operands import SpreadOperands
from npucc.passes.backend import ENTRY, Backend, KernelCode, Room
from npucc.passes.base import Pass
from npucc.passes.graph.fold_rescaling import FoldRescaling
from npucc.passes.graph.merge_products import MergeProducts
from npucc.passes.graph.split_sorts import SplitSorts
from npucc.passes.runner import as_unit, dump, run_passes
from npucc.passes.schedule.bundles import BundleLimits
from npucc.passes.schedule.double_scans import DoubleScans
from npucc.passes.schedule.footprint import Overflow
from npucc.passes.schedule.strips import thinner


class AscendBackend(Backend):
    name = "ascend910b"
    packager = "npucc.runtime.ascend.device_build:with_binaries"
    # The time that Huawei's compiler takes grows faster than the square of a function's length.
    bundle_limits = BundleLimits(most=32, instructions=1000)

    def before_fusion(self, target: Target, weights: tuple[int, ...]) -> list[Pass]:
        return [
            *(InvertScatters(), SplitSorts(target), SpreadOperands(), FoldRescaling()),
            *(MergeProducts(target, weights), PrepareContracts(target, weights)),
            HandOnEpilogues(target),
        ]

    def after_tiling(self, target: Target) -> list[Pass]:
        return [LoadMatrices(target), DoubleScans(extremes=True)]

    def lower(self, kernel: TileKernel, target: Target, room: Room) -> ir.Module:
        """Thinner strips cost less than the smaller tile that the scheduler would offer."""
        try:
            return self._lowered(kernel, target, room)
        except Overflow as overflow:
            if overflow.memory != MemorySpace.UNIFIED or thinner(kernel.strip) == kernel.strip:
                raise
        return self._lowered(replace(kernel, strip=thinner(kernel.strip)), target, room)

    def _lowered(self, kernel: TileKernel, target: Target, room: Room) -> ir.Module:
        planned = target.set(scratchpad_bytes=room.nbytes)
        staging = [
            KeepResults(planned),
            SplitCores(target),
            BytesAsFloats(),
            ShareTaps(),
            SelectInstructions(),
            InsertDma(target, room.keeps_rows),
        ]
        with ascend_context():
            staged, module = as_unit(run_passes(kernel, staging)), ir.Module.create()
            assert isinstance(staged, TileKernel)
            Legalize(target).add(module, staged)
            dump(module, Legalize.name())
            run_passes(
                module, [ReuseValues(planned), LoadAhead(), DoubleBuffer(target), ReuseBuffers()]
            )
        for space, nbytes in _footprint(module).items():
            if nbytes > target.memory(space).capacity:
                raise Overflow(space, nbytes)
        return module

    def assemble(
        self, module: ir.Module, tiled: TileKernel, kernel: Graph, target: Target
    ) -> KernelCode:
        largest = max((tuple(map(static, op.extents)) for op in tiled.ops), key=math.prod)
        return _assembled(module, target, tile_sizes=list(largest))

    def bundle(
        self, codes: Sequence[KernelCode], arguments: Sequence[Sequence[int]], target: Target
    ) -> KernelCode:
        with ascend_context():
            sources = [code.files["ascend.mlir"].decode() for code in codes]
            modules = {source: ir.Module.parse(source) for source in dict.fromkeys(sources)}
            functions = [modules[source].body.operations[0] for source in sources]
            module = joined(ENTRY, functions, arguments, target.kind("vector").count)
            dump(module, "bundle")
            return _assembled(module, target)


BACKEND = AscendBackend()


def _assembled(module: ir.Module, target: Target, **facts: Any) -> KernelCode:
    attributes = module.body.operations[0].attributes
    properties = {
        "entry": attributes["sym_name"].value,
        "chip": target.chip,
        "megahertz": target.megahertz,
        "core_type": attributes["ascend.core_type"].value,
        "cores": attributes["ascend.cores"].value,
        "size_arguments": [each.value for each in attributes["ascend.size_arguments"]],
        "messages": [each.value for each in attributes["ascend.messages"]],
        "workspaces": [each.value for each in attributes.get(WORKSPACES, ())],
        **facts,
        "scratch_bytes": _footprint(module).total(),
    }
    files = {"ascend.mlir": str(module).encode()}
    run_passes(module, [EmitHivm()])
    return KernelCode(files | {"hivm.mlir": str(module).encode()}, properties)


def _footprint(module: ir.Module) -> Counter[MemorySpace]:
    return footprint(module.body.operations[0].regions[0].blocks[0])
