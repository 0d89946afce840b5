"""Compiles one kernel for an Ascend, with smaller tiles until it fits the unified buffer."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from npucc.dialects.ascend.chip import Space
from npucc.dialects.ascend.footprint import footprint
from npucc.dialects.ascend.ops import ascend_context
from npucc.dialects.graph import Graph
from npucc.dialects.targets import Target
from npucc.dialects.tile import TileKernel
from npucc.passes.ascend import cube
from npucc.passes.ascend.bounds import static
from npucc.passes.ascend.double_buffer import DoubleBuffer
from npucc.passes.ascend.emit_hivm import EmitHivm
from npucc.passes.ascend.insert_dma import InsertDma
from npucc.passes.ascend.keep_results import KeepResults
from npucc.passes.ascend.legalize import Legalize
from npucc.passes.ascend.reuse_buffers import ReuseBuffers
from npucc.passes.ascend.select_instructions import SelectInstructions
from npucc.passes.ascend.steps import is_load
from npucc.passes.ascend.stream_ops import StreamOps
from npucc.passes.pipeline import kernel_passes, once_per_kernel, schedule_passes
from npucc.passes.runner import as_unit, run_passes
from npucc.runtime.errors import CompileError

ENTRY = "npucc_kernel"

REVISION = 2
"""Tells the runtime that a kernel keeps the rule on L0B. Those with no revision predate it."""

_SMALLEST_BUDGET = 16


@dataclass(frozen=True)
class AscendKernel:
    """The legalized IR and its HIVM, and what a launch needs to know."""

    files: dict[str, bytes]
    properties: dict[str, Any]


@once_per_kernel
def compile_kernel(kernel: Graph, target: Target) -> AscendKernel:
    tile_sizes: tuple[int, ...]
    with ascend_context():
        unnamed = replace(kernel, name=ENTRY)
        if cube.is_matrix_product(kernel):
            module, tile_sizes = _legalized(unnamed, target), cube.tile_sizes(kernel, target)
        else:
            module, tile_sizes = _fitted(unnamed, target, kernel.name)
        attributes = module.body.operations[0].attributes
        properties = {
            "entry": ENTRY,
            "revision": REVISION,
            "chip": target.chip,
            "megahertz": target.megahertz,
            "core_type": attributes["ascend.core_type"].value,
            "cores": attributes["ascend.cores"].value,
            "size_arguments": [each.value for each in attributes["ascend.size_arguments"]],
            "messages": [each.value for each in attributes["ascend.messages"]],
            "tile_sizes": list(tile_sizes),
            "scratch_bytes": _footprint(module).total(),
        }
        files = {"ascend.mlir": str(module).encode()}
        run_passes(module, [EmitHivm()])
        return AscendKernel(files | {"hivm.mlir": str(module).encode()}, properties)


def _footprint(module: ir.Module) -> Counter[Space]:
    return footprint(module.body.operations[0].regions[0].blocks[0])


def _legalized(kernel: Graph | TileKernel, target: Target) -> ir.Module:
    module = ir.Module.create()
    Legalize(target).add(module, kernel)
    run_passes(module, [DoubleBuffer(), ReuseBuffers()])
    return module


def _fitted(kernel: Graph, target: Target, name: str) -> tuple[ir.Module, tuple[int, ...]]:
    """The scheduler only estimates what legalization needs, so tell it of less until all fits.

    Keeping rows resident is worth small tiles, but not tiny ones.
    """
    capacity = target.scratchpad_bytes
    for resident, smallest in ((True, capacity // 32), (False, _SMALLEST_BUDGET)):
        budget, before = capacity, math.inf
        while budget >= smallest:
            smaller = replace(target, scratchpad_bytes=budget)
            tiled = _tiled(kernel, smaller, most_points=capacity if resident else budget // 16)
            staging = [
                StreamOps(target, budget),
                KeepResults(smaller),
                SelectInstructions(),
                InsertDma(target, resident),
            ]
            staged = as_unit(run_passes(tiled, staging))
            assert isinstance(staged, TileKernel)
            module = _legalized(staged, target)
            if (needed := _footprint(module)[Space.UNIFIED]) <= capacity:
                return module, _largest_tile(staged)
            factor = min(0.75, math.sqrt(capacity / needed)) if needed < before else 0.5
            budget, before = int(budget * factor), needed
    raise CompileError(
        f"kernel {name} needs {needed} bytes of scratchpad with its smallest tiles, "
        f"and the target has {capacity}"
    )


def _tiled(kernel: Graph, target: Target, most_points: int) -> TileKernel:
    """The scheduler keeps whole bursts on some axes. As a last resort, cut those too."""
    scheduled = as_unit(run_passes(kernel, schedule_passes(target)))
    assert isinstance(scheduled, Graph)
    sizes = list(scheduled.stages[0].tiles[: scheduled.shared])
    while math.prod(sizes) > most_points:
        sizes[sizes.index(max(sizes))] //= 2
    stages = (replace(s, tiles=(*sizes, *s.tiles[len(sizes) :])) for s in scheduled.stages)
    tiled = as_unit(run_passes(scheduled.with_stages(stages), kernel_passes(target)))
    assert isinstance(tiled, TileKernel)
    return tiled


def _largest_tile(kernel: TileKernel) -> tuple[int, ...]:
    computed = (op for op in kernel.ops if not is_load(op))
    return max((tuple(map(static, op.extents)) for op in computed), key=math.prod)
