"""What a pass is: a frozen dataclass whose fields are its options."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import ClassVar

from torch_mlir import ir

from npucc.dialects.graph import FusedGraph, Graph
from npucc.dialects.reader import Unit, read_module
from npucc.dialects.tile import Statement, TileKernel
from npucc.dialects.writer import replace_body
from npucc.passes.levels import GRAPH, TILES, Level, levels_of
from npucc.runtime.errors import CompileError


@dataclass(frozen=True)
class Pass(ABC):
    takes: ClassVar[tuple[Level, ...] | None] = None
    """The levels of IR that it works on; None is any."""

    @classmethod
    def name(cls) -> str:
        """`InlineMaps` is `inline-maps`."""
        return re.sub(r"(?<!^)(?=[A-Z])", "-", cls.__name__).lower()

    @abstractmethod
    def run(self, module: ir.Module) -> None:
        """Change `module` in place."""

    def check_level(self, program: ir.Module | Unit) -> None:
        for given in levels_of(program):
            if self.takes and given not in self.takes:
                wanted = " or ".join(level.description for level in self.takes)
                way = f" (from {self.takes[0].made_by})" if self.takes[0].made_by else ""
                raise CompileError(f"--{self.name()} takes {wanted}{way}, not {given.description}")

    def flag(self) -> str:
        """The argument that makes `npucc-opt` run this pass."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        options = " ".join(
            f"{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
            for name, value in values.items()
        )
        return f"--{self.name()}={options}" if options else f"--{self.name()}"


@dataclass(frozen=True)
class UnitPass(Pass):
    """A pass on the Python mirrors. A run of these reads and writes MLIR only at its two ends."""

    @abstractmethod
    def apply(self, unit: Unit) -> list[Unit]:
        """What takes the place of one function or tile kernel."""

    def run(self, module: ir.Module) -> None:
        replace_body(module, *(new for unit in read_module(module) for new in self.apply(unit)))


@dataclass(frozen=True)
class GraphPass(UnitPass):
    """A pass on each graph of stages: the whole graph, or each kernel if it takes `KERNELS`."""

    takes: ClassVar[tuple[Level, ...] | None] = (GRAPH,)

    @abstractmethod
    def transform(self, graph: Graph) -> Graph: ...

    def apply(self, unit: Unit) -> list[Unit]:
        if isinstance(unit, FusedGraph):
            kernels = {kernel: self.transform(kernel) for kernel in unit.kernels}
            launches = tuple(replace(each, kernel=kernels[each.kernel]) for each in unit.launches)
            return [replace(unit, launches=launches)]
        return [self.transform(unit) if isinstance(unit, Graph) else unit]


@dataclass(frozen=True)
class TilePass(UnitPass):
    """Gives each tile kernel a new body, and the scratch buffers that this writes."""

    takes = (TILES,)

    @abstractmethod
    def body(self, kernel: TileKernel) -> Iterable[Statement]: ...

    def apply(self, unit: Unit) -> list[Unit]:
        if not isinstance(unit, TileKernel):
            return [unit]
        return [unit.with_body(self.body(unit))]
