"""The order in which passes run, from a lowered graph to each kernel's bytes."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from torch_mlir import ir

from npucc.dialects.context import context
from npucc.dialects.graph import Graph
from npucc.dialects.targets import Target
from npucc.dialects.tile import TileKernel
from npucc.passes.backend import ENTRY, KernelCode, Room, backend_of
from npucc.passes.base import Pass
from npucc.passes.graph.assign_layouts import AssignLayouts
from npucc.passes.graph.bound_masks import BoundMasks
from npucc.passes.graph.defer_scales import DeferScales
from npucc.passes.graph.factor_scales import FactorScales
from npucc.passes.graph.find_updates import FindUpdates
from npucc.passes.graph.fold_positions import FoldPositions
from npucc.passes.graph.forward_copies import ForwardCopies
from npucc.passes.graph.fuse import Fuse
from npucc.passes.graph.inline_maps import InlineMaps
from npucc.passes.graph.keep_levels import KeepLevels
from npucc.passes.graph.orient_contracts import OrientContracts
from npucc.passes.graph.simplify import Simplify
from npucc.passes.graph.sink_lookups import SinkLookups
from npucc.passes.graph.split_axes import SplitAxes
from npucc.passes.graph.split_keys import SplitKeys
from npucc.passes.graph.split_reductions import SplitReductions
from npucc.passes.graph.store_operands import StoreOperands
from npucc.passes.graph.trim_stages import TrimStages
from npucc.passes.graph.unroll_windows import UnrollWindows
from npucc.passes.math.expand_math import ExpandMath
from npucc.passes.memory.tie_results import TieResults
from npucc.passes.runner import as_unit, run_passes
from npucc.passes.schedule.footprint import Overflow
from npucc.passes.schedule.loops import loop_passes
from npucc.passes.schedule.schedule import Schedule
from npucc.passes.schedule.strips import strips_of
from npucc.passes.schedule.tile import Tile
from npucc.runtime.errors import CompileError

_REMEMBERED_KERNELS = 512
_SMALLEST_ROOM = 16


class KernelTooLarge(CompileError):
    """A kernel overfills a memory even with its smallest tiles."""

    kernel: Graph


def graph_passes(target: Target, weights: tuple[int, ...] = ()) -> list[Pass]:
    """From freshly lowered stages to few, large ones that all have layouts.

    `weights` are the positions of the inputs that are known at compile time.
    """
    unrolling = UnrollWindows(target.core.window_taps, in_registers=target.core.registers > 0)
    inlining: list[Pass] = [unrolling, InlineMaps(weights, unrolling.in_registers)]
    return [
        *(FindUpdates(), TrimStages(weights), Simplify(), FactorScales(target)),
        *(KeepLevels(target, weights), SinkLookups(weights)),
        *(*inlining, SplitAxes(), DeferScales(), ForwardCopies(), FoldPositions()),
        *(BoundMasks(), SplitKeys(target), StoreOperands(target), OrientContracts(target, weights)),
        *(AssignLayouts(), SplitReductions(target), Simplify(), *inlining),
        *backend_of(target).before_fusion(target, weights),
    ]


def fusion_passes(target: Target, apart: tuple[str, ...] = ()) -> list[Pass]:
    return [TieResults(target), Fuse(target, apart)]


def tile_passes(target: Target, part: tuple[int, ...], strip: tuple[int, ...]) -> list[Pass]:
    """From a scheduled kernel to a tile kernel in the math that the target has."""
    return [Tile(part, strip), *backend_of(target).after_tiling(target), ExpandMath(target)]


def lower_kernel(kernel: Graph, target: Target) -> tuple[ir.Module, TileKernel, Graph]:
    """The kernel in its back end's ops, and the tiled and the scheduled forms that led there.

    The scheduler's footprint is an estimate and the back end's is exact, so an overflow sends the
    scheduler back with less room. Keeping rows resident is worth small tiles, but not tiny ones.
    """
    capacity = target.scratchpad.capacity
    entry = replace(kernel, name=ENTRY)
    for keeps_rows, least in ((True, capacity // 32), (False, min(capacity, _SMALLEST_ROOM))):
        nbytes, needed = capacity, math.inf
        while nbytes >= max(1, least):
            planned = target if nbytes == capacity else target.set(scratchpad_bytes=nbytes)
            schedule = Schedule(planned, most_points=0 if keeps_rows else max(1, nbytes // 16))
            scheduled = as_unit(run_passes(entry, [*loop_passes(planned), schedule]))
            assert isinstance(scheduled, Graph)
            tiling = tile_passes(target, *strips_of(scheduled, planned))
            tiled = as_unit(run_passes(scheduled, tiling))
            assert isinstance(tiled, TileKernel)
            try:
                module = backend_of(target).lower(tiled, target, Room(nbytes, keeps_rows))
                return module, tiled, scheduled
            except Overflow as overflow:
                full = target.memory(overflow.memory)
                helped, needed = overflow.nbytes < needed, overflow.nbytes
                nbytes = int(
                    nbytes * (min(0.75, math.sqrt(full.capacity / needed)) if helped else 0.5)
                )
    memory = "scratchpad" if full == target.scratchpad else full.name
    error = KernelTooLarge(
        f"kernel {kernel.name} needs {needed} bytes of {memory} with its smallest tiles, "
        f"and the target has {full.capacity}"
    )
    error.kernel = kernel
    raise error


def compile_kernel(kernel: Graph, target: Target) -> KernelCode:
    """Identical kernels are compiled once, whatever they are called."""
    if not (known := _binaries(kernel.fingerprint, target)):
        with context():
            known.append(backend_of(target).assemble(*lower_kernel(kernel, target), target))
    return known[0]


@lru_cache(_REMEMBERED_KERNELS)
def _binaries(fingerprint: Hashable, target: Target) -> list[KernelCode]:
    """A place for the result, whose key does not keep the kernel's much larger IR alive."""
    return []
