"""Emits one nest's loops: the parallel ones, then the serial ones, around a block of points."""

from __future__ import annotations

import math
from dataclasses import replace

from npucc.dialects.index import Index, axis, conditions, within
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.targets import Target
from npucc.passes.cpu.blocking import choose_blocking
from npucc.passes.cpu.blocks import BlockEmitter
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import BodyEmitter
from npucc.passes.cpu.nests import Nest
from npucc.passes.cpu.points import Point
from npucc.passes.cpu.stepping import CopyPlace, Stepper, bound_from

_SUM_BLOCK = 64  # additions to one accumulator before it is set aside, to bound rounding error


class NestEmitter:
    def __init__(self, nest: Nest, evaluator: BodyEmitter, target: Target) -> None:
        self.builder, self.indices, self.lanes = (
            evaluator.builder,
            evaluator.indices,
            evaluator.lanes,
        )
        self.nest, self.blocking = nest, choose_blocking(nest, target)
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
            cut = nest.substitute({inner: at})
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
            return self.block.step(points, state)
        position = self.order[level]
        serial = position in self.nest.serial
        starts, stops, masks = self._limits(level, points)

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
