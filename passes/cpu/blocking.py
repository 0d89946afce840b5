"""Chooses a nest's vector axis, its loop order, and how many points one step holds in registers."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.index import ZERO, Index
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor
from npucc.passes.analysis.cost import instructions
from npucc.passes.analysis.locality import walk_of
from npucc.passes.cpu.lane_scans import scans_in_lanes
from npucc.passes.cpu.memory import LINE_BYTES, LONGEST_SHUFFLE, PAGE_BYTES
from npucc.passes.cpu.nests import Nest

_STEP_INSTRUCTIONS = 256  # enough to fill the pipeline; more only costs compile time
_WHOLE_ROW_INSTRUCTIONS = 400  # worth spending to make the masks at a row's ends constant
_FOLDED_INSTRUCTIONS = 700
_LONG_CHAINS = 4  # long bodies that can run side by side in the registers
_DEEP = 80  # dependent ops, past which a core no longer overlaps one step with the next
_DEEP_STEP_INSTRUCTIONS = 1024
_SLIDING_RESULTS, _SLIDING_BODY = 8, 12  # in a block, and instructions in its body
_CASES = 4
_SHORT_ROW_BYTES = 512
_SHORT_ROW_VECTORS = 64  # up to here, combining the lanes is a large share of a row's work


@dataclass(frozen=True)
class Blocking:
    order: tuple[int, ...]
    """All the axes, outermost first; the serial ones are innermost."""
    vector: int | None
    copies: dict[int, int]
    """How many points, or vectors, of an axis each step takes; one if it is not listed."""
    turns: int = 1
    """How many accumulators each result has, so that one addition need not wait for the last."""
    batch: int = 4
    """How many points are computed together before they are stored."""
    transposed: bool = False
    """Whether the block is a square, along whose other side some reads are contiguous."""
    folded: int | None = None
    """A short axis with no loop: lanes run through it, and on into the vector axis's next point."""
    cost: float = 0
    """About how many instructions each point takes."""


def choose_blocking(nest: Nest, target: Target) -> Blocking:
    planner = _Planner(nest, target)
    blocking = planner.blocking()
    return replace(blocking, cost=planner.cost(blocking.vector))


def shortest_side(tensor: Tensor, lanes: int) -> float:
    """How much of a square's contiguous side must be read to repay loading all of it with masks."""
    return lanes // 2 if tensor.dtype.bytes >= 4 else math.inf


