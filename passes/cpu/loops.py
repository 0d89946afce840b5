"""Emits one nest's loops: the parallel ones, then the serial ones, around a block of points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index, axis, conditions, within
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.tile import ANY_COUNT
from npucc.passes.cpu.blocks import BlockEmitter
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.cache_hints import is_copy_out
from npucc.passes.cpu.evaluator import BodyEmitter
from npucc.passes.cpu.indices import at_lane
from npucc.passes.cpu.memory import LINE_BYTES
from npucc.passes.cpu.pacing import Cursor, PacedNest
from npucc.passes.cpu.points import Point
from npucc.passes.cpu.stepping import CopyPlace, Stepper, bound_from

_BURST = 8  # vectors of a row between prefetches: a longer burst of those would stall the core
_SUM_BLOCK = 64  # additions to one accumulator before it is set aside, to bound rounding error


class NestEmitter:
    def __init__(
        self, phase: PacedNest, evaluator: BodyEmitter, cursors: Sequence[Cursor] = ()
    ) -> None:
        self.builder, self.indices, self.lanes = (
            evaluator.builder,
            evaluator.indices,
            evaluator.lanes,
        )
        self.nest, self.blocking = phase.nest, phase.blocking
        self.cursors, self.progress = cursors, phase.progress if cursors else ZERO
        self.order = list(self.blocking.order)
        self.restarts = self._block_long_sum()
        self.block = BlockEmitter(self.nest, self.blocking, evaluator)

    def emit(self) -> None:
        def body() -> None:
            with self.builder.loads_stay_inside():
                self._walk(0, [Point()], [])

        self.indices.when(
            [c for c in self.nest.where if c.axes.isdisjoint(self.nest.extents)], body
        )

    def _block_long_sum(self) -> bool:
        """Whether each serial loop of a float sum starts from zero; a long one is cut in two."""
        nest = self.nest
        sums = (op for op in nest.ops if op.kind is Kind.REDUCE and op.combiner is Combiner.SUM)
        if not nest.serial or not any(op.result.dtype.is_float for op in sums):
            return False
        inner = self.order[-1]
        size = (
            _SUM_BLOCK * self.blocking.turns * (self.lanes if inner == self.blocking.vector else 1)
        )
        extent = nest.extents[inner]
        if extent.limit is None or extent.limit > 2 * size:
            outer = max(self.order) + 1
            at = axis(outer, extent.ceil_div(size)) * size + axis(inner, size)
            cut, self.progress = nest.substitute({inner: at}), self.progress.substitute({inner: at})
            extents = nest.extents | {outer: extent.ceil_div(size), inner: Index.of(size)}
            where = (*cut.where, *within(at, extent))
            self.nest = replace(cut, extents=extents, serial=(*nest.serial, outer), where=where)
            self.order.insert(-1, outer)
            return True
        limits = [nest.extents[position].limit for position in nest.serial]
        return None in limits or math.prod(limit or 1 for limit in limits) > 2 * size

    def _walk(self, level: int, points: list[Point], state: list[Value]) -> list[Value]:
        """Emit the loops from `level` inwards, for all of `points` at once."""
        if level == len(self.nest.parallel) and self.nest.accumulating and not state:
            self.block.finish(points, self._walk(level, points, self.block.start(len(points))))
            return []
        if level == len(self.order):
            is_row = not state and [*self.blocking.copies] == [self.blocking.vector]
            size = _BURST if is_row and self.cursors else len(points)
            for block in (points[first : first + size] for first in range(0, len(points), size)):
                self._prefetch(
                    block[0], len(block) * (1 if self.blocking.vector is None else self.lanes)
                )
                state = self.block.step(block, state)
            return state
        position = self.order[level]
        serial = position in self.nest.serial
        starts, stops, masks = self._limits(level, points)
        if (
            self._streams_runs(level)
            and len(points) == 1
            and not (starts or masks or points[0].guards)
        ):
            self._stream_run(points[0], position, stops)
            return state

        def step(slots: list[CopyPlace], state: list[Value]) -> list[Value]:
            inner: list[Point] = []
            for point in points:
                for number, slot in enumerate(slots):
                    axes = point.axes | {position: slot.at}
                    guards = conditions((*slot.guards, *(c.substitute(axes) for c in masks)))
                    if serial:
                        excluded, turn = (*point.excluded, *guards), point.turn + number
                        inner.append(replace(point, axes=axes, excluded=excluded, turn=turn))
                    else:
                        inner.append(Point(axes, (*point.ragged, *guards), result=len(inner)))
            if position == self.blocking.vector and (short := self.blocking.folded) is not None:
                folds = (
                    point.folded(position, short, self.nest.extents[short].hint, self.lanes)
                    for point in inner
                )
                inner = [point for fold in folds for point in fold]
            if not (self.restarts and serial and level + 1 < len(self.order)):
                return self._walk(level + 1, inner, state)
            fresh = self.block.start(results=inner[-1].result + 1)
            return self.block.merged(state, self._walk(level + 1, inner, fresh))

        stepper = Stepper(
            self.indices,
            self.nest.extents[position],
            self.lanes if position == self.blocking.vector else 1,
            self.blocking.copies.get(position, 1),
            repeatable=self.nest.may_take_twice(position),
        )
        return stepper.run(starts, stops, state, step)

    def _streams_runs(self, level: int) -> bool:
        """Whether all that is left is to copy a run to an output that bypasses the caches."""
        op = self.nest.ops[0]
        if op.result not in self.block.memory.streamed or not is_copy_out(op):
            return False
        steps = {access.address.stride(self.order[level]) for access in (op.write, *op.reads)}
        return level + 1 == len(self.order) and self.blocking.folded is None and steps == {1}

    def _stream_run(self, point: Point, position: int, stops: Sequence[Index]) -> None:
        op, extent = self.nest.ops[0], self.nest.extents[position]
        first = Point(point.axes | {position: ZERO})

        def prefetch(at: Value) -> None:
            here = Point(point.axes | {position: self.indices.bind(at, extent)})
            self._prefetch(here, LINE_BYTES // op.result.dtype.bytes)

        count = self.indices.least([extent, *stops])
        self.block.memory.stream_run(first.target(op), first.place(op.term).detail, count, prefetch)

    def _prefetch(self, point: Point, count: int) -> None:
        """Move the cursors on for `count` points from this one."""
        builder, indices, memory = self.builder, self.indices, self.block.memory
        progress = at_lane(self.progress.substitute(point.axes), 0)
        for cursor in self.cursors:
            region, at = cursor.region, cursor.at(progress)
            if (offset := region.offset(at)) is not at:
                offset = region.offset(indices.bind(indices.value(at), ANY_COUNT))
            for line in range(cursor.lines(count)):
                pointer = memory.pointer(region.tensor, region.start)
                for term in indices.terms(offset + line * LINE_BYTES):
                    pointer = builder.offset(pointer, term, DType.I8)
                builder.prefetch(pointer, level=1)

    def _limits(
        self, level: int, points: list[Point]
    ) -> tuple[list[Index], list[Index], list[Index]]:
        """The conditions that are settled at this level: as starts, as stops, or else as masks."""
        position, starts, stops, masks = self.order[level], [], [], []
        for condition in self.nest.where:
            if position in condition.axes and condition.axes.isdisjoint(self.order[level + 1 :]):
                placed = {condition.substitute(point.axes) for point in points}
                if len(placed) == 1 and (bounds := bound_from(placed.pop(), position)):
                    starts += bounds[0]
                    stops += bounds[1]
                else:
                    masks.append(condition)
        return starts, stops, masks
