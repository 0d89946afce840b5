"""Lowers tile ops for the cube cores.

A tile of sums stays in L0C while blocks of both operands pass through L1. From there the
instruction itself feeds L0A and L0B, as much of the depth at a time as they hold.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager

from torch_mlir import ir

from npucc.dialects.ascend import chip
from npucc.dialects.ascend.memrefs import may_overrun_l0b
from npucc.dialects.index import ZERO, Index
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Access, Space, Tensor
from npucc.dialects.tile import TileOp
from npucc.passes.ascend.bounds import at_origin, own_extents, static
from npucc.passes.ascend.builder import STORED_AS, Builder, ChipBuffer, Number
from npucc.passes.ascend.transfers import Range, inside

Ranges = Mapping[int, Range]


class CubeOps:
    def __init__(
        self,
        builder: Builder,
        arguments: Mapping[Tensor, ChipBuffer],
        workspaces: Collection[Tensor],
    ) -> None:
        self._builder, self._buffers, self._workspaces = builder, dict(arguments), workspaces
        self._starts: dict[Tensor, TileOp] = {}

    def reserve(self, op: TileOp) -> None:
        """Give the op's result its buffer here, unless it has one."""
        if op.result not in self._buffers:
            space = (
                chip.MemorySpace.L1
                if op.result.space is Space.OPERANDS
                else chip.MemorySpace.ACCUMULATOR
            )
            shape, element = map(static, op.result.shape), STORED_AS[op.result.dtype]
            self._buffers[op.result] = self._builder.alloc(element, *shape, space=space)

    def lower(self, op: TileOp) -> None:
        builder = self._builder
        self.reserve(op)
        if op.kind is Kind.MAP and op.result.space is Space.SUMS:
            self._starts[op.result] = op  # the first product into it does that
            return
        with inside(builder, own_extents(op), op.where) as (ranges, joint):
            assert not joint, f"the cube cannot follow the conditions {joint}"
            if op.kind is Kind.CONTRACT:
                self._multiply(op, ranges)
            elif op.result.space is Space.OPERANDS:
                with self._bands(op.write, op.reads[0], ranges) as (near, far):
                    builder.emit("ascend.load_matrix", far, near)
            else:
                relu = {"relu": ir.UnitAttr.get()} if op.term.op == "max" else {}
                with self._bands(op.reads[0], op.write, ranges) as (near, far):
                    builder.emit("ascend.fixpipe", near, far, **relu)

    @contextmanager
    def _bands(
        self, near: Access, far: Access, ranges: Ranges
    ) -> Iterator[tuple[ir.Value, ir.Value]]:
        """Loops over a matrix's bands, with a view of each there and in global memory."""
        builder, address = self._builder, far.address
        # A load may take what lies between bands too, but nothing has written that in a workspace.
        with_gaps = near.tensor.space is Space.OPERANDS and far.tensor not in self._workspaces
        ragged = {position for position, each in ranges.items() if not isinstance(each.count, int)}
        sides = [_one_copy(index, address, with_gaps, ragged) for index in near.indices]
        along = [position for side in sides for position in side]
        with ExitStack() as stack:
            for position in (each for each in ranges if each not in along):
                builder.axes[position] = stack.enter_context(
                    builder.loop(0, ranges[position].count)
                )
            within = [index - at_origin(index, along) for index in near.indices]
            counts = [self._reach(index, ranges) for index in within]
            strides = [
                builder.index(address.stride(side[0]) or ZERO) if side else 1 for side in sides
            ]
            offset = builder.index(at_origin(address, along))
            corner = [builder.index(at_origin(index, along)) for index in near.indices]
            matrix = self._buffers[near.tensor]
            whole = matrix.space is chip.MemorySpace.L1 and len(along) == len(ranges)
            yield (
                matrix.memref if whole else builder.part(matrix, corner, counts),
                builder.view(self._buffers[far.tensor], counts, strides, offset),
            )

    def _multiply(self, op: TileOp, ranges: Ranges) -> None:
        builder, (left, right) = self._builder, (value.detail for value in op.values)
        rows, columns = op.at
        flips = left.indices[0] != rows, right.indices[0] == columns
        a, b, sums = (self._buffers[t].memref for t in (left.tensor, right.tensor, op.result))
        m, k, n = (self._reach(x, ranges) for x in (rows, left.indices[not flips[0]], columns))
        if flips[1] and may_overrun_l0b(b, n):
            n = b.type.shape[0]
        start = self._starts[op.result]
        turns = [builder.axes[position] for position in range(start.depth, op.depth)]
        first = builder.at_most(builder.fold("addi", [0, *turns]), 0)
        bias = [self._buffers[tensor].memref for tensor in start.operands]
        transposed = ir.ArrayAttr.get(list(map(ir.BoolAttr.get, flips)))
        builder.emit("ascend.matmul", a, b, first, m, k, n, *bias, sums, transposed=transposed)

    def _reach(self, index: Index, ranges: Ranges) -> Number:
        """One more than the greatest value of `index`."""
        builder, steps = self._builder, {p: static(index.stride(p) or ZERO) for p in index.axes}
        ends = [builder.arith("muli", ranges[p].count, step) for p, step in steps.items()]
        return builder.fold("addi", [*ends, 1 - sum(steps.values())])


def _one_copy(index: Index, address: Index, with_gaps: bool, ragged: Set[int]) -> list[int]:
    """The axes of a matrix's side that one DMA covers, the fastest first.

    Their steps in global memory must be in proportion. A `ragged` band leaves a gap after it.
    """
    axes = sorted(index.axes, key=lambda position: static(index.stride(position) or ZERO))
    for count in range(1, len(axes)):
        pitch, inner = index.stride(axes[count]), at_origin(index, axes[count:])
        in_step = address.stride(axes[count]) == (address.stride(axes[0]) or ZERO) * (pitch or ZERO)
        is_full = (inner + 1).upper == pitch and ragged.isdisjoint(axes[:count])
        if not in_step or not (with_gaps or is_full):
            return axes[:count]
    return axes
