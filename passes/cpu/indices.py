"""Computes indices and conditions. One more axis, `LANE`, runs across the lanes of a vector."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from operator import attrgetter

from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects.dtypes import DType
from npucc.dialects.index import Axis, Index, Quotient, Size, axis
from npucc.dialects.index_walk import IndexWalk
from npucc.passes.cpu.builder import LlvmBuilder, Value

LANE = 999
_FAR = 2**30  # further than any lane moves an index
_DEPTH = attrgetter("depth")  # in this order, what changes least is computed outside the loops


class Indices(IndexWalk[Value]):
    def __init__(self, builder: LlvmBuilder, sizes: Value) -> None:
        self.builder, self._sizes = builder, sizes
        self.axes: dict[int, Value] = {}
        self._positions = itertools.count(LANE + 1)

    def bind(self, value: Value, extent: Index) -> Index:
        """A new axis that stands for `value`, which is known to be in `range(extent)`."""
        position = next(self._positions)
        self.axes[position] = value
        return axis(position, extent)

    def value(self, index: Index, dtype: DType = DType.I64) -> Value:
        add = partial(self.builder.elementwise, "arith.addi")
        if LANE not in index.axes:
            return self._resized(self.index(index), dtype)
        # What differs between lanes only by constants is one constant vector.
        first = at_lane(index, 0)
        base = first - first.offset
        if (offsets := constant_lanes(index - base)) is not None:
            vector = self.builder.constant(tuple(offsets), dtype)
            return vector if base == 0 else add(self.value(base, dtype), vector)
        rest, varying = index.split([LANE])
        vectors = [self._scaled(self._lanes(atom, dtype), n) for atom, n in varying.items()]
        return reduce(add, [self.value(rest, dtype), *vectors] if rest != 0 else vectors)

    def terms(self, index: Index) -> list[Value]:
        """Values that add up to `index`: the least often changing first, and a constant last."""
        return self._summands(self.products(index), index.offset)

    def axis(self, atom: Axis) -> Value:
        return self.axes[atom.position]

    def size(self, atom: Size) -> Value:
        # Sizes never change, so this load may go anywhere.
        pointer = self.builder.offset(self._sizes, self.builder.constant(atom.number), DType.I64)
        return self.builder.pure("llvm.load", DType.I64, 0, [pointer])

    def quotient(self, atom: Quotient) -> Value:
        """In 32 bits if it varies between lanes and is sure to fit."""
        op = self.builder.elementwise
        narrow = LANE in atom.dividend.axes and is_small(atom.dividend) and is_small(atom.divisor)
        dtype = DType.I32 if narrow else DType.I64
        dividend, divisor = self.value(atom.dividend, dtype), self.value(atom.divisor, dtype)
        if atom.divisor.constant is None:
            divisor = op("arith.maxsi", divisor, 1)
        if atom.dividend.nonnegative:
            return op("arith.divui", dividend, divisor)
        sign = op("arith.shrsi", dividend, dtype.bits - 1)
        return op("arith.xori", op("arith.divui", op("arith.xori", dividend, sign), divisor), sign)

    def product(self, factors: list[Value], scale: int) -> Value:
        factors += [self.builder.constant(scale)] * (scale != 1)
        return reduce(partial(self.builder.elementwise, "arith.muli"), sorted(factors, key=_DEPTH))

    def sum(self, terms: list[Value], offset: int) -> Value:
        add = partial(self.builder.elementwise, "arith.addi")
        return reduce(add, self._summands(terms, offset))

    def least(self, indices: Iterable[Index]) -> Value:
        return reduce(partial(self.builder.elementwise, "arith.minsi"), map(self.value, indices))

    def greatest(self, indices: Iterable[Index]) -> Value:
        return reduce(partial(self.builder.elementwise, "arith.maxsi"), map(self.value, indices))

    def holds(self, conditions: Iterable[Index]) -> Value:
        tests = sorted(map(self._nonnegative, conditions), key=lambda x: (x.lanes, x.depth))
        return reduce(partial(self.builder.elementwise, "arith.andi"), tests)

    def when(self, conditions: Sequence[Index], emit: Callable[[], object]) -> None:
        """Emit code that runs only if the conditions hold."""

        def arm() -> list[Value]:
            emit()
            return []

        self.builder.branch(self.holds(conditions), [], arm) if conditions else arm()

    def _nonnegative(self, index: Index) -> Value:
        builder = self.builder
        if index.axes == {LANE} and (mask := constant_lanes(index)) is not None:
            return builder.constant(tuple(value >= 0 for value in mask), DType.BOOL)
        if (columns := self._in_columns(index)) is not None:
            return columns
        first = at_lane(index, 0)
        offsets = constant_lanes(index - first)
        if not offsets or max(map(abs, offsets)) >= _FAR:
            return builder.compare(CmpIPredicate.sge, self.value(index), 0)
        # Only the sign matters, so clamping lets the lanes be compared in 32 bits.
        start = self.value(first)
        if not is_small(first):
            start = builder.elementwise("arith.maxsi", start, -_FAR)
            start = builder.elementwise("arith.minsi", start, _FAR)
        steps = builder.constant(tuple(-offset - 1 for offset in offsets), DType.I32)
        return builder.compare(CmpIPredicate.sgt, self._resized(start, DType.I32), steps)

    def _in_columns(self, index: Index) -> Value | None:
        """A test of the remainder of lanes that count up, which takes one scalar division."""
        if len(index.quotients) != 1 or not (width := index.quotients[0].divisor.constant):
            return None
        op, points = self.builder.elementwise, index.quotients[0].dividend
        sign = next((n for n in (1, -1) if (index - points % width * n).constant is not None), 0)
        if not sign or points.stride(LANE) != 1 or max(width, abs(index.offset)) >= _FAR:
            return None
        steps = self.builder.constant(tuple(n % width for n in range(lanes_of(points))), DType.I32)
        columns = op("arith.addi", self.value(at_lane(points, 0) % width, DType.I32), steps)
        columns = op("arith.minui", columns, op("arith.subi", columns, width))
        rest = (index - points % width * sign).hint
        if sign > 0:
            return self.builder.compare(CmpIPredicate.sge, columns, -rest)
        return self.builder.compare(CmpIPredicate.sle, columns, rest)

    def _summands(self, terms: list[Value], offset: int) -> list[Value]:
        constant = [self.builder.constant(offset)] * (offset != 0 or not terms)
        return sorted(terms, key=_DEPTH) + constant

    def _lanes(self, atom: Axis | Quotient, dtype: DType) -> Value:
        if isinstance(atom, Quotient):
            return self._resized(self.quotient(atom), dtype)
        return self.builder.constant(tuple(range(atom.extent.hint)), dtype)

    def _scaled(self, value: Value, scale: Index) -> Value:
        if scale == 1:
            return value
        return self.builder.elementwise(
            "arith.muli", value, self.value(scale, value.dtype or DType.I64)
        )

    def _resized(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        name = "arith.trunci" if dtype is DType.I32 else "arith.extsi"
        return self.builder.elementwise(name, value, dtype=dtype)


def is_small(index: Index) -> bool:
    return all(limit is not None and limit < _FAR for limit in (index.limit, (-index).limit))


def lanes_of(index: Index) -> int:
    """How many lanes `index` varies over; zero if it is the same in all."""
    for atom in index.parts:
        if isinstance(atom, Axis) and atom.position == LANE:
            return atom.extent.hint
    return max((lanes_of(quotient.dividend) for quotient in index.quotients), default=0)


def at_lane(index: Index, lane: int) -> Index:
    return index.substitute({LANE: Index.of(lane)})


def constant_lanes(index: Index) -> list[int] | None:
    """The value in each lane, if they are all known."""
    if index.axes - {LANE} or (not index.axes and index.constant is None):
        return None
    values = [at_lane(index, lane).constant for lane in range(lanes_of(index))]
    return None if None in values else [value or 0 for value in values]
