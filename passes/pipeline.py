"""The order in which passes run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import TypeVar

from npucc.dialects.graph import Graph
from npucc.dialects.targets import Target
from npucc.passes.ascend.prepare_contracts import PrepareContracts
from npucc.passes.base import Pass
from npucc.passes.contract.copy_operands import CopyOperands
from npucc.passes.contract.orient_contracts import OrientContracts
from npucc.passes.contract.pack_panels import PackPanels
from npucc.passes.contract.pack_weights import PackWeights
from npucc.passes.contract.schedule_contracts import ScheduleContracts
from npucc.passes.contract.sink_epilogues import SinkEpilogues
from npucc.passes.contract.transpose_filters import TransposeFilters
from npucc.passes.graph.assign_layouts import AssignLayouts
from npucc.passes.graph.forward_copies import ForwardCopies
from npucc.passes.graph.fuse import Fuse
from npucc.passes.graph.inline_maps import InlineMaps
from npucc.passes.graph.simplify import Simplify
from npucc.passes.graph.split_axes import SplitAxes
from npucc.passes.graph.split_reductions import SplitReductions
from npucc.passes.graph.unroll_windows import UnrollWindows
from npucc.passes.kernel.merge_axes import MergeAxes
from npucc.passes.kernel.schedule import Schedule
from npucc.passes.kernel.tile import Tile
from npucc.passes.math.expand_math import ExpandMath

T = TypeVar("T")
_REMEMBERED_KERNELS = 512


def graph_passes(target: Target, weights: tuple[int, ...] = ()) -> list[Pass]:
    """From freshly lowered stages to few, large ones that all have layouts.

    `weights` are the positions of the inputs that are known at compile time.
    """
    reshape: list[Pass] = [Simplify(), UnrollWindows(), InlineMaps(), SplitAxes(), ForwardCopies()]
    split = [AssignLayouts(), SplitReductions(target), Simplify(), UnrollWindows(), InlineMaps()]
    if not target.fuses_contracts:
        return [*reshape, *split, PrepareContracts()]
    operands = [CopyOperands(), TransposeFilters(), PackWeights(target, weights)]
    return [*reshape, OrientContracts(target), *split, *operands]


def fusion_passes(target: Target) -> list[Pass]:
    return [Fuse(target)]


def schedule_passes(target: Target) -> list[Pass]:
    """From a kernel to the same kernel with tile sizes."""
    products = [ScheduleContracts(target)] if target.fuses_contracts else []
    return [MergeAxes(), *products, Schedule(target)]


def kernel_passes(target: Target) -> list[Pass]:
    """From a kernel, scheduled or not, to a tile kernel in the math that the target has."""
    packing = [PackPanels(target), SinkEpilogues()] if target.fuses_contracts else []
    return [*schedule_passes(target), Tile(), *packing, ExpandMath(target)]


def once_per_kernel(compile_: Callable[[Graph, Target], T]) -> Callable[[Graph, Target], T]:
    """Remember what `compile_` gave for identical kernels, but not the kernels, which are large."""

    @lru_cache(_REMEMBERED_KERNELS)
    def results(fingerprint: Hashable, target: Target) -> list[T]:
        return []

    @wraps(compile_)
    def remembered(kernel: Graph, target: Target) -> T:
        if not (found := results(kernel.fingerprint, target)):
            found.append(compile_(kernel, target))
        return found[0]

    return remembered