class _Planner:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target, self.lanes = nest, target, target.core.vector_bytes // 4
        self.extents = {n: max(1, extent.hint) for n, extent in nest.extents.items()}
        self.length = math.prod(self.extents[n] for n in nest.serial)
        self.arithmetic = instructions(nest.nodes) + len(nest.accumulating)
        self.body = self.arithmetic + len(nest.reads) + 1
        self.kind = nest.ops[-1].kind

    def blocking(self) -> Blocking:
        nest = self.nest
        vector = min([None, *self._candidates()], key=self.cost)
        order = [*self._slowest_first(nest.parallel), *self._slowest_first(list(nest.serial))]
        if self.kind is Kind.SCATTER:
            return self._scattering(vector, order)
        if vector is None:
            return Blocking(tuple(order), None, self._unrolled(order))
        if (pair := self._foldable(order, self.cost(vector))) is not None:
            return Blocking(tuple(order[:-1]), pair[0], {}, folded=pair[1])
        order.remove(vector)
        order.insert(len(order) if vector in nest.serial else len(nest.parallel) - 1, vector)
        if self.kind is Kind.SCAN:
            return Blocking(tuple(order), vector, {})
        if (pair := self._sliding(vector)) is not None:
            order.sort(
                key=lambda position: position in nest.serial and position in (pair[1], vector)
            )
            most = _SLIDING_RESULTS, max(1, self.target.core.registers // 4)  # a tap holds two
            copies = {n: _even_part(self.extents[n], each) for n, each in zip(pair, most)}
            return Blocking(tuple(order), vector, copies)
        if nest.serial:
            plan = self._row_copies if vector in nest.serial else self._column_copies
            copies = plan(vector, order)
            turns = math.prod(copies.get(n, 1) for n in nest.serial if not nest.may_take_twice(n))
            return Blocking(tuple(order), vector, copies, turns)
        if cases := self._cases(vector):
            order.sort(key=lambda position: position in cases)
            if len(cases) > 1 and _collide(nest.ops[-1].write, cases):
                order.insert(0, order.pop(-len(cases)))
                del cases[order[0]]
            return Blocking(tuple(order), vector, cases)
        if (across := self._transposable(vector)) is not None:
            side = min(self.lanes, nest.extents[across].constant or self.lanes)
            if self._reads_in_order(vector, across):
                order.sort(key=lambda position: position == across)
            return Blocking(tuple(order), vector, {across: side}, transposed=True)
        fields = {n: self.extents[n] for n in self._fields(nest.ops[-1].write, vector)}
        if fields:
            return Blocking(tuple(order), vector, fields, batch=math.prod(fields.values()))
        return Blocking(tuple(order), vector, {vector: self._map_copies(vector)})

    def _scattering(self, vector: int | None, order: list[int]) -> Blocking:
        """The updates keep their order. Each takes its whole row, so that its place is found once.

        With no such rows, a step takes a few updates that lie side by side.
        """
        nest = self.nest
        order = [*order[: len(nest.parallel)], *nest.serial]
        if vector is not None:
            return Blocking(tuple(sorted(order, key=lambda n: n == vector)), vector, {})
        fastest = self._slowest_first([*nest.parallel, *nest.serial[-1:]])[-1:]
        return Blocking(tuple(order), None, dict.fromkeys(fastest, self._affordable(8)))

    def _unrolled(self, order: list[int]) -> dict[int, int]:
        """For a map with no vectors, a short last axis whose divisions so become constants."""
        if self.nest.serial or not order or not self._is_whole(last := order[-1]):
            return {}
        divides = any(access.address.stride(last) is None for access in self.nest.reads)
        is_short = self.extents[last] * self.body <= _STEP_INSTRUCTIONS
        return {last: self.extents[last]} if divides and is_short else {}

    def _foldable(self, order: list[int], cost: float) -> tuple[int, int] | None:
        """The last two axes, if a map's rows are too short for its vectors and lie end to end."""
        nest = self.nest
        if nest.serial or len(order) < 2 or not self._is_whole(order[-1]):
            return None
        pair, width = (order[-2], order[-1]), nest.extents[order[-1]]
        for access in (*nest.reads, *(op.write for op in nest.ops)):
            strides = tuple(map(access.address.stride, pair))
            if (
                access.guards
                or access.lookups
                or strides not in [(width, 1), (0, 1), (1, 0), (0, 0)]
            ):
                return None
        affordable = width.hint * self.body <= _FOLDED_INSTRUCTIONS
        pays = 1.15 * (self.body + 1) / self.lanes < cost and self.extents[pair[0]] >= self.lanes
        return pair if affordable and pays else None

    def _candidates(self) -> list[int]:
        nest = self.nest
        if self.kind is Kind.SCATTER:
            moving = scalar.axes_used(scalar.walk(*nest.ops[0].values[1:]))
            return [position for position in nest.parallel if position not in moving]
        in_order = self.kind is Kind.SCAN and not scans_in_lanes(nest.ops[-1])
        return nest.parallel if in_order else list(nest.extents)

    def cost(self, vector: int | None) -> float:
        """Instructions for each point of the nest."""
        if vector is None:
            return self.body + 3 * bool(self.nest.serial)
        step = self.arithmetic + 1 + sum(self._read_cost(a, vector) for a in self.nest.reads)
        finish = 0.0
        for op in self.nest.ops:
            if op.kind not in (Kind.REDUCE, Kind.CONTRACT):
                step += self._write_cost(op.write, vector)
            elif vector in self.nest.serial:
                finish += 4 / self.length
            else:
                step += self._write_cost(op.write, vector) / self.length
        extent = self.extents[vector]
        return step * math.ceil(extent / self.lanes) / extent + finish

    def _read_cost(self, access: Access, vector: int) -> float:
        stride = _stride(access.address, vector)
        if access.lookups and stride == 0:
            return 3 * self.lanes
        if not self.nest.serial and self._across(access, vector) is not None:
            return 4
        if stride is None or abs(stride) > LONGEST_SHUFFLE:
            return 2 * self.lanes + 2 * self.lanes * (access.address.stride(vector) is None)
        return 0.5 if stride == 0 else 1 if stride == 1 else 2 * abs(stride)

    def _write_cost(self, access: Access, vector: int) -> float:
        stride = _stride(access.address, vector)
        if stride == 1:
            return 1
        fields = math.prod(self.extents[n] for n in self._fields(access, vector))
        return 2 * fields if fields == stride else 2.5 * self.lanes

    def _fields(self, access: Access, vector: int) -> list[int]:
        """The short axes that fill the gaps between one lane's address and the next."""
        stride = _stride(access.address, vector) or 0
        if stride > LONGEST_SHUFFLE + 1:
            return []
        inner = (n for n in self.nest.parallel if 0 < (_stride(access.address, n) or 0) < stride)
        return [position for position in inner if self._is_whole(position)]

    def _is_whole(self, position: int) -> bool:
        """Whether the axis has the same known length on every tile."""
        bounded = any(position in condition.axes for condition in self.nest.where)
        return self.nest.extents[position].constant is not None and not bounded

    def _slowest_first(self, axes: list[int]) -> list[int]:
        accesses = [*self.nest.reads, *(op.write for op in self.nest.ops)]
        main = max(
            accesses, key=lambda a: math.prod(self.extents.get(n, 1) for n in a.address.axes)
        )
        walked = walk_of(main.address).axes
        return sorted(axes, key=lambda n: -walked.index(n) if n in walked else -len(walked))

    def _vectors(self, position: int) -> int:
        return math.ceil(self.extents[position] / self.lanes)

    def _affordable(self, most: int) -> int:
        """A power of two copies of the body, whose accumulators leave half the registers free."""
        most = min(most, _LONG_CHAINS) if self.body > 16 else most
        widths = sum(op.result.dtype.compute.bytes / 4 for op in self.nest.accumulating)
        budget = _DEEP_STEP_INSTRUCTIONS if _depth(self.nest) > _DEEP else _STEP_INSTRUCTIONS
        copies = min(most, budget / self.body, self.target.core.registers / 2 / max(1, widths))
        return 1 << max(0, int(math.log2(copies)))

    def _map_copies(self, vector: int) -> int:
        edges = any(vector in guard.axes for access in self.nest.reads for guard in access.guards)
        budget = _WHOLE_ROW_INSTRUCTIONS if edges else _STEP_INSTRUCTIONS // 2
        if self._is_whole(vector) and self._vectors(vector) * max(8, self.body) <= budget:
            return self._vectors(vector)
        # A block of whole rows has the same masks each time.
        tests = (node.detail for node in self.nest.nodes if node.op == "holds")
        widths = (q.divisor.hint for test in tests for q in test.quotients if vector in test.axes)
        period = math.lcm(self.lanes, *widths) // self.lanes
        if 1 < period <= _WHOLE_ROW_INSTRUCTIONS / self.body:
            return period
        return self._affordable(2 if edges else 4)

    def _column_copies(self, vector: int, order: list[int]) -> dict[int, int]:
        """Lanes are separate results: take several vectors of them, or several rows of them."""
        if (rows := self._reusing_axis(vector, order)) is not None:
            columns = min(self._vectors(vector), self.target.core.registers // 8)
            return {vector: columns, rows: min(self.extents[rows], 6)}
        room = self._affordable(8)
        columns = min(room, self._vectors(vector))
        return {
            vector: columns,
            order[-1]: max(1, min(room // columns, self.extents[order[-1]] // 4)),
        }

    def _row_copies(self, vector: int, order: list[int]) -> dict[int, int]:
        """Lanes are parts of one result: short rows share the work of combining their lanes."""
        nest = self.nest
        bounding = {n for c in nest.where if not c.axes.isdisjoint(nest.serial) for n in c.axes}
        rows = [n for n in order if n in nest.parallel and n not in bounding]
        room = self._affordable(8)
        if (
            rows
            and self._vectors(vector) * self.length / self.extents[vector] <= _SHORT_ROW_VECTORS
        ):
            count = min(max(room, 2), self.lanes, self.extents[rows[-1]])
            along = max(room // count, 2 * (nest.may_take_twice(vector) and self.body < 8), 1)
            return {rows[-1]: count, vector: max(1, min(along, self._vectors(vector) // 2))}
        return {vector: min(room, 1 << max(0, self._vectors(vector).bit_length() - 3))}

    def _reusing_axis(self, vector: int, order: list[int]) -> int | None:
        """For a contraction, an axis whose points all use the same vector loads."""
        if self.kind is not Kind.CONTRACT:
            return None
        walked = {n for a in self.nest.reads if vector in a.address.axes for n in a.address.axes}
        return next(
            (n for n in reversed(order) if n in self.nest.parallel and n not in walked), None
        )

    def _sliding(self, vector: int) -> tuple[int, int] | None:
        """A parallel and a serial axis that slide along one dim, so that a block shares loads."""
        nest = self.nest
        if self.kind is not Kind.REDUCE or self.body > _SLIDING_BODY:
            return None
        found = (
            pair
            for access in nest.reads
            for pair in itertools.product(reversed(nest.parallel), reversed(nest.serial))
            if vector not in pair
            and self._is_whole(pair[1])
            and min(map(self.extents.__getitem__, pair)) >= 3
            if all(steps := [abs((access.address.stride(n) or ZERO).hint) for n in pair])
            and max(steps) <= 2 * min(steps)
        )
        return next(found, None)

    def _cases(self, vector: int) -> dict[int, int]:
        """Short axes that choose what a map computes. Taken whole, they leave nothing to choose."""
        if self._transposable(vector) is not None:
            return {}
        tests = (node.detail.axes for node in self.nest.nodes if node.op == "holds")
        choosing = {n for axes in tests if len(axes) == 1 for n in axes & {*self.extents}} - {
            vector
        }
        cases = {
            n: self.extents[n] for n in choosing if self._is_whole(n) and self.extents[n] <= _CASES
        }
        return cases if math.prod(cases.values()) <= _CASES**2 else {}

    def _reads_in_order(self, vector: int, across: int) -> bool:
        """Whether a transposition had better follow a few rows of its input to their ends.

        It then comes back to each row of the result, so those must be short, and get whole lines.
        """
        write = self.nest.ops[-1].write
        row, nbytes = _stride(write.address, across), write.tensor.dtype.bytes
        is_short = row is not None and 0 < row * nbytes <= _SHORT_ROW_BYTES
        is_long = self.extents[across] >= 8 * self.extents[vector]
        return is_short and is_long and self.lanes * nbytes >= LINE_BYTES

    def _transposable(self, vector: int) -> int | None:
        found = (self._across(access, vector) for access in self.nest.reads)
        return next((position for position in found if position is not None), None)

    def _across(self, access: Access, vector: int) -> int | None:
        """If lanes are far apart in `access`, an axis along which a square of it can be loaded."""
        stride = access.address.stride(vector)
        if stride is None or abs(stride.hint) <= LONGEST_SHUFFLE or access.lookups:
            return None
        if self.body > _STEP_INSTRUCTIONS // 2:
            return None
        least = min(self.lanes, shortest_side(access.tensor, self.lanes))
        long = (n for n in self.nest.parallel if self.extents[n] >= least)
        return next((n for n in long if access.address.stride(n) in (1, -1)), None)


def _depth(nest: Nest) -> int:
    """The length of its longest chain of ops, each of which waits for the last."""
    depths: dict[scalar.Scalar, int] = {}
    for node in nest.nodes:
        depths[node] = 1 + max(map(depths.__getitem__, node.args), default=0)
    return max(depths.values())


def _stride(address: Index, position: int) -> int | None:
    stride = address.stride(position)
    return None if stride is None else stride.constant


def _even_part(extent: int, most: int) -> int:
    return math.ceil(extent / math.ceil(extent / most))


def _collide(write: Access, copies: dict[int, int]) -> bool:
    """Whether these copies are many streams of stores to memory, all in one set of a cache."""
    steps = ((_stride(write.address, n) or 1) * write.tensor.dtype.bytes for n in copies)
    is_many = write.tensor.space is Space.GLOBAL and math.prod(copies.values()) > _CASES
    return is_many and not any(step % PAGE_BYTES for step in steps)
