"""Emits the loops of a bitonic sort, which takes a block of vectors at a time into registers.

Every step moves the lesser record down, so a row need not be a power of two long: what lies past
its end counts as the highest record, and never moves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch_mlir import ir
from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.tile import TileOp
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import BodyEmitter
from npucc.passes.cpu.sorting import network

_LEVELS = 3
"""The steps that one pass over memory takes."""
_BLOCK = 2**_LEVELS
_CACHED_LEVELS = 12  # a long row takes these in chunks that the second cache holds
_ONE_BLOCK = 16  # the most vectors that are sorted with no loop, if they need no shuffles

T = TypeVar("T")
Part = tuple[Value, Value]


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
        whole = _Passes(self.op, self.op.values, evaluator)
        if len(self.op.values) == 1 or not whole.is_long:
            return whole.emit()
        # Most 64-bit integers are small, and one limb is several times as fast as two.
        rest = _Passes(self.op, self.op.values[1:], evaluator)
        evaluator.builder.branch(whole.first_limb_varies(), [], whole.arm, rest.arm)


def as_sorter(step: T) -> T | Sorter:
    return Sorter(step) if isinstance(step, TileOp) and step.kind is Kind.SORT else step


class _Passes:
    """Places in the row count vectors, and a part of it is its first place and its end."""

    def __init__(self, op: TileOp, limbs: Sequence[Scalar], evaluator: BodyEmitter) -> None:
        self.builder, indices, self.dtype = evaluator.builder, evaluator.indices, op.result.dtype
        self.lanes = evaluator.target.core.vector_bytes // self.dtype.bytes
        place = op.along[1]
        self.width = self.lanes if op.result.layout[place] == 1 else 1
        self.length = op.parallel[place] // self.width
        self.is_long = self.length.hint > 2 ** (_CACHED_LEVELS + 1)
        self.end = indices.value(self.length)
        self.stride = indices.value(op.result.layout[place] * self.width)
        origin = dict.fromkeys(range(op.depth, op.depth + len(op.parallel)), ZERO)
        self.rows = [
            evaluator.memory.pointer(op.result, limb.detail.address.substitute(origin))
            for limb in limbs
        ]
        self.highest = self.builder.constant((int(self.dtype.highest),) * self.lanes, self.dtype)

    def emit(self) -> None:
        builder, op, count = self.builder, self.builder.elementwise, self.length.constant
        if count is not None and count <= (_ONE_BLOCK if self.width == 1 else _BLOCK):
            places = [builder.constant(place) for place in range(count)]
            self._apply(places, network.sorting(count * self.width))
            return
        for pointer in self._pointers(self.end):
            builder.store("llvm.store", self.highest, pointer)
        last = op("arith.maxsi", op("arith.subi", self.end, 1), 0)
        levels = op("arith.subi", 64, op("math.ctlz", last))
        row, cached = (builder.constant(0), self.end), builder.constant(_CACHED_LEVELS)
        if not self.is_long:
            self._sort(row, levels)
            return

        def merge(level: Value) -> None:
            self._begin_merge(row, level, _CACHED_LEVELS)
            self._each_chunk(finish)

        def finish(chunk: Part) -> None:
            self._halve(chunk, cached, _LEVELS)
            self._each_block(chunk, network.halving(_BLOCK * self.width))

        self._each_chunk(lambda chunk: self._sort(chunk, cached))
        self._loop(cached, levels, 1, merge)

    def arm(self) -> list[Value]:
        self.emit()
        return []

    def first_limb_varies(self) -> Value:
        """Padding does not count: it is last by any limb."""
        builder, op = self.builder, self.builder.elementwise

        def at(place: Value) -> Value:
            with builder.loads_stay_inside():
                return builder.load("llvm.load", self.dtype, self.lanes, self._pointers(place)[0])

        def compared(place: Value, state: list[Value]) -> list[Value]:
            is_padding = builder.compare(CmpIPredicate.eq, limb := at(place), self.highest)
            changes = op("arith.xori", op("arith.select", is_padding, first, limb), first)
            return [op("arith.ori", *state, changes)]

        first = builder.extract(at(builder.constant(0)), 0)
        nothing = builder.constant((0,) * self.lanes, self.dtype)
        changes = builder.loop(builder.constant(0), self.end, 1, [nothing], compared)
        either = {"kind": ir.Attribute.parse("#vector.kind<or>")}
        changed = builder.pure("vector.reduction", self.dtype, 0, changes, either)
        return builder.compare(CmpIPredicate.ne, changed, 0)

    def _sort(self, part: Part, levels: Value) -> None:
        def merge(level: Value) -> None:
            self._begin_merge(part, level, _LEVELS)
            self._each_block(part, network.halving(_BLOCK * self.width))

        self._each_block(part, network.sorting(_BLOCK * self.width))
        self._loop(self.builder.constant(_LEVELS), levels, 1, merge)

    def _begin_merge(self, part: Part, level: Value, left: int) -> None:
        """Merge each two sorted runs of `2 ** level` vectors, but for the last `left` levels."""
        widest = self.builder.elementwise("arith.subi", level, _LEVELS - 1)
        self._each_comb(part, widest, network.merging(_BLOCK * self.width, self.width), folds=True)
        self._halve(part, widest, left)

    def _halve(self, part: Part, level: Value, left: int) -> None:
        """The steps below `level`, down to `left` or a little further. A repeated one is idle."""
        op, steps = self.builder.elementwise, network.halving(_BLOCK * self.width, self.width)

        def halve(done: Value) -> None:
            self._each_comb(part, op("arith.subi", op("arith.subi", level, done), _LEVELS), steps)

        self._loop(self.builder.constant(0), op("arith.subi", level, left), _LEVELS, halve)

    def _each_chunk(self, body: Callable[[Part], None]) -> None:
        op, size = self.builder.elementwise, 2**_CACHED_LEVELS

        def chunk(first: Value) -> None:
            body((first, op("arith.minsi", op("arith.addi", first, size), self.end)))

        self._loop(self.builder.constant(0), self.end, size, chunk)

    def _each_block(self, part: Part, steps: Sequence[int]) -> None:
        def block(first: Value) -> None:
            places = [self.builder.elementwise("arith.addi", first, n) for n in range(_BLOCK)]
            self._apply(places, steps)

        self._loop(*part, _BLOCK, block)

    def _each_comb(
        self, part: Part, level: Value, steps: Sequence[int], folds: bool = False
    ) -> None:
        """Run the steps on each block of vectors that lie `2 ** level` apart."""
        op, end = self.builder.elementwise, self.end
        gap, span = op("arith.shli", 1, level), op("arith.shli", _BLOCK, level)
        teeth = [op("arith.muli", gap, n) for n in range(_BLOCK)]

        def in_span(number: Value) -> None:
            start = op("arith.addi", part[0], op("arith.muli", number, span))
            mirror = op("arith.addi", op("arith.addi", start, start), op("arith.subi", gap, 1))

            def comb(first: Value) -> None:
                upper = op("arith.subi", mirror, first) if folds else first
                firsts = [first] * (_BLOCK // 2) + [upper] * (_BLOCK // 2)
                places = (op("arith.addi", *pair) for pair in zip(firsts, teeth))
                self._apply([op("arith.minsi", place, end) for place in places], steps)

            self._loop(start, op("arith.minsi", op("arith.addi", start, gap), end), 1, comb)

        whole = op("arith.addi", op("arith.subi", part[1], part[0]), op("arith.subi", span, 1))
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
