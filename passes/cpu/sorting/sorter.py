"""Emits the loops of a bitonic sort, which takes a block of vectors at a time into registers.

Every step moves the lesser record down, so a row need not be a power of two long: what lies past
its end counts as the highest record, and never moves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index
from npucc.dialects.stage import Kind
from npucc.dialects.tile import TileOp
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import BodyEmitter
from npucc.passes.cpu.sorting import network

_LEVELS = 3
"""The steps that one pass over memory takes."""
_BLOCK = 2**_LEVELS
_ONE_BLOCK = 16  # the most vectors that are sorted with no loop, if they need no shuffles

T = TypeVar("T")


def padded_length(length: Index, width: int) -> Index:
    """How many records the sorter takes for a row of `length`, with `width` to a vector."""
    vectors = length.ceil_div(width).constant
    if vectors is not None and width == 1 and vectors <= _ONE_BLOCK:
        return length
    if vectors is not None and vectors <= _BLOCK:
        return Index.of(width << max(1, (vectors - 1).bit_length()))
    return length.ceil_div(_BLOCK * width) * (_BLOCK * width)


@dataclass(frozen=True)
class Sorter:
    """A sort as `pack-sorts` leaves it: in place, with room for one more vector after the row."""

    op: TileOp

    def emit(self, evaluator: BodyEmitter) -> None:
        _Passes(self.op, evaluator).emit()


def as_sorter(step: T) -> T | Sorter:
    return Sorter(step) if isinstance(step, TileOp) and step.kind is Kind.SORT else step


class _Passes:
    """Places in the row count vectors."""

    def __init__(self, op: TileOp, evaluator: BodyEmitter) -> None:
        self.builder, self.indices, self.dtype = (
            evaluator.builder,
            evaluator.indices,
            op.result.dtype,
        )
        self.lanes = evaluator.target.core.vector_bytes // self.dtype.bytes
        place = op.along[1]
        self.width = self.lanes if op.result.layout[place] == 1 else 1
        self.length = op.parallel[place] // self.width
        self.stride = self.indices.value(op.result.layout[place] * self.width)
        origin = dict.fromkeys(range(op.depth, op.depth + len(op.parallel)), ZERO)
        self.rows = [
            evaluator.memory.pointer(op.result, limb.detail.address.substitute(origin))
            for limb in op.values
        ]

    def emit(self) -> None:
        builder, op, count = self.builder, self.builder.elementwise, self.length.constant
        if count is not None and count <= (_ONE_BLOCK if self.width == 1 else _BLOCK):
            places = [builder.constant(place) for place in range(count)]
            self._apply(places, network.sorting(count * self.width))
            return
        end = self.indices.value(self.length)
        highest = builder.constant((int(self.dtype.highest),) * self.lanes, self.dtype)
        for pointer in self._pointers(end):
            builder.store("llvm.store", highest, pointer)
        self._each_block(network.sorting(_BLOCK * self.width))
        last = op("arith.maxsi", op("arith.subi", end, 1), 0)
        levels = op("arith.subi", 64, op("math.ctlz", last))
        self._loop(builder.constant(_LEVELS), levels, 1, self._merge)

    def _merge(self, level: Value) -> None:
        """Merge each two sorted runs of `2 ** level` vectors. A step that is repeated is idle."""
        op, size = self.builder.elementwise, _BLOCK * self.width
        widest = op("arith.subi", level, _LEVELS - 1)
        self._each_comb(widest, network.merging(size, self.width), folds=True)

        def halve(done: Value) -> None:
            self._each_comb(op("arith.subi", widest, done), network.halving(size, self.width))

        self._loop(self.builder.constant(_LEVELS), widest, _LEVELS, halve)
        self._each_block(network.halving(size))

    def _each_block(self, steps: Sequence[int]) -> None:
        def block(first: Value) -> None:
            places = [self.builder.elementwise("arith.addi", first, n) for n in range(_BLOCK)]
            self._apply(places, steps)

        self._loop(self.builder.constant(0), self.indices.value(self.length), _BLOCK, block)

    def _each_comb(self, level: Value, steps: Sequence[int], folds: bool = False) -> None:
        """Run the steps on each block of vectors that lie `2 ** level` apart."""
        op, end = self.builder.elementwise, self.indices.value(self.length)
        gap, span = op("arith.shli", 1, level), op("arith.shli", _BLOCK, level)
        teeth = [op("arith.muli", gap, n) for n in range(_BLOCK)]

        def in_span(number: Value) -> None:
            start = op("arith.muli", number, span)
            mirror = op("arith.addi", op("arith.addi", start, start), op("arith.subi", gap, 1))

            def comb(first: Value) -> None:
                upper = op("arith.subi", mirror, first) if folds else first
                firsts = [first] * (_BLOCK // 2) + [upper] * (_BLOCK // 2)
                places = (op("arith.addi", *pair) for pair in zip(firsts, teeth))
                self._apply([op("arith.minsi", place, end) for place in places], steps)

            self._loop(start, op("arith.minsi", op("arith.addi", start, gap), end), 1, comb)

        whole = op("arith.addi", end, op("arith.subi", span, 1))
        spans = op("arith.shrui", whole, op("arith.addi", level, _LEVELS))
        self._loop(self.builder.constant(0), spans, 1, in_span)

    def _apply(self, places: Sequence[Value], steps: Sequence[int]) -> None:
        builder, pointers = self.builder, list(map(self._pointers, places))
        with builder.loads_stay_inside():
            vectors = [
                tuple(builder.load("llvm.load", self.dtype, self.lanes, limb) for limb in each)
                for each in pointers
            ]
        for records, each in zip(network.run_steps(builder, vectors, self.width, steps), pointers):
            for limb, pointer in zip(records, each):
                builder.store("llvm.store", limb, pointer)

    def _pointers(self, place: Value) -> list[Value]:
        offset = self.builder.elementwise("arith.muli", place, self.stride, dtype=DType.I64)
        return [self.builder.offset(row, offset, self.dtype) for row in self.rows]

    def _loop(self, start: Value, stop: Value, step: int, body: Callable[[Value], None]) -> None:
        def turn(counter: Value, state: list[Value]) -> list[Value]:
            body(counter)
            return state

        self.builder.loop(start, stop, step, [], turn)
