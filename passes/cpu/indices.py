"""Computes indices and conditions. One more axis, `LANE`, runs across the lanes of a vector."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects.dtypes import DType
from npucc.dialects.index import Atom, Axis, Index, Quotient, axis
from npucc.passes.cpu.builder import Builder, Value

LANE = 999
_FAR = 2**30  # further than any lane moves an index


class Indices:
    def __init__(self, builder: Builder, sizes: Value) -> None:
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
            return self._resized(reduce(add, self.terms(index)), dtype)
        # What differs between lanes only by constants is one constant vector.
        first = at_lane(index, 0)
        base = first - first.offset
        if (offsets := constant_lanes(index - base)) is not None:
            vector = self.builder.constant(tuple(offsets), dtype)
            return vector if base == 0 else add(self.value(base, dtype), vector)
        parts = ((Index.of(atom), atom, scale) for atom, scale in index.parts.items() if atom)
        varying = [part for part in parts if LANE in part[0].axes]
        vectors = [self._scaled(self._atom(atom, dtype), scale) for _, atom, scale in varying]
        rest = index - sum(term * scale for term, _, scale in varying)
        return reduce(add, [self.value(rest, dtype), *vectors] if rest != 0 else vectors)

    def terms(self, index: Index) -> list[Value]:
        """Values that add up to `index`: the least often changing first, and a constant last."""
        multiply = partial(self.builder.elementwise, "arith.muli")
        terms = []
        for atoms, scale in index.terms:
            if atoms:
                factors = [self._atom(atom, DType.I64) for atom in atoms]
                factors += [self.builder.constant(scale)] * (scale != 1)
                terms.append(reduce(multiply, sorted(factors, key=lambda value: value.depth)))
        terms.sort(key=lambda value: value.depth)
        return terms + [self.builder.constant(index.offset)] * (index.offset != 0 or not terms)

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

    def _atom(self, atom: Atom, dtype: DType) -> Value:
        builder = self.builder
        if isinstance(atom, Quotient):
            return self._resized(self._quotient(atom), dtype)
        if isinstance(atom, Axis):
            if atom.position == LANE:
                return builder.constant(tuple(range(atom.extent.hint)), dtype)
            return self.axes[atom.position]
        # Sizes never change, so this load may go anywhere.
        pointer = builder.offset(self._sizes, builder.constant(atom.number), DType.I64)
        return builder.pure("llvm.load", DType.I64, 0, [pointer])

    def _quotient(self, quotient: Quotient) -> Value:
        op = self.builder.elementwise
        narrow = LANE in quotient.dividend.axes and is_small(quotient.dividend)
        dtype = DType.I32 if narrow and is_small(quotient.divisor) else DType.I64
        dividend, divisor = (
            self.value(quotient.dividend, dtype),
            self.value(quotient.divisor, dtype),
        )
        if quotient.divisor.constant is None:
            divisor = op("arith.maxsi", divisor, 1)  # it is computed even for an empty tensor
        if quotient.dividend.nonnegative:
            return op("arith.divui", dividend, divisor)
        sign = op("arith.shrsi", dividend, dtype.bits - 1)
        return op("arith.xori", op("arith.divui", op("arith.xori", dividend, sign), divisor), sign)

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
