"""Emits a packed contraction as blocks of rows and vectors that stay in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects.index import ZERO, Index, axis, conditions, dot, product, unflatten
from npucc.dialects.tensor import dense_strides
from npucc.passes.analysis.roles import panel_axes, slowest_first
from npucc.passes.analysis.unpacking import nibbles_in
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import BodyEmitter
from npucc.passes.cpu.indices import LANE
from npucc.passes.cpu.memory import LINE_BYTES
from npucc.passes.cpu.products.instructions import adds_integers_apart
from npucc.passes.cpu.products.matching import PackedProduct, outer_conditions
from npucc.passes.cpu.products.prefetch import Prefetcher, is_worth_fetching
from npucc.passes.cpu.products.register_block import Axes, RegisterBlock
from npucc.passes.cpu.products.words import emit_alone, in_words
from npucc.passes.cpu.stepping import CopyPlace, Stepper, bound_from

Carried = list[Value]
DepthStep = Callable[[Axes, Sequence[Index], Carried], Carried]
PanelBody = Callable[[Axes, Index, Index, Carried], Carried]

_UNROLL = 4


class Microkernel:
    """The loops are batch, then rows and columns in either order, then depth.

    All the row axes count as one, so a block may span the end of an image's row. The state of the
    parallel loops is the number of blocks done, which paces the prefetches.
    """

    def __init__(self, found: PackedProduct, evaluator: BodyEmitter) -> None:
        self.product, self.op, self.roles, self.width = found, found.op, found.roles, found.width
        self.evaluator, self.builder, self.indices = evaluator, evaluator.builder, evaluator.indices
        roles, bounded = found.roles, {n for condition in found.op.where for n in condition.axes}
        first = max((n for n, row in enumerate(roles.rows) if row in bounded), default=0)
        self.outer, self.rows = [*roles.batch, *roles.rows[:first]], roles.rows[first:]
        self.depth, self.k = slowest_first(sorted(roles.depth), roles.left), found.unit.k
        self.steps = [roles.extents[position] for position in self.depth]
        self.steps[-1:] = [extent.ceil_div(self.k) for extent in self.steps[-1:]]
        self.order = [*self.outer, *self.rows, *roles.columns, *self.depth]
        # The steps that share a byte are taken together, so that their shifts are constants.
        self.least_unroll = 2 if nibbles_in(roles.factors[1]) else 1
        self.unroll = max(self.least_unroll, self._unrolling())
        # One block of rows uses each panel once, so the panels stream through at memory's speed.
        rows = product(roles.extents[position] for position in roles.rows).limit or math.inf
        self.streams = rows <= found.unit.rows and is_worth_fetching(roles.right.tensor)
        self.prefetcher = None if self.streams else self._prefetcher()

    def emit(self) -> None:
        evaluator, packing = self.evaluator, self.product.packing
        if packing is not None and self.product.packs:
            emit_alone(in_words(packing, evaluator.memory), evaluator)
        self.indices.when(
            outer_conditions(self.op),
            lambda: self._loops(self.outer, {}, [self.builder.constant(0)], self._all_blocks),
        )

    def _unrolling(self) -> int:
        """Steps that share an element would keep it in a register, and there is none to spare."""
        if not self.depth or adds_integers_apart(self.product.unit):
            return 1
        inner, address = self.depth[-1], self.roles.left.address
        step, *rows = (address.stride(n) for n in (inner, *self.rows[-1:]))
        stride = abs(step.hint) * self.k if step else 0
        apart = (abs(row.hint) // stride for row in rows if row and stride)
        extent = self.steps[-1].constant
        whole = extent and extent < 2 * _UNROLL + self.op.is_scaled
        most = extent if extent and whole else _UNROLL
        return min([most, *(distance for distance in apart if distance)])

    def _prefetcher(self) -> Prefetcher | None:
        roles, width, packing = self.roles, self.width, self.product.packing
        if packing is not None and packing.term.op == "read":
            source, extents = packing.term.detail, dict(enumerate(packing.extents, packing.depth))
            address = source.address
        else:
            source, panels = roles.right, roles.extents[roles.vector].ceil_div(width)
            extents = roles.extents | dict(zip(self.depth, self.steps))
            extents |= {roles.vector: panels, LANE: Index.of(width * self.k)}
            runs = panel_axes(roles, self.product.unit, width).items()
            firsts = {position: axis(position, extents[position]) * run for position, run in runs}
            address = source.address.substitute(firsts) + axis(LANE, extents[LANE])
        hints = {n: max(1, extent.hint) for n, extent in roles.extents.items()}
        blocks = math.ceil(math.prod(hints[n] for n in self.rows) / self.product.unit.rows)
        blocks *= math.ceil(hints[roles.vector] / width)
        blocks *= math.prod(hints[n] for n in (*self.outer, *roles.columns[:-1]))
        steps = max(1, product(self.steps).hint)
        return Prefetcher.plan(
            self.evaluator.memory, source.tensor, address, extents, blocks, steps, self.unroll
        )

    def _limits(self, position: int, at: Axes) -> list[Index]:
        """The conditions whose innermost axis this is."""
        inside = self.order[self.order.index(position) + 1 :]
        own = (c for c in self.op.where if position in c.axes and c.axes.isdisjoint(inside))
        return [condition.substitute(at) for condition in own]

    def _bounds(self, position: int, at: Axes) -> tuple[list[Index], list[Index]]:
        """The starts and stops that those set."""
        bounds = [bound_from(c, position) or ([], []) for c in self._limits(position, at)]
        return [x for b in bounds for x in b[0]], [x for b in bounds for x in b[1]]

    def _loops(
        self,
        axes: Sequence[int],
        at: Axes,
        state: Carried,
        body: Callable[[Axes, Carried], Carried],
    ) -> Carried:
        if not axes:
            return body(at, state)

        def step(slots: list[CopyPlace], state: Carried) -> Carried:
            return self._loops(axes[1:], at | {axes[0]: slots[0].at}, state, body)

        stepper = Stepper(self.indices, self.roles.extents[axes[0]], 1, 1, repeatable=False)
        return stepper.run(*self._bounds(axes[0], at), state, step)

    def _groups(self, unroll: int, body: DepthStep, at: Axes, state: Carried) -> Carried:
        """The innermost loop: whole groups of the depth, and then the ragged ones at its ends."""
        if not self.depth:
            return body(at, (), state)
        inner, k, builder, indices = self.depth[-1], self.k, self.builder, self.indices
        extent, (starts, stops) = self.roles.extents[inner], self._bounds(inner, at)

        def place(group: Index) -> Axes:
            return at | {inner: group * k + axis(LANE, k)}

        def whole(slots: list[CopyPlace], state: Carried) -> Carried:
            for slot in slots:
                state = body(place(slot.at), (), state)
            return state

        def ragged(group: Index, state: Carried) -> Carried:
            limits = (*self._limits(inner, at), extent - 1 - self.roles.axis(inner))
            present = conditions(limit.substitute(place(group)) for limit in limits)
            return body(place(group), present, state)

        def ragged_if(condition: Value, end: Value, state: Carried) -> Carried:
            def arm() -> Carried:
                group = builder.elementwise("arith.divui", end, k)
                return ragged(indices.bind(group, self.steps[-1]), state)

            return builder.branch(condition, state, arm)

        stepper = Stepper(indices, extent // k, 1, unroll, repeatable=False)
        state = stepper.run([x.ceil_div(k) for x in starts], [x // k for x in stops], state, whole)
        if all(bound % k == 0 for bound in (*starts, *stops, extent)):
            return state
        if not starts and not stops and extent.constant is not None:
            return ragged(extent // k, state)
        # One group may hold both ends, and then counts as the last.
        op, less = builder.elementwise, partial(builder.compare, CmpIPredicate.slt)
        start, stop = indices.greatest([ZERO, *starts]), indices.least([extent, *stops])
        first, last = op("arith.andi", start, -k), op("arith.andi", stop, -k)
        if starts:
            state = ragged_if(op("arith.andi", less(first, start), less(first, last)), start, state)
        return ragged_if(op("arith.andi", less(last, stop), less(start, stop)), stop, state)

    def _cover(
        self,
        axes: Sequence[int],
        at: Axes,
        size: int,
        state: Carried,
        block: Callable[[Index, Index, Carried], Carried],
    ) -> Carried:
        """Call `block(first, count, state)` on runs of `size` points, and then on what is left."""
        builder, indices = self.builder, self.indices
        extents = [self.roles.extents[position] for position in axes]
        stops = self._bounds(axes[0], at)[1] if axes else []
        lengths = [product(extents), *(stop * product(extents[1:]) for stop in stops)]
        length = indices.least(lengths)
        trips, most = builder.elementwise("arith.divui", length, size), lengths[0] // size

        def whole(counter: Value, state: Carried) -> Carried:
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

    def _all_blocks(self, at: Axes, state: Carried) -> Carried:
        def each_rows(state: Carried, body: Callable[[list[Axes], Carried], Carried]) -> Carried:
            extents = [self.roles.extents[position] for position in self.rows]

            def some_rows(first: Index, count: Index, state: Carried) -> Carried:
                places = (unflatten(first + row, extents) for row in range(count.hint))
                rows = [dict(zip(self.rows, map(self._named, place, extents))) for place in places]
                return body(rows, state)

            return self._cover(self.rows, at, self.product.unit.rows, state, some_rows)

        def each_panel(state: Carried, body: PanelBody) -> Carried:
            def along_vector(at: Axes, state: Carried) -> Carried:
                return self._cover([self.roles.vector], at, self.width, state, partial(body, at))

            return self._loops(self.roles.columns[:-1], at, state, along_vector)

        def across(rows: list[Axes], state: Carried) -> Carried:
            return each_panel(state, partial(self._block, rows))

        def down(at: Axes, first: Index, count: Index, state: Carried) -> Carried:
            return each_rows(state, lambda rows, state: self._block(rows, at, first, count, state))

        return each_panel(state, down) if self._keeps_a_panel() else each_rows(state, across)

    def _keeps_a_panel(self) -> bool:
        """Whether one panel had better stay in the nearest cache while all the rows pass by.

        A few rows stay there instead, unless each step of the depth takes a line of its own.
        """
        left, target = self.roles.left, self.evaluator.target
        step = left.address.stride(self.roles.inner) if self.depth else None
        panel = product(self.steps).hint * self.k * self.width * self.roles.right.tensor.dtype.bytes
        is_apart = step is not None and step.hint * left.tensor.dtype.bytes >= LINE_BYTES
        return is_apart and panel <= target.memory(target.core.nearest).capacity * 3 // 4

    def _named(self, coordinate: Index, extent: Index) -> Index:
        """One axis in place of a row's divisions, so that each address holds a single term."""
        if not coordinate.quotients:
            return coordinate
        return self.indices.bind(self.indices.value(coordinate), extent)

    def _block(
        self, rows: list[Axes], at: Axes, first: Index, count: Index, state: Carried
    ) -> Carried:
        lanes, extents, (number,) = self.evaluator.lanes, self.roles.extents, state
        lane = axis(LANE, lanes)
        vectors = [
            CopyPlace(first + start + lane, conditions([count - 1 - start - lane]))
            for start in range(0, count.constant or self.width, lanes)
        ]
        block = RegisterBlock(self.product, self.evaluator, at, rows, vectors)
        # Blocks at the edges are too few to be worth more code, unless all of them are.
        few_rows = product(extents[n] for n in self.rows).hint < 2 * self.product.unit.rows
        is_common = count == self.width and (len(rows) == self.product.unit.rows or few_rows)
        prefetcher = self.prefetcher if is_common else None
        pointers = prefetcher.pointers(number) if prefetcher else []
        strides = dense_strides([Index.of(max(1, count.hint)) for count in self.steps])

        def step(at: Axes, present: Sequence[Index], sums: Carried) -> Carried:
            counters = [at[position] for position in self.depth]
            done = dot((*counters[:-1], *(each // self.k for each in counters[-1:])), strides)
            if prefetcher and done.offset % self.unroll == 0:
                prefetcher.fetch(pointers, done)
            if self.streams and is_common:
                block.fetch_ahead(at)
            return block.step(at, present, sums)

        def inner(at: Axes, state: Carried) -> Carried:
            steps = partial(self._groups, self.unroll if is_common else self.least_unroll, step, at)
            return block.scaled(at, state, steps) if self.op.is_scaled else steps(state)

        with self.builder.loads_stay_inside():
            block.finish(self._loops(self.depth[:-1], at, block.start(), inner))
        return [self.builder.elementwise("arith.addi", number, 1)] if prefetcher else state


def _remainders(lengths: Sequence[Index], size: int) -> list[int] | None:
    """What can be left of the least of `lengths` after blocks of `size`, if that is known.

    The first is a whole tile's, and the others are shorter only on the last tile.
    """
    ends = [length.lower for length in lengths]
    known = [end.constant for end in ends if end is not None and end.constant is not None]
    return sorted({end % size for end in known} - {0}) if len(known) == len(ends) else None
