"""What a back end is, and where one is found."""

from __future__ import annotations

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch_mlir import ir

import npucc.passes
from npucc.dialects.graph import Graph
from npucc.dialects.targets import TARGETS, Target, add_targets
from npucc.dialects.tile import TileKernel
from npucc.passes.base import Pass
from npucc.passes.schedule.bundles import BundleLimits

ENTRY = "npucc_kernel"
"""The name of every kernel's function."""


@dataclass(frozen=True)
class Room:
    """What the scheduler planned for, which is less than the target has after an `Overflow`."""

    nbytes: int
    """Of the scratchpad."""
    keeps_rows: bool = True
    """Whether what several loops read may stay in the scratchpad between them."""


@dataclass(frozen=True)
class KernelCode:
    """A kernel's files, and facts for its executor: JSON values, or an `Index` of the sizes."""

    files: Mapping[str, bytes]
    properties: Mapping[str, Any]
    features: tuple[str, ...] = ()
    """What it needs of its host beyond the target's own."""


class Backend(ABC):
    """Its targets, the passes that it adds at two points, and the steps from tiles to bytes."""

    name: str
    """The `backend` of its targets, and the name that its executor is registered under."""

    packager: str | None = None
    """The `"module:name"` of a function from plan to plan, for work that only a saved program
    needs. It is named, since plans belong to the runtime and passes do not import that."""

    bundle_limits = BundleLimits()
    """For one that has a `bundle` method."""

    @property
    def targets(self) -> Mapping[str, Target]:
        return {name: target for name, target in TARGETS.items() if target.backend == self.name}

    def before_fusion(self, target: Target, weights: tuple[int, ...]) -> list[Pass]:
        """Passes on the whole graph, once it has layouts. `weights` are its constant inputs."""
        return []

    def after_tiling(self, target: Target) -> list[Pass]:
        """Passes on a tile kernel, before its math is expanded."""
        return []

    @abstractmethod
    def lower(self, kernel: TileKernel, target: Target, room: Room) -> ir.Module:
        """The kernel in the back end's own ops. It raises `Overflow` to get smaller tiles."""

    @abstractmethod
    def assemble(
        self, module: ir.Module, tiled: TileKernel, kernel: Graph, target: Target
    ) -> KernelCode:
        """The bytes for what `lower` made of `tiled`, which is the scheduled `kernel`."""

    def bundle(
        self, codes: Sequence[KernelCode], arguments: Sequence[Sequence[int]], target: Target
    ) -> KernelCode:
        """One kernel that does the work of all these, in any order. None has a check or a product.

        `arguments` has the positions of each one's buffers among those of the whole.
        """
        raise NotImplementedError


_registered: dict[str, Backend] = {}


def register_backend(backend: Backend) -> None:
    """Make the targets of a back end from another package known by their names."""
    _registered[backend.name] = backend
    add_targets(backend.targets)


def is_registered(name: str) -> bool:
    """Whether the back end of this name comes from another package."""
    return name in _registered


def backend_of(target: Target) -> Backend:
    return _registered.get(target.backend) or _built_in(target.backend)


@cache
def _built_in(name: str) -> Backend:
    """The `BACKEND` of the folder of passes that the name starts with. No other is imported."""
    folders = (each.name for each in pkgutil.iter_modules(npucc.passes.__path__) if each.ispkg)
    folder = next(filter(name.startswith, folders))
    return importlib.import_module(f"npucc.passes.{folder}.backend").BACKEND
