"""Emits what a product does to one block of accumulators: each step, and the stores at the end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from npucc.dialects import scalar
from npucc.dialects.index import ZERO, Index
from npucc.dialects.scalar import Scalar
from npucc.dialects.tensor import Access, Space
from npucc.dialects.tile import TileOp
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import BodyEmitter, given
from npucc.passes.cpu.indices import at_lane
from npucc.passes.cpu.points import Point
from npucc.passes.cpu.products.instructions import GroupedMultiplyAdd, MultiplyAdd
from npucc.passes.cpu.products.matching import PackedProduct, outer_conditions
from npucc.passes.cpu.products.prefetch import fetch_beyond
from npucc.passes.cpu.stepping import CopyPlace

Axes = dict[int, Index]

_CHAINS = 4  # epilogues that are computed side by side


@dataclass(frozen=True)
class RegisterBlock:
    """An accumulator for each of `rows` and then each of `vectors`, with other axes at `at`."""

    product: PackedProduct
    evaluator: BodyEmitter
    at: Axes
    rows: list[Axes]
    vectors: list[CopyPlace]

    @cached_property
    def points(self) -> list[Point]:
        vector = self.product.roles.vector
        return [
            Point(self.at | row | {vector: slot.at}, slot.guards)
            for row in self.rows
            for slot in self.vectors
        ]

    def start(self) -> list[Value]:
        """The empty sums. What the end will load and store arrives while they are summed."""
        evaluator, op, last = self.evaluator, self.product.op, self.product.epilogue
        if last is not None:
            evaluator.indices.when(outer_conditions(last), lambda: self._prefetch(last))
        elif op.result.space is Space.GLOBAL:
            self._prefetch(op)
        zero = evaluator.builder.constant((0,) * evaluator.lanes, op.result.dtype)
        return [zero] * len(self.points)

    def step(self, at: Axes, present: Sequence[Index], sums: Sequence[Value]) -> list[Value]:
        """Add one instruction's products to each sum. Only one row's factor is live at a time.

        `at` runs through a group of the depth with `LANE`, and `present` bounds a ragged one.
        """
        roles, earlier, instruction = self.product.roles, iter(sums), self._instruction
        left, first = roles.factors[0], {n: at_lane(index, 0) for n, index in at.items()}
        vectors = [instruction.right(self._right(first, slot), present) for slot in self.vectors]
        rows = (instruction.left(scalar.substitute(left, at | row), present) for row in self.rows)
        return [instruction.add(next(earlier), row, vector) for row in rows for vector in vectors]

    def _right(self, at: Axes, slot: CopyPlace) -> Scalar:
        """The panels are padded to whole vectors, but a scale that lies elsewhere is not."""
        roles = self.product.roles

        def guarded(access: Access) -> Access:
            return (
                access
                if access.tensor is roles.right.tensor
                else replace(access, guards=slot.guards)
            )

        value = scalar.substitute(roles.factors[1], at | {roles.vector: slot.at})
        return scalar.map_accesses(value, guarded) if slot.guards else value

    def fetch_ahead(self, at: Axes) -> None:
        """Ask for the panels' lines a fixed way beyond those that this step loads."""
        roles = self.product.roles
        for slot in self.vectors:
            address = roles.right.address.substitute(at | {roles.vector: slot.at})
            fetch_beyond(self.evaluator.memory, roles.right.tensor, at_lane(address, 0))

    def scaled(
        self, at: Axes, totals: Sequence[Value], summed: Callable[[list[Value]], list[Value]]
    ) -> list[Value]:
        """Add one group to each total. `summed` takes the group's exact sums through its steps."""
        evaluator, instruction = self.evaluator, self._instruction
        assert isinstance(instruction, GroupedMultiplyAdd)
        first = at | {self.product.roles.inner: ZERO}
        start, scale = (scalar.substitute(value, first) for value in self.product.op.values[2:])
        starts = [evaluator.value(point.place(start)) for point in self.points]
        sums = map(instruction.end, summed(list(map(instruction.begin, starts))), starts)
        return [
            evaluator.value(
                scalar.apply("fma", given(x).cast(scale.dtype), point.place(scale), given(total))
            )
            for point, x, total in zip(self.points, sums, totals)
        ]

    @cached_property
    def _instruction(self) -> MultiplyAdd | GroupedMultiplyAdd:
        unit, evaluator = self.product.unit, self.evaluator
        if unit.k == 1:
            return MultiplyAdd(evaluator)
        is_unsigned = self.product.roles.right.tensor.dtype.is_unsigned
        return GroupedMultiplyAdd(evaluator, unit, is_unsigned)

    def finish(self, sums: Sequence[Value]) -> None:
        evaluator, op, last = self.evaluator, self.product.op, self.product.epilogue
        places = [point.target(op) for point in self.points]
        if op.resume:
            sums = [evaluator.value(self._load(at) + given(x)) for at, x in zip(places, sums)]

        def store() -> list[Value]:
            for place, total in zip(places, sums):
                evaluator.memory.store(place, total, evaluator.lanes)
            return []

        def apply(last: TileOp) -> list[Value]:
            self._apply(last, sums)
            return store() if self.product.keeps_sums else []

        if last is None:
            store()
        elif when := outer_conditions(last):
            evaluator.builder.branch(evaluator.indices.holds(when), [], lambda: apply(last), store)
        else:
            apply(last)

    def _apply(self, last: TileOp, sums: Sequence[Value]) -> None:
        evaluator, result = self.evaluator, self.product.op.result
        terms = [point.term(last) for point in self.points]
        known = {
            node: total
            for term, total in zip(terms, sums)
            for node in scalar.walk(term)
            if node.op == "read" and node.detail.tensor is result
        }
        for first in range(0, len(terms), _CHAINS):
            values = evaluator.values(terms[first : first + _CHAINS], known)
            for point, value in zip(self.points[first:], values):
                evaluator.memory.store(point.target(last), value, evaluator.lanes)

    def _prefetch(self, op: TileOp) -> None:
        roles = self.product.roles
        for access in (op.write, *(op.reads if op is self.product.epilogue else ())):
            spread = roles.vector in access.axes and not access.axes.isdisjoint(roles.rows)
            if spread and access.tensor.space is Space.GLOBAL:
                starts = [at_lane(access.address.substitute(p.axes), 0) for p in self.points]
                self.evaluator.memory.prefetch(access.tensor, starts)

    def _load(self, access: Access) -> Scalar:
        return given(self.evaluator.memory.load(access, (), self.evaluator.lanes))
