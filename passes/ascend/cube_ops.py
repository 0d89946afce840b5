"""Lowers tile ops for the cube cores.

A tile of sums stays in L0C while blocks of both operands pass through L1. From there the
instruction itself feeds L0A and L0B, as much of the depth at a time as they hold.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch_mlir import ir

from npucc.dialects.ascend import chip
from npucc.dialects.ascend.instructions import per_block
from npucc.dialects.ascend.ops import may_overrun_l0b
from npucc.dialects.index import ZERO
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Access, Space, Tensor
from npucc.dialects.tile import TileOp
from npucc.passes.ascend.bounds import at_origin, own_extents, static
from npucc.passes.ascend.builder import STORED_AS, Buffer, Builder
from npucc.passes.ascend.transfers import Range, inside
from npucc.passes.schedule.blocks import round_up


class CubeOps:
    def __init__(self, builder: Builder, arguments: Mapping[Tensor, Buffer]) -> None:
        self._builder, self._buffers = builder, dict(arguments)
        self._cleared_at: dict[Tensor, int] = {}

    def lower(self, op: TileOp) -> None:
        builder = self._builder
        if op.result not in self._buffers:
            self._buffers[op.result] = self._matrix(op.result)
        if op.kind is Kind.MAP and op.result.space is Space.SUMS:
            self._cleared_at[op.result] = op.depth  # the first product into it does that
            return
        with inside(builder, own_extents(op), op.where) as (ranges, joint):
            assert not joint, f"the cube cannot follow the conditions {joint}"
            if op.kind is Kind.CONTRACT:
                self._multiply(op, ranges)
            elif op.result.space is Space.OPERANDS:
                matrix = self._buffers[op.result].memref
                builder.emit("ascend.load_matrix", self._block(op.term.detail, ranges), matrix)
            else:
                sums = builder.corner(
                    self._buffers[op.operands[0]], *(r.count for r in ranges.values())
                )
                builder.emit("ascend.fixpipe", sums, self._block(op.write, ranges))

    def _matrix(self, tensor: Tensor) -> Buffer:
        element = STORED_AS[tensor.dtype]
        space = chip.Space.L1 if tensor.space is Space.OPERANDS else chip.Space.ACCUMULATOR
        fractal = max(chip.FRACTAL, per_block(element))
        shape = (round_up(static(extent), fractal) for extent in tensor.shape)
        return self._builder.alloc(element, *shape, space=space)

    def _block(self, access: Access, ranges: Mapping[int, Range]) -> ir.Value:
        builder, address = self._builder, access.address
        strides = [builder.index(address.stride(position) or ZERO) for position in ranges]
        counts, offset = (
            [r.count for r in ranges.values()],
            builder.index(at_origin(address, ranges)),
        )
        return builder.view(self._buffers[access.tensor], counts, strides, offset)

    def _multiply(self, op: TileOp, ranges: Mapping[int, Range]) -> None:
        builder, (left, right) = self._builder, (value.detail for value in op.values)
        row, column = (min(index.axes) for index in op.at)
        (depth,) = ranges.keys() - {row, column}
        flips = left.indices[0].as_axis != row, right.indices[0].as_axis == column
        a, b, sums = (self._buffers[t].memref for t in (left.tensor, right.tensor, op.result))
        m, k, n = (ranges[position].count for position in (row, depth, column))
        if flips[1] and may_overrun_l0b(b, n):
            n = b.type.shape[0]
        turns = range(self._cleared_at.get(op.result, op.depth), op.depth)
        first = builder.at_most(builder.fold("addi", [0, *(builder.axes[t] for t in turns)]), 0)
        transposed = ir.ArrayAttr.get(list(map(ir.BoolAttr.get, flips)))
        builder.emit("ascend.matmul", a, b, first, m, k, n, sums, transposed=transposed)
