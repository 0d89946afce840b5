"""Emits a packed contraction as blocks of rows and vectors that stay in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects.index import Index, axis, conditions, dot, product, unflatten
from npucc.dialects.tensor import dense_strides
from npucc.passes.analysis.roles import slowest_first
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import Evaluator
from npucc.passes.cpu.indices import LANE
from npucc.passes.cpu.products.matching import Product, outer_conditions
from npucc.passes.cpu.products.prefetch import Prefetcher
from npucc.passes.cpu.products.register_block import Axes, RegisterBlock
from npucc.passes.cpu.stepping import Slot, Stepper, bound_from

State = list[Value]

_UNROLL = 4


class Microkernel:
    """The loops are batch, rows, columns and depth, from the outside in.

    All the row axes count as one, so a block may span the end of an image's row. The state of the
    parallel loops is the number of blocks done, which paces the prefetches.
    """

    def __init__(self, found: Product, evaluator: Evaluator) -> None:
        self.product, self.op, self.roles, self.width = found, found.op, found.roles, found.width
        self.evaluator, self.builder, self.indices = evaluator, evaluator.builder, evaluator.indices
        roles, bounded = found.roles, {n for condition in found.op.where for n in condition.axes}
        first = max((n for n, row in enumerate(roles.rows) if row in bounded), default=0)
        self.outer, self.rows = [*roles.batch, *roles.rows[:first]], roles.rows[first:]
        self.depth = slowest_first(roles.depth, roles.left)
        self.order = [*self.outer, *self.rows, *roles.columns, *self.depth]
        self.unroll = self._unrolling()
        self.prefetcher = self._prefetcher()

    def emit(self) -> None:
        self.indices.when(
            outer_conditions(self.op),
            lambda: self._loops(self.outer, {}, [self.builder.constant(0)], self._all_rows),
        )

    def _unrolling(self) -> int:
        """Steps that share an element would keep it in a register, and there is none to spare."""
        if not self.depth:
            return 1
        inner, address = self.depth[-1], self.roles.left.address
        step, *rows = (address.stride(n) for n in (inner, *self.rows[-1:]))
        apart = (abs(row.hint) // abs(step.hint) for row in rows if row and step and step.hint)
        extent = self.roles.extents[inner].constant
        most = extent if extent and extent < 2 * _UNROLL else _UNROLL
        return min([most, *(distance for distance in apart if distance)])

    def _prefetcher(self) -> Prefetcher | None:
        roles, width, packing = self.roles, self.width, self.product.packing
        if packing is not None and packing.term.op == "read":
            source, extents = packing.term.detail, dict(enumerate(packing.extents, packing.depth))
            address = source.address
        else:
            source, panels = roles.right, roles.extents[roles.vector].ceil_div(width)
            extents = roles.extents | {roles.vector: panels, LANE: Index.of(width)}
            column = axis(roles.vector, panels) * width + axis(LANE, width)
            address = source.address.substitute({roles.vector: column})
        hints = {n: max(1, extent.hint) for n, extent in roles.extents.items()}
        blocks = math.ceil(math.prod(hints[n] for n in self.rows) / self.product.unit.rows)
        blocks *= math.ceil(hints[roles.vector] / width)
        blocks *= math.prod(hints[n] for n in (*self.outer, *roles.columns[:-1]))
        steps = math.prod(hints[n] for n in roles.depth)
        return Prefetcher.plan(
            self.evaluator.memory, source.tensor, address, extents, blocks, steps, self.unroll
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
        unroll: int = 1,
    ) -> State:
        if not axes:
            return body(at, state)
        position, copies = axes[0], 1 if axes[1:] else unroll

        def step(slots: list[Slot], state: State) -> State:
            for slot in slots:
                state = self._loops(axes[1:], at | {position: slot.at}, state, body, unroll)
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
        length = indices.least(lengths)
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

        return self._cover(self.rows, at, self.product.unit.rows, state, some_rows)

    def _named(self, coordinate: Index, extent: Index) -> Index:
        """One axis in place of a row's divisions, so that each address holds a single term."""
        if not coordinate.quotients:
            return coordinate
        return self.indices.bind(self.indices.value(coordinate), extent)

    def _block(self, at: Axes, rows: list[Axes], first: Index, count: Index, state: State) -> State:
        lanes, extents, (number,) = self.evaluator.lanes, self.roles.extents, state
        lane = axis(LANE, lanes)
        vectors = [
            Slot(first + start + lane, conditions([count - 1 - start - lane]))
            for start in range(0, count.constant or self.width, lanes)
        ]
        block = RegisterBlock(self.product, self.evaluator, at, rows, vectors)
        # Blocks at the edges are too few to be worth more code, unless all of them are.
        few_rows = product(extents[n] for n in self.rows).hint < 2 * self.product.unit.rows
        is_common = count == self.width and (len(rows) == self.product.unit.rows or few_rows)
        prefetcher = self.prefetcher if is_common else None
        pointers = prefetcher.pointers(number) if prefetcher else []
        strides = dense_strides([Index.of(max(1, extents[n].hint)) for n in self.depth])

        def step(at: Axes, sums: State) -> State:
            done = dot((at[position] for position in self.depth), strides)
            if prefetcher and done.offset % self.unroll == 0:
                prefetcher.fetch(pointers, done)
            return block.step(at, sums)

        with self.builder.loads_stay_inside():
            unroll = self.unroll if is_common else 1
            block.finish(self._loops(self.depth, at, block.start(), step, unroll))
        return [self.builder.elementwise("arith.addi", number, 1)] if prefetcher else state


def _remainders(lengths: Sequence[Index], size: int) -> list[int] | None:
    """What can be left of the least of `lengths` after blocks of `size`, if that is known.

    The first is a whole tile's, and the others are shorter only on the last tile.
    """
    ends = [length.lower for length in lengths]
    known = [end.constant for end in ends if end is not None and end.constant is not None]
    return sorted({end % size for end in known} - {0}) if len(known) == len(ends) else None
