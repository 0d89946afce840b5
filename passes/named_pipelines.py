"""A compile as far as some level, as one pass for `npucc-opt`. Each calls what a compile calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch_mlir import ir

from npucc.dialects.graph import FusedGraph, Graph
from npucc.dialects.reader import Unit, read_module
from npucc.dialects.targets import Target
from npucc.dialects.tile import TileKernel
from npucc.dialects.writer import replace_body
from npucc.passes.base import Pass
from npucc.passes.levels import GRAPH, KERNELS, TORCH, levels_of
from npucc.passes.lowering.torch_to_npu import TorchToNpu
from npucc.passes.pipeline import fusion_passes, graph_passes, lower_kernel
from npucc.passes.runner import as_unit, run_passes


@dataclass(frozen=True)
class CompileToKernels(Pass):
    """Lowers, optimizes and fuses, as a compile does."""

    target: Target
    takes = (TORCH, GRAPH)

    def run(self, module: ir.Module) -> None:
        replace_body(module, *_fused(module, self.target))


@dataclass(frozen=True)
class CompileToTiles(Pass):
    """Goes on to each tile kernel that a compile gives the target's back end."""

    target: Target
    takes = (TORCH, GRAPH, KERNELS)

    def run(self, module: ir.Module) -> None:
        replace_body(module, *(tiled for tiled, _ in _lowered(module, self.target)))


@dataclass(frozen=True)
class CompileToTarget(Pass):
    """Goes on to each kernel in the back end's own ops, which a compile then assembles."""

    target: Target
    takes = (TORCH, GRAPH, KERNELS)

    def run(self, module: ir.Module) -> None:
        kernels = list(_lowered(module, self.target))
        replace_body(module)
        for name in list(module.operation.attributes):
            del module.operation.attributes[name]
        for tiled, lowered in kernels:
            for name in lowered.operation.attributes:
                module.operation.attributes[name] = lowered.operation.attributes[name]
            for function in list(lowered.body):
                ir.SymbolTable.set_symbol_name(function, tiled.name)
                module.body.append(function)


def _fused(module: ir.Module, target: Target) -> list[Unit]:
    if TORCH in levels_of(module):
        run_passes(module, [TorchToNpu()])
    passes = [*graph_passes(target), *fusion_passes(target)]
    return [
        as_unit(run_passes(unit, passes)) if GRAPH in levels_of(unit) else unit
        for unit in read_module(module)
    ]


def _lowered(module: ir.Module, target: Target) -> Iterator[tuple[TileKernel, ir.Module]]:
    """A compile gives all kernels one name. Here they share a module, so each keeps its own."""
    for unit in _fused(module, target):
        for kernel in unit.kernels if isinstance(unit, FusedGraph) else [unit]:
            assert isinstance(kernel, Graph)
            lowered, tiled, _ = lower_kernel(kernel, target)
            yield replace(tiled, name=kernel.name), lowered
