"""Covers one axis with steps: whole blocks in a loop, then what is left, then a ragged vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects.index import ZERO, Index, axis, bounds, conditions, is_bound
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.indices import LANE, Indices


@dataclass(frozen=True)
class CopyPlace:
    """One copy's place on the axis. The lanes where a guard is negative are past the end."""

    at: Index
    guards: tuple[Index, ...] = ()


StepBody = Callable[[list[CopyPlace], list[Value]], list[Value]]


@dataclass(frozen=True)
class Stepper:
    """`lanes` is one for an axis that is not the vector axis.

    With `repeatable`, computing a point twice does no harm, so the last vector moves back to end
    with the axis and needs no mask.
    """

    indices: Indices
    extent: Index
    lanes: int
    copies: int
    repeatable: bool

    def run(
        self, starts: Sequence[Index], stops: Sequence[Index], state: list[Value], step: StepBody
    ) -> list[Value]:
        """Cover the axis from the greatest of `starts` to the least of `stops`."""
        ends = [self.extent, *stops]
        if all(bound.constant is not None for bound in (*starts, *ends)):
            first, last = max([0, *(x.hint for x in starts)]), min(x.hint for x in ends)
            return self._known(first, last, state, step)
        start, stop = self.indices.greatest([ZERO, *starts]), self.indices.least(ends)
        stop = (
            self.indices.builder.elementwise("arith.maxsi", stop, start)
            if stops or starts
            else stop
        )
        return self._unknown(start, stop, state, step)

    def _known(self, start: int, stop: int, state: list[Value], step: StepBody) -> list[Value]:
        builder, block = self.indices.builder, self.lanes * self.copies
        trips = max(0, stop - start) // block
        if trips > 1:

            def body(counter: Value, state: list[Value]) -> list[Value]:
                return step(
                    self._slots(self.indices.bind(counter, Index.of(trips)) * block + start), state
                )

            state = builder.loop(builder.constant(0), builder.constant(trips), 1, state, body)
        slots = [
            CopyPlace(self._lane + min(at, stop - self.lanes))
            if self.repeatable and stop - start >= self.lanes
            else CopyPlace(self._lane + at, conditions([stop - 1 - at - self._lane]))
            for at in range(start + trips * block * (trips > 1), stop, self.lanes)
        ]
        for first in range(0, len(slots), self.copies):
            state = step(slots[first : first + self.copies], state)
        return state

    def _unknown(
        self, start: Value, stop: Value, state: list[Value], step: StepBody
    ) -> list[Value]:
        builder, lanes = self.indices.builder, self.lanes
        op, length = builder.elementwise, builder.elementwise("arith.subi", stop, start)

        def blocks(first: Value, copies: int, state: list[Value]) -> tuple[Value, list[Value]]:
            size = copies * lanes
            last = op("arith.subi", stop, op("arith.remui", length, size))

            def body(at: Value, state: list[Value]) -> list[Value]:
                return step(self._slots(self._bound(at, size), copies), state)

            return last, self._loop(first, last, size, state, body)

        def ragged(at: Value, state: list[Value]) -> list[Value]:
            left = self.indices.bind(op("arith.subi", stop, at), Index.of(lanes))
            slot = CopyPlace(self._bound(at, 1) + self._lane, (left - 1 - self._lane,))
            return builder.branch(
                builder.compare(CmpIPredicate.slt, at, stop), state, lambda: step([slot], state)
            )

        done = start
        if self.copies > 1 and self._may_hold(self.copies * lanes):
            done, state = blocks(done, self.copies, state)
        if not self._may_hold(lanes):
            return ragged(done, state)
        if lanes == 1 or not self.repeatable:
            done, state = blocks(done, 1, state)
            return state if lanes == 1 else ragged(done, state)

        def moved_back(at: Value, state: list[Value]) -> list[Value]:
            at = op("arith.minsi", at, op("arith.subi", stop, lanes))
            return step(self._slots(self._bound(at, lanes), 1), state)

        return builder.branch(
            builder.compare(CmpIPredicate.sge, length, lanes),
            state,
            lambda: self._loop(done, stop, lanes, state, moved_back),
            lambda: ragged(start, state),
        )

    def _loop(
        self,
        start: Value,
        stop: Value,
        step: int,
        state: list[Value],
        body: Callable[[Value, list[Value]], list[Value]],
    ) -> list[Value]:
        """A load is safe only if the body runs, so it may leave the loop but not this test."""
        builder = self.indices.builder
        runs = builder.compare(CmpIPredicate.slt, start, stop)
        return builder.branch(runs, state, lambda: builder.loop(start, stop, step, state, body))

    @property
    def _lane(self) -> Index:
        return axis(LANE, self.lanes)

    def _may_hold(self, size: int) -> bool:
        return self.extent.limit is None or self.extent.limit >= size

    def _bound(self, at: Value, size: int) -> Index:
        """`at` as an axis, knowing that `size` points fit after it."""
        return self.indices.bind(at, self.extent - size + 1)

    def _slots(self, first: Index, copies: int | None = None) -> list[CopyPlace]:
        return [
            CopyPlace(first + n * self.lanes + self._lane) for n in range(copies or self.copies)
        ]


def bound_from(condition: Index, position: int) -> tuple[list[Index], list[Index]] | None:
    """The start or the stop that `condition >= 0` sets for an axis, if it is that simple."""
    simple = is_bound(condition, position) and LANE not in condition.axes
    return bounds([condition], position) if simple else None
