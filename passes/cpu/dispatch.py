"""The function of a bundle, which calls those of its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index
from npucc.dialects.targets import Target
from npucc.passes.cpu.builder import LlvmBuilder, Value
from npucc.passes.cpu.functions import declare, define
from npucc.passes.cpu.indices import Indices

SLICES = 4096
"""A bundle's tiles. Each is the same slice of every kernel, so all are about as long, and a thread
gets the part of each tensor that it would get in a launch of its own."""


class Callee(NamedTuple):
    symbol: str
    tiles: Index
    arguments: Sequence[int]
    """The positions of its buffers among the bundle's."""


def emit_dispatch(module: ir.Module, name: str, callees: Sequence[Callee], target: Target) -> None:
    for symbol in dict.fromkeys(callee.symbol for callee in callees):
        declare(module, symbol)
    block, (buffers, sizes, begin, end, scratch) = define(module, name, target.chip, ())
    builder = LlvmBuilder(block)
    indices, op = Indices(builder, sizes), builder.elementwise
    own = builder.stack(max(len(callee.arguments) for callee in callees), DType.I64)

    def slot(array: Value, position: int) -> Value:
        return builder.offset(array, builder.constant(position), DType.I64)

    def call(callee: Callee, first: Value, last: Value) -> list[Value]:
        for position, argument in enumerate(callee.arguments):
            address = builder.load("llvm.load", None, 0, slot(buffers, argument))
            builder.store("llvm.store", address, slot(own, position))
        builder.call(callee.symbol, DType.I32, own, sizes, first, last, scratch)
        return []

    for number, callee in enumerate(callees):
        # Rounding each in its own way spreads the kernels of one tile over the slices.
        tiles, rounding = indices.value(callee.tiles), number * SLICES // len(callees)
        first, last = (
            op("arith.divui", op("arith.addi", op("arith.muli", bound, tiles), rounding), SLICES)
            for bound in (begin, end)
        )
        has_work = builder.compare(CmpIPredicate.slt, first, last)
        builder.branch(has_work, [], partial(call, callee, first, last))
    builder.effect("llvm.return", [builder.constant(0, DType.I32)])  # none of them has a check
