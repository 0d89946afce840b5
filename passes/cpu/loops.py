"""Emits one nest: its parallel loops, its serial loops, and the block of points inside them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, axis, conditions, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access
from npucc.dialects.tile import TileOp
from npucc.passes.cpu import shuffles
from npucc.passes.cpu.blocking import choose_blocking
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import Evaluator, given
from npucc.passes.cpu.indices import LANE, at_lane, lanes_of
from npucc.passes.cpu.memory import flat_access
from npucc.passes.cpu.nests import Nest
from npucc.passes.cpu.stepping import Slot, Stepper, bound_from

_SUM_BLOCK = 64  # additions to one accumulator before it is set aside, to bound rounding error


@dataclass(frozen=True)
class Point:
    """Where one copy of the body is. Serial copies with one `turn` share an accumulator."""

    axes: dict[int, Index] = field(default_factory=dict)
    ragged: tuple[Index, ...] = ()
    """Negative in the lanes whose results are not stored."""
    excluded: tuple[Index, ...] = ()
    """Negative in the lanes that must not add to a result."""
    result: int = 0
    turn: int = 0

    @property
    def guards(self) -> tuple[Index, ...]:
        return (*self.ragged, *self.excluded)

    def place(self, value: Scalar) -> Scalar:
        return scalar.protected(scalar.substitute(value, self.axes), self.guards)

    def target(self, op: TileOp) -> Access:
        at = tuple(index.substitute(self.axes) for index in op.at)
        return Access(op.result, at, self.guards, op.along if op.kind is Kind.SCATTER else ())


class NestEmitter:
    def __init__(self, nest: Nest, evaluator: Evaluator, target: Target) -> None:
        self.evaluator, self.lanes = evaluator, evaluator.lanes
        self.builder, self.indices, self.memory = (
            evaluator.builder,
            evaluator.indices,
            evaluator.memory,
        )
        self.nest, self.blocking = nest, choose_blocking(nest, target)
        self.order = list(self.blocking.order)
        self.sums = nest.accumulating
        self.turns = math.prod(self.blocking.copies.get(n, 1) for n in nest.serial)
        self.blocked = bool(self.sums) and self._block_long_sum()

    def emit(self) -> None:
        def body() -> list[Value]:
            with self.builder.loads_stay_inside():
                return self._walk(0, [Point()], [])

        if outer := [c for c in self.nest.where if c.axes.isdisjoint(self.order)]:
            self.builder.branch(self.indices.holds(outer), [], body)
        else:
            body()

    def _block_long_sum(self) -> bool:
        """Cut the innermost loop of a long float sum into blocks that each start from zero."""
        nest, floats = self.nest, [op.result.dtype.is_float for op in self.sums]
        summing = all(op.kind is Kind.REDUCE for op in self.sums) and any(floats) and nest.serial
        if not summing or all(op.combiner is not Combiner.SUM for op in self.sums):
            return False
        inner = self.order[-1]
        size = _SUM_BLOCK * self.turns * (self.lanes if inner == self.blocking.vector else 1)
        extent = nest.extents[inner]
        if extent.limit is None or extent.limit > 2 * size:
            outer = max(self.order) + 1
            at = axis(outer, extent.ceil_div(size)) * size + axis(inner, size)
            cut = nest.substitute({inner: at})
            extents = nest.extents | {outer: extent.ceil_div(size), inner: Index.of(size)}
            where = (*cut.where, *within(at, extent))
            self.nest = replace(cut, extents=extents, serial=(*nest.serial, outer), where=where)
            self.order.insert(-1, outer)
            self.sums = self.nest.accumulating
            return True
        limits = [nest.extents[position].limit for position in nest.serial]
        return None in limits or math.prod(limit or 1 for limit in limits) > 2 * size

    def _walk(self, level: int, points: list[Point], state: list[Value]) -> list[Value]:
        """Emit the loops from `level` inwards, for all of `points` at once."""
        if level == len(self.nest.parallel) and self.sums and not state:
            self._accumulate(level, points)
            return []
        if level == len(self.order):
            return self._step(points, state)
        position, nest = self.order[level], self.nest
        serial = position in nest.serial

        starts, stops, masks = [], [], []
        for condition in nest.where:
            if position in condition.axes and condition.axes.isdisjoint(self.order[level + 1 :]):
                placed = {condition.substitute(point.axes) for point in points}
                if len(placed) == 1 and (bounds := bound_from(placed.pop(), position)):
                    starts, stops = starts + bounds[0], stops + bounds[1]
                else:
                    masks.append(condition)

        def step(slots: list[Slot], state: list[Value]) -> list[Value]:
            inner = []
            for point in points:
                for number, slot in enumerate(slots):
                    axes = point.axes | {position: slot.at}
                    guards = conditions((*slot.guards, *(c.substitute(axes) for c in masks)))
                    if serial:
                        excluded, turn = (*point.excluded, *guards), point.turn + number
                        inner.append(replace(point, axes=axes, excluded=excluded, turn=turn))
                    else:
                        inner.append(Point(axes, (*point.ragged, *guards), result=len(inner)))
            if not (self.blocked and serial and level + 1 < len(self.order)):
                return self._walk(level + 1, inner, state)
            partials = self._walk(level + 1, inner, self._identities(len(state)))
            return [
                self._merge(self.sums[n % len(self.sums)], *pair)
                for n, pair in enumerate(zip(state, partials))
            ]

        rewrites = any(op.resume or op.kind is Kind.SCATTER for op in nest.ops)
        idempotent = all(op.combiner in (Combiner.MAX, Combiner.MIN) for op in self.sums)
        stepper = Stepper(
            self.indices,
            nest.extents[position],
            self.lanes if position == self.blocking.vector else 1,
            self.blocking.copies.get(position, 1),
            repeatable=not rewrites and (not serial or idempotent),
        )
        return stepper.run(starts, stops, state, step)

    def _accumulate(self, level: int, points: list[Point]) -> None:
        """The state has an accumulator for each point, then each turn, then each op."""
        width = self.turns * len(self.sums)
        state = self._identities(len(points) * width)
        state = (
            self._step(points, state)
            if level == len(self.order)
            else self._walk(level, points, state)
        )
        for number, op in enumerate(self.sums):
            if op.kind is Kind.SCAN:
                continue
            merge = partial(self._merge, op)
            totals = [
                reduce(merge, state[n * width + number : (n + 1) * width : len(self.sums)])
                for n in range(len(points))
            ]
            writes = list(zip((point.target(op) for point in points), totals))
            if self.blocking.vector in self.nest.serial:
                writes = [
                    w
                    for n in range(0, len(writes), self.lanes)
                    for w in self._across_lanes(writes[n : n + self.lanes], merge)
                ]
            if op.resume:
                writes = [(at, merge(self.memory.load(at, (), self.lanes), x)) for at, x in writes]
            self.memory.store_all(writes, self.lanes)

    def _across_lanes(
        self, writes: Sequence[tuple[Access, Value]], merge: Callable[[Value, Value], Value]
    ) -> list[tuple[Access, Value]]:
        """Combine each vector's lanes, and store the results as one vector if they are neighbours."""
        totals = shuffles.reduce_each(self.builder, [value for _, value in writes], merge)
        first, count = writes[0][0], len(writes)
        if count == 1 or any(at.address != first.address + n for n, (at, _) in enumerate(writes)):
            return [(at, self.builder.extract(totals, n)) for n, (at, _) in enumerate(writes)]
        lane = axis(LANE, self.lanes)
        run = flat_access(first.tensor, first.address + lane, conditions([count - 1 - lane]))
        padding = [-1] * (self.lanes - count)
        return [(run, self.builder.shuffle(totals, totals, [*range(count), *padding]))]

    def _step(self, points: list[Point], state: list[Value]) -> list[Value]:
        """One block of points. Away from every edge, it runs without masks."""
        if self.nest.ops[0].kind is Kind.SCATTER:
            return self._scatter(self.nest.ops[0], *points)
        roots = [self._root(op, point) for point in points for op in self.nest.ops]
        edges = {g for node in scalar.walk(*roots) if node.op == "read" for g in node.detail.guards}
        tests = _in_all_lanes(sorted(edges, key=str))
        if not tests or _contradict(tests):
            return self._block(points, roots, state)

        def interior() -> list[Value]:
            return self._block(points, [_assuming(root, set(tests)) for root in roots], state)

        flat = conditions(end for ends in tests.values() for end in ends)
        return self.builder.branch(
            self.indices.holds(flat), state, interior, lambda: self._block(points, roots, state)
        )

    def _root(self, op: TileOp, point: Point) -> Scalar:
        if op.kind is Kind.MAP:
            return point.place(op.term.narrow(op.result.dtype))
        identity = op.combiner.identity(op.result.dtype)
        return scalar.select(scalar.holds(*point.excluded), point.place(op.term), identity)

    def _block(self, points: list[Point], roots: list[Scalar], state: list[Value]) -> list[Value]:
        ops, state = self.nest.ops, list(state)
        jobs = [(point, op) for point in points for op in ops]
        updates = {n: given(value) for n, value in enumerate(state)}
        stores = []
        for (point, op), root in zip(jobs, roots, strict=True):
            if op.kind is not Kind.MAP:
                slot = (point.result * self.turns + point.turn) * len(self.sums) + self.sums.index(
                    op
                )
                updates[slot] = _combined(op, updates[slot], root)
                root = updates[slot].cast(op.result.dtype)
            if op.kind in (Kind.MAP, Kind.SCAN):
                stores.append((point.target(op), root))
        wanted = [*(root for _, root in stores), *updates.values()]
        values = self.evaluator.values(wanted, self._transposed(roots))
        for op in ops:
            writes = [
                (at, value) for (at, _), value in zip(stores, values) if at.tensor is op.result
            ]
            self.memory.store_all(writes, self.lanes)
        return [
            self.builder.broadcast(new, old.lanes) for new, old in zip(values[len(stores) :], state)
        ]

    def _transposed(self, roots: Sequence[Scalar]) -> dict[Scalar, Value]:
        """Reads that fill a square whose other side is contiguous: load it that way and turn it."""
        if self.blocking.transposed is None:
            return {}
        reads = {
            (node.detail.tensor, node.detail.address): node
            for node in scalar.walk(*roots)
            if node.op == "read" and not node.args and not node.detail.guards
        }
        known: dict[Scalar, Value] = {}
        for (tensor, address), node in reads.items():
            square = [reads.get((tensor, address + n)) for n in range(self.lanes)]
            if (
                node not in known
                and None not in square
                and address.stride(LANE) not in (0, 1, None)
            ):
                runs = (at_lane(address, n) + axis(LANE, self.lanes) for n in range(self.lanes))
                rows = [self.memory.load(flat_access(tensor, run), (), self.lanes) for run in runs]
                known.update(zip(square, shuffles.transpose(self.builder, rows)))  # type: ignore[arg-type]
        return known

    def _scatter(self, op: TileOp, point: Point) -> list[Value]:
        update, *positions = self.evaluator.values([point.place(value) for value in op.values])
        at, value = point.target(op), given(update)
        if op.combiner is not Combiner.SET:
            with self.builder.loads_stay_inside():
                value = op.combiner.combine(
                    given(self.memory.load(at, positions, self.lanes)), value
                )
        self.memory.store(
            at, self.evaluator.value(value.narrow(op.result.dtype)), self.lanes, positions
        )
        return []

    def _identities(self, count: int) -> list[Value]:
        lanes = 0 if self.blocking.vector is None else self.lanes
        each = [self.evaluator.value(op.combiner.identity(_state_type(op))) for op in self.sums]
        return [self.builder.broadcast(value, lanes) for value in each] * (count // len(each))

    def _merge(self, op: TileOp, left: Value, right: Value) -> Value:
        return self.evaluator.value(op.combiner.combine(given(left), given(right)))


def _state_type(op: TileOp) -> DType:
    """Like eager, a running sum of floats is kept in double precision."""
    wide = op.kind is Kind.SCAN and op.result.dtype.is_float
    return DType.F64 if wide else op.result.dtype.compute


def _combined(op: TileOp, state: Scalar, term: Scalar) -> Scalar:
    if op.combiner is Combiner.SUM and term.op == "mul" and term.dtype is state.dtype:
        return scalar.apply("fma", *term.args, state)
    return op.combiner.combine(state, term.cast(state.dtype))


def _in_all_lanes(guards: Sequence[Index]) -> dict[Index, list[Index]]:
    """For each guard that is not settled yet, scalar conditions that it holds in every lane."""
    tests = {}
    for guard in guards:
        ends = [at_lane(guard, 0), at_lane(guard, max(0, lanes_of(guard) - 1))]
        if guard.stride(LANE) is not None and not any((-1 - end).nonnegative for end in ends):
            tests[guard] = ends
    return tests


def _contradict(tests: dict[Index, list[Index]]) -> bool:
    """Whether two guards never hold together, as those of a concatenation's parts do not."""
    return any(
        (-1 - a - b).nonnegative for a in tests for b in tests if (a + b).constant is not None
    )


def _assuming(root: Scalar, facts: set[Index]) -> Scalar:
    def settled(node: Scalar) -> Scalar:
        if node.op == "holds" and node.detail in facts:
            return scalar.holds()
        if node.op != "read":
            return node
        guards = tuple(guard for guard in node.detail.guards if guard not in facts)
        return scalar.load(replace(node.detail, guards=guards), *node.args)

    return scalar.rewrite(root, settled)
