"""The levels of IR that a pass can take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch_mlir import ir

from npucc.dialects.control import ControlGraph
from npucc.dialects.graph import Graph
from npucc.dialects.reader import Unit, has_control
from npucc.dialects.tile import TileKernel

_AT_ANY_LEVEL = ("arith", "func", "math", "memref", "scf")


@dataclass(frozen=True)
class Level:
    description: str
    made_by: str = field(default="", compare=False)
    """The argument of `npucc-opt` that leads here."""

    @staticmethod
    def of_dialect(name: str, made_by: str = "") -> Level:
        return Level(f"the {name} dialect", made_by)


TORCH = Level.of_dialect("torch")
GRAPH = Level("a graph before fusion", "--torch-to-npu")
CONTROL = Level("a graph with control flow", "--torch-to-npu")
KERNELS = Level("fused kernels", "--fuse")
TILES = Level("tile kernels", "--tile")


def levels_of(program: ir.Module | Unit) -> list[Level]:
    """That of each function or tile kernel."""
    if isinstance(program, ir.Module):
        return [_level(op.operation) for op in program.body]
    if isinstance(program, TileKernel):
        return [TILES]
    if isinstance(program, ControlGraph):
        return [CONTROL]
    return [GRAPH if isinstance(program, Graph) and program.shared is None else KERNELS]


def _level(function: ir.Operation) -> Level:
    if "npu.shared" in function.attributes:
        return KERNELS
    for name in _op_names(function):
        if name in ("func.call", "npu.view", "npu.part", "npu.empty"):
            return KERNELS
        if (dialect := name.partition(".")[0]) not in _AT_ANY_LEVEL:
            if dialect in ("npu", "tensor") and has_control(function):
                return CONTROL
            return {"npu": GRAPH, "npu_tile": TILES}.get(dialect, Level.of_dialect(dialect))
    return TORCH if "!torch." in str(function.attributes.get("function_type")) else GRAPH


def _op_names(op: ir.Operation) -> Iterator[str]:
    yield op.name
    for inner in (each for region in op.regions for block in region for each in block):
        yield from _op_names(inner.operation)
