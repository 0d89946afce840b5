"""Emits a packed contraction as blocks of rows and vectors that stay in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects import scalar
from npucc.dialects.index import (
    Index,
    axis,
    conditions,
    dot,
    product,
    unflatten,
)
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.dialects.tile import TileOp
from npucc.passes.contract.prefetch import Prefetcher
from npucc.passes.contract.roles import BLOCK_ROWS, matrix_roles, packed_width
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import Evaluator, given
from npucc.passes.cpu.indices import LANE
from npucc.passes.cpu.stepping import Slot, Stepper, bound_from

Axes = dict[int, Index]
State = list[Value]

_UNROLL = 4
_WHOLE_WINDOW = 9  # taps that are unrolled, because so short a loop would cost more than its body


def is_packed_product(op: TileOp, target: Target) -> bool:
    roles = matrix_roles(op)
    return roles is not None and packed_width(roles, target) is not None


@dataclass(frozen=True)
class _Block:
    """One register block: where each row is, and the columns in each vector."""

    at: Axes
    rows: list[Axes]
    vectors: list[Slot]
    prefetches: list[Value]
    unrolled: dict[int, int]


class Microkernel:
    """The loops are batch, rows, columns and depth, from the outside in.

    All the row axes count as one, so a block may span the end of an image's row. The state of the
    parallel loops is the number of blocks done, which paces the prefetches.
    """

    def __init__(
        self, op: TileOp, writers: Mapping[Tensor, TileOp], evaluator: Evaluator, target: Target
    ) -> None:
        """`writers` are the ops beside `op`, one of which may pack its streamed operand."""
        roles = matrix_roles(op)
        assert roles is not None
        self.op, self.roles, self.width = op, roles, packed_width(roles, target) or 0
        self.evaluator, self.memory, self.lanes = evaluator, evaluator.memory, evaluator.lanes
        self.builder, self.indices = evaluator.builder, evaluator.indices

        bounded = [n for n, row in enumerate(roles.rows) if any(row in c.axes for c in op.where)]
        first = max(bounded, default=0)
        self.outer, self.rows = [*roles.batch, *roles.rows[:first]], roles.rows[first:]
        self.order = [*self.outer, *self.rows, *roles.columns, *roles.depth]
        self.unrolled = self._unrolling()
        self.interval = min(_UNROLL, math.prod(self.unrolled.values()))
        self.prefetcher = self._prefetcher(writers.get(roles.streamed.tensor))

    def emit(self) -> None:
        def body() -> State:
            self._loops(self.outer, {}, [self.builder.constant(0)], self._all_rows)
            return []

        if outside := [c for c in self.op.where if c.axes.isdisjoint(self.order)]:
            self.builder.branch(self.indices.holds(outside), [], body)
        else:
            body()

    def _unrolling(self) -> dict[int, int]:
        copies: dict[int, int] = {}
        for position in reversed(self.roles.depth):
            extent = self.roles.extents[position].constant
            bounded = any(position in condition.axes for condition in self.op.where)
            if not extent or bounded or extent * math.prod(copies.values()) > _WHOLE_WINDOW:
                return copies or {position: _UNROLL}
            copies[position] = extent
        return copies

    def _prefetcher(self, packing: TileOp | None) -> Prefetcher | None:
        roles, width = self.roles, self.width
        if packing is not None and packing.term.op == "read":
            source, extents = packing.term.detail, dict(enumerate(packing.extents, packing.depth))
            address = source.address
        else:
            source, panels = roles.streamed, roles.extents[roles.vector].ceil_div(width)
            extents = roles.extents | {roles.vector: panels, LANE: Index.of(width)}
            column = axis(roles.vector, panels) * width + axis(LANE, width)
            address = source.address.substitute({roles.vector: column})
        hints = {n: max(1, extent.hint) for n, extent in roles.extents.items()}
        blocks = math.ceil(math.prod(hints[n] for n in self.rows) / BLOCK_ROWS)
        blocks *= math.ceil(hints[roles.vector] / width)
        blocks *= math.prod(hints[n] for n in (*self.outer, *roles.columns[:-1]))
        steps = math.prod(hints[n] for n in roles.depth)
        return Prefetcher.plan(
            self.memory, source.tensor, address, extents, blocks, steps, self.interval
        )

    def _bounds(self, position: int, at: Axes) -> tuple[list[Index], list[Index]]:
        """The starts and stops from the conditions whose innermost axis this is."""
        inside = self.order[self.order.index(position) + 1 :]
        own = (c for c in self.op.where if position in c.axes and c.axes.isdisjoint(inside))
        bounds = [bound_from(condition.substitute(at), position) or ([], []) for condition in own]
        return [x for b in bounds for x in b[0]], [x for b in bounds for x in b[1]]

    def _loops(
        self,
        axes: Sequence[int],
        at: Axes,
        state: State,
        body: Callable[[Axes, State], State],
        unrolled: dict[int, int] | None = None,
    ) -> State:
        if not axes:
            return body(at, state)
        position, copies = axes[0], (unrolled or {}).get(axes[0], 1)

        def step(slots: list[Slot], state: State) -> State:
            for slot in slots:
                state = self._loops(axes[1:], at | {position: slot.at}, state, body, unrolled)
            return state

        stepper = Stepper(self.indices, self.roles.extents[position], 1, copies, repeatable=False)
        return stepper.run(*self._bounds(position, at), state, step)

    def _cover(
        self,
        axes: Sequence[int],
        at: Axes,
        size: int,
        state: State,
        block: Callable[[Index, Index, State], State],
    ) -> State:
        """Call `block(first, count, state)` on runs of `size` points, and then on what is left."""
        builder, indices = self.builder, self.indices
        extents = [self.roles.extents[position] for position in axes]
        stops = self._bounds(axes[0], at)[1] if axes else []
        lengths = [product(extents), *(stop * product(extents[1:]) for stop in stops)]
        length = reduce(partial(builder.elementwise, "arith.minsi"), map(indices.value, lengths))
        trips, most = builder.elementwise("arith.divui", length, size), lengths[0] // size

        def whole(counter: Value, state: State) -> State:
            return block(indices.bind(counter, most) * size, Index.of(size), state)

        if most != 0:
            state = builder.loop(builder.constant(0), trips, 1, state, whole)
        rest = builder.elementwise("arith.remui", length, size)
        first = indices.bind(trips, most + 1) * size
        tails = _remainders(lengths, size)
        if tails is None and axes[-1] == self.roles.vector:
            tail = partial(block, first, indices.bind(rest, Index.of(size)), state)
            return builder.branch(builder.compare(CmpIPredicate.ne, rest, 0), state, tail)
        for count in range(1, size) if tails is None else tails:
            tail = partial(block, first, Index.of(count), state)
            state = builder.branch(builder.compare(CmpIPredicate.eq, rest, count), state, tail)
        return state

    def _all_rows(self, at: Axes, state: State) -> State:
        extents = [self.roles.extents[position] for position in self.rows]

        def some_rows(first: Index, count: Index, state: State) -> State:
            places = (unflatten(first + row, extents) for row in range(count.hint))
            rows = [dict(zip(self.rows, map(self._named, place, extents))) for place in places]
            return self._loops(self.roles.columns[:-1], at, state, partial(all_columns, rows))

        def all_columns(rows: list[Axes], at: Axes, state: State) -> State:
            block = partial(self._block, at, rows)
            return self._cover([self.roles.vector], at, self.width, state, block)

        return self._cover(self.rows, at, BLOCK_ROWS, state, some_rows)

    def _named(self, coordinate: Index, extent: Index) -> Index:
        """One axis in place of a row's divisions, so that each address holds a single term."""
        if not coordinate.quotients:
            return coordinate
        return self.indices.bind(self.indices.value(coordinate), extent)

    def _block(self, at: Axes, rows: list[Axes], first: Index, count: Index, state: State) -> State:
        builder, op, (number,) = self.builder, self.op, state
        lane = axis(LANE, self.lanes)
        vectors = [
            Slot(first + start + lane, conditions([count - 1 - start - lane]))
            for start in range(0, count.constant or self.width, self.lanes)
        ]
        full = count == self.width and len(rows) == BLOCK_ROWS
        busy = full or product(self.roles.extents[n] for n in self.rows).hint < 4 * BLOCK_ROWS
        prefetches = self.prefetcher.pointers(number) if self.prefetcher and busy else []
        block = _Block(at, rows, vectors, prefetches, self.unrolled if busy else {})
        zero = builder.constant((0.0,) * self.lanes, op.result.dtype)
        with builder.loads_stay_inside():
            sums = [zero] * (len(rows) * len(vectors))
            step = partial(self._step, block)
            sums = self._loops(self.roles.depth, at, sums, step, block.unrolled)
            for total, (row, vector) in zip(sums, ((r, v) for r in rows for v in vectors)):
                place = _placed(op.write, at | row | {self.roles.vector: vector.at})
                place = Access(op.result, place.indices, vector.guards)
                if op.resume:
                    earlier = self.memory.load(place, (), self.lanes)
                    total = self.evaluator.value(given(earlier) + given(total))
                self.memory.store(place, total, self.lanes)
        return [builder.elementwise("arith.addi", number, 1)] if busy else state

    def _step(self, block: _Block, at: Axes, sums: State) -> State:
        """One product added to each accumulator."""
        roles, load = self.roles, partial(self.memory.load, lookups=(), lanes=self.lanes)
        if self.prefetcher and block.prefetches:
            extents = [Index.of(max(1, roles.extents[n].hint)) for n in roles.depth]
            step = dot((at[n] for n in roles.depth), dense_strides(extents))
            if step.offset % self.interval == 0:
                self.prefetcher.fetch(block.prefetches, step)
        streamed = _placed(roles.streamed, at)
        vectors = [given(load(_placed(streamed, {roles.vector: v.at}))) for v in block.vectors]
        broadcast, earlier, results = _placed(roles.broadcast, at), iter(sums), []
        for row in block.rows:
            factor = given(load(_placed(broadcast, row)))
            fused = (
                scalar.apply("fma", factor, vector, given(next(earlier))) for vector in vectors
            )
            results += map(self.evaluator.value, fused)
        return results


def _placed(access: Access, axes: Axes) -> Access:
    return access.map_indices(lambda index: index.substitute(axes))


def _remainders(lengths: Sequence[Index], size: int) -> list[int] | None:
    """What can be left of the least of `lengths` after blocks of `size`, if that is known.

    The first is a whole tile's, and the others are shorter only on the last tile.
    """
    ends = [length.lower for length in lengths]
    known = [end.constant for end in ends if end is not None and end.constant is not None]
    return sorted({end % size for end in known} - {0}) if len(known) == len(ends) else None
