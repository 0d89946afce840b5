"""The `legalize` pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch_mlir import ir

from npucc.dialects.ascend import ops
from npucc.dialects.ascend.chip import VECTOR_CORES_PER_CUBE
from npucc.dialects.ascend.footprint import nested_ops
from npucc.dialects.ascend.memrefs import BOUND
from npucc.dialects.ascend.ops import ascend_context
from npucc.dialects.attributes import integer
from npucc.dialects.index import Index, axis, bounds, product
from npucc.dialects.reader import read_module
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor
from npucc.dialects.tile import (
    ANY_COUNT,
    DataBound,
    Loop,
    Statement,
    TileKernel,
    TileOp,
    Turns,
    ops_in,
)
from npucc.passes.ascend.bounds import static
from npucc.passes.ascend.builder import Builder, ChipBuffer, Number
from npucc.passes.ascend.cube_ops import CubeOps
from npucc.passes.ascend.dealing import Deal
from npucc.passes.ascend.staggering import Phases, Turning, stagger, stagger_across
from npucc.passes.ascend.tile_ops import is_load, is_on_cube, is_staggered
from npucc.passes.ascend.transfers import element_at
from npucc.passes.ascend.vector_ops import VectorOps
from npucc.passes.base import Pass
from npucc.passes.levels import TILES

WORKSPACES = "ascend.workspaces"
"""The bytes of each, on the function of a kernel that has any."""

_CACHE_LINE = 512
_DATA = 2000  # the position of the first axis that stands for a bound read from data


@dataclass(frozen=True)
class Legalize(Pass):
    """Turn each tile kernel into `ascend` ops.

        map %y[8 * d0 + d1, d2] <8x77> { exp(%box[d1, d2]) }

    becomes

        %e = memref.alloc() : memref<640xf32, "ub">                  // rows padded to 80
        "ascend.unary"(%box, %e) {function = "exp"}
        %from = memref.reinterpret_cast %e to offset: [0], sizes: [8, 77], strides: [80, 1]
        %to = memref.reinterpret_cast %y to offset: [%at], sizes: [8, 77], strides: [77, 1]
        "ascend.store"(%from, %to)

    `load-matrices`, `split-cores`, `select-instructions` and `insert-dma` come first.
    """

    takes = (TILES,)
    target: Target

    def run(self, module: ir.Module) -> None:
        kernels = read_module(module)
        for op in list(module.body):
            op.erase()
        for name in list(module.operation.attributes):
            del module.operation.attributes[name]
        for kernel in kernels:
            assert isinstance(kernel, TileKernel), "legalize takes tile kernels"
            self.add(module, kernel)

    def add(self, module: ir.Module, kernel: TileKernel) -> None:
        with ascend_context():
            _Function(Builder(module, kernel.name), kernel, self.target).lower()


class _Function:
    def __init__(self, builder: Builder, kernel: TileKernel, target: Target) -> None:
        self.builder, self.kernel = builder, kernel
        sides = set(map(is_on_cube, kernel.ops))
        self.core_type = "mix" if len(sides) > 1 else "cube" if True in sides else "vector"
        self.deal = Deal.of(kernel, target.kind("cube" if True in sides else "vector").count)
        self.blocks = self.deal.blocks
        given = (tensor for tensor in kernel.arguments if tensor not in kernel.workspace_buffers)
        arguments = {tensor: builder.argument(tensor) for tensor in given}
        self.workspaces = {tensor: self._workspace(tensor) for tensor in kernel.workspace_buffers}
        arguments |= self.workspaces
        self.arguments, self.cube = arguments, CubeOps(builder, arguments, self.workspaces)
        self.vector = VectorOps(builder, kernel, arguments)

    def lower(self) -> None:
        builder, kernel, mixed = self.builder, self.kernel, self.core_type == "mix"
        cores = self.blocks * (VECTOR_CORES_PER_CUBE if mixed else 1)
        with self.vector.reporting(cores, mixed):
            used = self._grid()
        builder.finish(self.core_type, used, kernel.messages)
        if mixed:
            sizes = (each.length * t.dtype.bytes for t, each in self.workspaces.items())
            builder.function.attributes[WORKSPACES] = ir.ArrayAttr.get(list(map(integer, sizes)))
            _wrap_hoisted(builder.function.regions[0].blocks[0])

    def _grid(self) -> int:
        """Deal the tiles to the blocks in turn, and say how many blocks get one."""
        builder, kernel, tiles = self.builder, self.kernel, product(self.kernel.grid)
        depth = len(kernel.grid)

        def bind(tile: Number) -> None:
            builder.axes[0] = self.deal.number(builder, tile)
            point = self.deal.point(axis(0, tiles))
            builder.axes.update(enumerate([builder.index(coordinate) for coordinate in point]))

        if tiles.constant is not None and 0 < tiles.constant <= self.blocks:
            bind(builder.core())
            self._statements(kernel.body, depth)
            return tiles.constant
        # Staggered tiles overlap, so what one keeps must outlast a turn.
        builder.tile_nesting = int(kernel.turns is Turns.IN_ORDER)
        turning = Turning(builder.core(), builder.index(tiles), self.blocks, bind)
        match [each for each in kernel.body if is_staggered(each)]:
            case [Loop() as loop] if kernel.turns is Turns.STAGGERED:
                at = kernel.body.index(loop)
                start = partial(self._statements, kernel.body[:at], depth)
                finish = partial(self._statements, kernel.body[at + 1 :], depth)
                turns_of = partial(self._turning, loop, depth)
                lower = partial(self._guarded, depth=depth + 1)
                phases = self._phases(loop.body)
                stagger_across(builder, turning, turns_of, phases, lower, start, finish)
            case _:
                self._turns(kernel.body, depth, kernel.turns, turning)
        return self.blocks

    def _workspace(self, tensor: Tensor) -> ChipBuffer:
        """Each block has a part of its own, which it uses again for every tile."""
        builder, line = self.builder, _CACHE_LINE // tensor.dtype.bytes
        length = -(-static(tensor.span) // line) * line
        whole = builder.argument(Tensor((Index.of(self.blocks * length),), tensor.dtype))
        return replace(whole, base=builder.arith("muli", builder.core(), length))

    def _statements(self, body: Iterable[Statement], depth: int) -> None:
        for statement in body:
            if isinstance(statement, Loop):
                self._loop(statement, depth)
            else:
                (self.cube if is_on_cube(statement) else self.vector).lower(statement)

    def _loop(self, loop: Loop, depth: int) -> None:
        builder = self.builder
        if loop.turns is Turns.APART:
            with (
                builder.each_half() as builder.axes[depth],
                builder.when(list(map(builder.index, loop.where))),
            ):
                self._statements(loop.body, depth + 1)
            return
        self._turns(loop.body, depth + 1, loop.turns, self._turning(loop, depth))

    def _turning(self, loop: Loop, depth: int) -> Turning:
        read = (self._condition(*each) for each in enumerate(loop.bounds, _DATA))
        builder, (starts, stops) = self.builder, bounds([*loop.where, *read], depth)
        first = builder.fold("maxsi", [*map(builder.index, starts), 0])
        end = builder.fold("minsi", [*map(builder.index, (*stops, loop.count))])
        return Turning(first, end, 1, partial(builder.axes.__setitem__, depth))

    def _condition(self, position: int, bound: DataBound) -> Index:
        """The bound on a new axis, whose value each core of the block reads for itself."""
        builder, tensor, found = self.builder, bound.hidden, []
        for place in bound.places:
            address: Number = 0
            for at, extent, stride in zip(place, tensor.shape, tensor.layout):
                inside = builder.arith("minsi", builder.index(at), builder.index(extent - 1))
                address = builder.arith(
                    "addi", address, builder.arith("muli", inside, builder.index(stride))
                )
            count = element_at(builder, self.arguments[tensor], address)
            count.owner.attributes[BOUND] = ir.UnitAttr.get()
            found.append(builder.to_index(count))
        builder.axes[position] = builder.fold("minsi", found)
        return bound.position - axis(position, ANY_COUNT)

    def _turns(self, body: Sequence[Statement], depth: int, turns: Turns, turning: Turning) -> None:
        if turns is Turns.STAGGERED:
            stagger(self.builder, turning, self._phases(body), partial(self._guarded, depth=depth))
            return
        with self.builder.loop(turning.first, turning.end, turning.step) as turn:
            turning.bind(turn)
            self._statements(body, depth)

    def _guarded(self, body: Sequence[Statement], margins: Sequence[Number], depth: int) -> None:
        """A branch for each transfer: Huawei's compiler puts its flags outside a branch."""
        pieces: list[Statement] = []
        for each in body:
            if isinstance(each, TileOp):
                self.cube.reserve(each)
                pieces.append(each)
            elif each.turns is Turns.APART and all(map(is_load, ops_in([each]))):
                pieces += (replace(each, body=(load,)) for load in each.body)
            else:
                pieces.append(each)
        builder = self.builder
        for number, piece in enumerate(pieces, 1):
            # It would join neighbouring branches on the very same value.
            with builder.when([builder.arith("muli", builder.fold("minsi", margins), number)]):
                self._statements([piece], depth)

    def _phases(self, body: Sequence[Statement]) -> Phases:
        """What one pass copies for the next comes after its readers in the text."""
        phases = Phases.of(body)
        for copy in ops_in([*phases.loads.statements, *phases.keep.statements]):
            self.vector.reserve(copy)
        return phases


def _wrap_hoisted(block: ir.Block) -> None:
    """What is the same on every tile has left its region, but both vector cores still need it."""

    def is_for_vector_cores(op: ir.OpView) -> bool:
        inner = [each for region in op.regions for b in region.blocks for each in nested_ops(b)]
        moving = [
            x
            for x in (op, *inner)
            if isinstance(x, ops.Transfer | ops.VectorInstruction | ops.EachHalf | ops.Matmul)
            or (x.name in ("memref.load", "memref.store") and BOUND not in x.attributes)
        ]
        return bool(moving) and not any(
            ops.runs_on_cube(x) or isinstance(x, ops.EachHalf) for x in moving
        )

    for op in list(filter(is_for_vector_cores, block.operations)):
        region = ir.Operation.create("ascend.each_half", regions=1, ip=ir.InsertionPoint(op))
        ir.Block.create_at_start(region.regions[0], [ir.IndexType.get()]).append(op)
