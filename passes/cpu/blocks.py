"""Emits what a nest does at one block of points: its loads, arithmetic and stores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index, axis, conditions, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.tensor import Access, Tensor
from npucc.dialects.tile import TileOp
from npucc.passes.cpu import shuffles
from npucc.passes.cpu.blocking import Blocking, shortest_side
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import BodyEmitter, given
from npucc.passes.cpu.indices import LANE, at_lane
from npucc.passes.cpu.lane_scans import scanned
from npucc.passes.cpu.memory import LONGEST_SHUFFLE, flat_access
from npucc.passes.cpu.nests import Nest
from npucc.passes.cpu.points import Point, assuming, interior_tests, tightest, with_loose_guards
from npucc.passes.cpu.scatters import scatter

Writes = list[tuple[Access, Value]]


class BlockEmitter:
    """The state has an accumulator for each result, then each turn, then each accumulating op."""

    def __init__(self, nest: Nest, blocking: Blocking, evaluator: BodyEmitter) -> None:
        self.nest, self.blocking, self.sums = nest, blocking, nest.accumulating
        self.evaluator, self.lanes = evaluator, evaluator.lanes
        self.builder, self.memory = evaluator.builder, evaluator.memory

    def start(self, results: int) -> list[Value]:
        lanes = 0 if self.blocking.vector is None else self.lanes
        each = [self.evaluator.value(op.combiner.identity(_state_type(op))) for op in self.sums]
        return (
            [self.builder.broadcast(value, lanes) for value in each] * self.blocking.turns * results
        )

    def merged(self, state: Sequence[Value], more: Sequence[Value]) -> list[Value]:
        ops = self.sums * (len(state) // len(self.sums))
        return list(map(self._merge, ops, state, more))

    def step(self, points: list[Point], state: list[Value]) -> list[Value]:
        """Away from every edge, the block runs without masks."""
        if self.nest.ops[0].kind is Kind.SCATTER:
            for point in points:
                scatter(self.evaluator, self.nest.ops[0], point)
            return []
        terms = [with_loose_guards(point.term(op)) for point in points for op in self.nest.ops]
        if not (tests := interior_tests(terms)):
            return self._compute(points, terms, state)

        def at_an_edge() -> list[Value]:
            with self.builder.work_stays_inside():
                return self._compute(points, terms, state)

        return self.builder.branch(
            self.evaluator.indices.holds(
                tightest([end for ends in tests.values() for end in ends])
            ),
            state,
            lambda: self._compute(points, [assuming(term, list(tests)) for term in terms], state),
            at_an_edge,
        )

    def finish(self, points: list[Point], state: list[Value]) -> None:
        """Store the results that `state` has accumulated."""
        for number, op in enumerate(self.sums):
            if op.kind is Kind.SCAN:
                continue
            own, turns = state[number :: len(self.sums)], self.blocking.turns
            writes = [
                (point.target(op), self._total(op, own[n * turns :][:turns]))
                for n, point in enumerate(points)
            ]
            if self.blocking.vector in self.nest.serial:
                writes = self._across_lanes(op, writes)
            if op.resume:
                earlier = [self.memory.load(at, (), self.lanes) for at, _ in writes]
                writes = [(at, self._merge(op, x, y)) for (at, y), x in zip(writes, earlier)]
            self.memory.store_all(writes, self.lanes)

    def _compute(self, points: list[Point], terms: list[Scalar], state: list[Value]) -> list[Value]:
        ops, turns = self.nest.ops, self.blocking.turns
        updates = list(map(given, state))
        stores: list[tuple[Access, Scalar]] = []
        for (point, op), term in zip(((p, op) for p in points for op in ops), terms, strict=True):
            if op.kind is Kind.SCAN and self.blocking.vector in self.nest.serial:
                term, updates[0] = scanned(self.evaluator, op.combiner, updates[0], term)
            elif op.kind is not Kind.MAP:
                slot = (point.result * turns + point.turn % turns) * len(self.sums)
                slot += self.sums.index(op)
                updates[slot] = _combined(op, updates[slot], term)
                term = updates[slot].cast(op.result.dtype)
            if op.kind in (Kind.MAP, Kind.SCAN):
                stores.append((point.target(op), term))

        known = self._transposed(terms) | self._interleaved(terms)
        batch = self.blocking.batch * len(ops)
        for first in range(0, len(stores), batch):
            accesses, roots = zip(*stores[first : first + batch])
            writes = list(zip(accesses, self.evaluator.values(roots, known)))
            for result in dict.fromkeys(op.result for op in ops):
                self.memory.store_all([w for w in writes if w[0].tensor is result], self.lanes)
        values = self.evaluator.values(updates, known)
        return [self.builder.broadcast(new, old.lanes) for new, old in zip(values, state)]

    def _across_lanes(self, op: TileOp, writes: Writes) -> Writes:
        """Combine each vector's lanes. Results that are neighbours are stored as one vector."""
        totals = shuffles.reduce_each(
            self.builder, [x for _, x in writes], partial(self._merge, op)
        )
        first, count = writes[0][0], len(writes)
        if count == 1 or any(at.address != first.address + n for n, (at, _) in enumerate(writes)):
            return [(at, self.builder.extract(totals, n)) for n, (at, _) in enumerate(writes)]
        lane = axis(LANE, self.lanes)
        run = flat_access(first.tensor, first.address + lane, conditions([count - 1 - lane]))
        padding = [-1] * (self.lanes - count)
        return [(run, self.builder.shuffle(totals, totals, [*range(count), *padding]))]

    def _interleaved(self, terms: Sequence[Scalar]) -> dict[Scalar, Value]:
        """Reads that fill each other's gaps, as the taps of a strided window do, share loads."""
        if not self._has_gaps:
            return {}
        nodes = filter(scalar.is_plain, scalar.usual_walk(*terms))
        reads = {(node.detail.tensor, node.detail.address): node for node in nodes}
        known: dict[Scalar, Value] = {}
        for tensor, address in sorted(reads, key=lambda key: (key[1].offset % 2, key[1].offset)):
            count = (address.stride(LANE) or ZERO).constant or 0
            if not 1 < count <= LONGEST_SHUFFLE:
                continue
            fields = [reads[key] for n in range(count) if (key := (tensor, address + n)) in reads]
            if len(fields) == count and known.keys().isdisjoint(fields):
                known.update(
                    zip(fields, self.memory.load_fields(fields[0].detail, count, self.lanes))
                )
        return known

    @cached_property
    def _has_gaps(self) -> bool:
        vector = self.blocking.vector
        steps = (access.address.stride(vector) for access in self.nest.reads if vector is not None)
        return self.blocking.folded is None and any(step not in (0, 1, None) for step in steps)

    def _transposed(self, terms: Sequence[Scalar]) -> dict[Scalar, Value]:
        """Reads that lie in a square whose other side is contiguous: load it that way and turn it.

        What lies past an edge, or past a short side, is loaded too if it is within the tensor.
        """
        reads: dict[tuple[Tensor, Index], list[Scalar]] = defaultdict(list)
        for node in scalar.walk(*terms) if self.blocking.transposed else []:
            if node.op == "read" and not node.args:
                reads[node.detail.tensor, node.detail.address].append(node)
        known: dict[Scalar, Value] = {}
        for tensor, address in sorted(reads, key=lambda key: key[1].offset):
            square = [reads.get((tensor, address + n), []) for n in range(self.lanes)]
            is_whole = all(nodes and not nodes[0].detail.guards for nodes in square)
            apart = address.stride(LANE) not in (0, 1, None) and square[0][0] not in known
            if apart and (is_whole or sum(map(bool, square)) >= shortest_side(tensor, self.lanes)):
                runs = (at_lane(address, n) + axis(LANE, self.lanes) for n in range(self.lanes))
                rows = (
                    flat_access(tensor, x, () if is_whole else within(x, tensor.span)) for x in runs
                )
                turned = shuffles.transpose(
                    self.builder, [self.memory.load(row, (), self.lanes) for row in rows]
                )
                known |= {node: value for nodes, value in zip(square, turned) for node in nodes}
        return known

    def _total(self, op: TileOp, values: Sequence[Value]) -> Value:
        """In a tree, so that few steps wait for each other."""
        if not (half := len(values) // 2):
            return values[0]
        return self._merge(op, self._total(op, values[:half]), self._total(op, values[half:]))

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
