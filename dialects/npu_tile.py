"""The `npu_tile` dialect: a grid of tiles, loops and buffers. `tile.py` gives their meaning.

    "npu_tile.kernel"() ({
    ^bb0(%x: !npu_tile.buffer<"global", tensor<64x8xf32>>, ...):
      "npu_tile.grid"() ({
        %sums = "npu_tile.alloc"() : () -> !npu_tile.buffer<"scratch", tensor<16xf32>>
        "npu_tile.reduce"(%sums) ({ ... }) {parallel = ..., reduced = ..., at = ...}
      }) {extents = [4]} : () -> ()
    }) {sym_name = "sum"} : () -> ()

Bodies are those of the `npu` dialect.
"""

# The bindings make these base classes at run time.
# mypy: disable-error-code="call-arg, name-defined"

from collections.abc import Iterator
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects.ext import Operand, Result

from npucc.dialects import rules
from npucc.dialects.index import is_bound
from npucc.dialects.npu import verified
from npucc.dialects.reader import Reader, without_constants
from npucc.dialects.tensor import Shape, Space


class NpuTile(ext.Dialect, name="npu_tile"):
    pass


class Buffer(NpuTile.Type, name="buffer"):
    space: ir.StringAttr
    tensor: ir.TypeAttr


class Kernel(
    NpuTile.Operation, name="kernel", traits=[ir.NoTerminatorTrait, ir.IsIsolatedFromAboveTrait]
):
    sym_name: ir.StringAttr
    body: ir.Region

    def verify_invariants(self) -> bool:
        return verified(self, _kernel_faults)


class Grid(NpuTile.Operation, name="grid", traits=[ir.NoTerminatorTrait]):
    extents: Any
    body: ir.Region


class Loop(NpuTile.Operation, name="loop", traits=[ir.NoTerminatorTrait]):
    extents: Any
    body: ir.Region


class Bound(NpuTile.Operation, name="bound"):
    hidden: Operand[Buffer]
    value: Any
    at: ir.ArrayAttr

    def verify_invariants(self) -> bool:
        return verified(self, _bound_faults)


class Alloc(NpuTile.Operation, name="alloc"):
    buffer: Result[Buffer]

    def verify_invariants(self) -> bool:
        return verified(self, _alloc_faults)


class ComputeOp(NpuTile.Operation):
    destination: Operand[Buffer]
    body: ir.Region

    def verify_region_invariants(self) -> bool:
        return verified(self, _compute_faults)


class Map(ComputeOp, name="map"):
    pass


class Contract(ComputeOp, name="contract"):
    pass


class Reduce(ComputeOp, name="reduce"):
    combiner: ir.StringAttr


class Scan(ComputeOp, name="scan"):
    combiner: ir.StringAttr


class Scatter(ComputeOp, name="scatter"):
    combiner: ir.StringAttr


class Sort(ComputeOp, name="sort"):
    pass


def _kernel_faults(reader: Reader, kernel: ir.Operation) -> Iterator[str]:
    block = kernel.regions[0].blocks[0]
    if [op.name for op in without_constants(block)] != [Grid.OPERATION_NAME]:
        yield "must hold one grid and nothing else"
    if any(reader.tensor(argument).space is not Space.GLOBAL for argument in block.arguments):
        yield "takes only global buffers"


def _alloc_faults(reader: Reader, alloc: ir.Operation) -> Iterator[str]:
    if reader.tensor(alloc.result).space is Space.GLOBAL:
        yield "cannot allocate global memory"
    if alloc.parent.name != Grid.OPERATION_NAME:
        yield "must be directly inside the grid"


def _bound_faults(reader: Reader, op: ir.Operation) -> Iterator[str]:
    extents = _axes_around(reader, op)
    bound = reader.bound(op, extents)
    if op.parent.name != Loop.OPERATION_NAME or not is_bound(bound.position, len(extents) - 1):
        yield "must be directly inside a loop, and step evenly with it"
    if bound.hidden.space is not Space.GLOBAL or not bound.hidden.dtype.is_integer:
        yield "must read integers from a global buffer"


def _compute_faults(reader: Reader, op: ir.Operation) -> Iterator[str]:
    return rules.stage_faults(reader.tile_op(op, _axes_around(reader, op)))


def _axes_around(reader: Reader, op: ir.Operation) -> Shape:
    outer: Shape = ()
    parent = op.parent
    while parent.name in (Grid.OPERATION_NAME, Loop.OPERATION_NAME):
        outer, parent = (*reader.indices(parent, "extents"), *outer), parent.parent
    return outer
