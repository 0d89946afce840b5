"""The `split-cores` pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects.ascend.chip import VECTOR_CORES_PER_CUBE
from npucc.dialects.index import ZERO, Index, axes_of, axis, conditions, dot
from npucc.dialects.reader import Unit
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor, dense_strides
from npucc.dialects.tile import Loop, Statement, TileKernel, TileOp, Turns, in_loops, ops_in
from npucc.passes.ascend.tile_ops import is_on_cube, runs
from npucc.passes.ascend.workspaces import with_early_loads, with_workspaces
from npucc.passes.base import UnitPass
from npucc.passes.levels import TILES


@dataclass(frozen=True)
class SplitCores(UnitPass):
    """Give each of a cube's two vector cores a part of the tile, which it takes in strips.

        map %s <128x256> { %sums }            map %workspace <128x256> { %sums }
        map %y <128x256> { gelu(%s) }    ->   loop (2) apart { loop (4) {
                                                map %y[64 * d2 + 16 * d3 + d4, d5] <16x256> {
                                                  gelu(%workspace[64 * d2 + 16 * d3 + d4, d5]) } } }

    Of two products in a loop or a tile, the second runs a turn late, so that neither side waits.
    """

    takes = (TILES,)
    target: Target

    def apply(self, unit: Unit) -> list[Unit]:
        if not isinstance(unit, TileKernel) or len(set(map(is_on_cube, unit.ops))) < 2:
            return [unit]
        kernel = with_workspaces(unit)
        splitter = _Splitter(kernel)
        tile = dot(axes_of(kernel.grid), dense_strides(kernel.grid))
        turns = splitter.turns_of(kernel.body, tile // self.target.kind("cube").count)
        body = splitter.statements(kernel.body, len(kernel.grid))
        return [replace(kernel.with_body(body), turns=turns)]


class _Splitter:
    def __init__(self, kernel: TileKernel) -> None:
        first = next(op for op in kernel.ops if not is_on_cube(op))
        self.tile = [extent.hint for extent in first.parallel[: len(kernel.grid)]]
        self.part, self.strip = kernel.part or self.tile, kernel.strip or self.tile
        self.workspaces = kernel.workspace_buffers
        self.homes: dict[Tensor, set[tuple[Statement, ...]]] = defaultdict(set)
        for run in _vector_runs(kernel.body):
            for op in ops_in(run):
                for tensor in (op.result, *op.operands):
                    self.homes[tensor].add(run)
        self.buffers: dict[Tensor, Tensor] = {}
        self.turns: dict[Tensor, Index] = {}

    def statements(self, body: Sequence[Statement], depth: int) -> Iterator[Statement]:
        for on_cube, run in runs(body):
            if not on_cube:
                yield self._apart(run, depth)
                continue
            for each in run:
                yield self._loop(each, depth) if isinstance(each, Loop) else each

    def turns_of(self, body: Sequence[Statement], turn: Index) -> Turns:
        """Stagger a loop if it can be. What its two vector runs share then needs two copies."""
        if (passed := _passed_to_the_late_half(body)) is None:
            return Turns.IN_ORDER
        self.turns |= dict.fromkeys(passed, turn % 2)
        return Turns.STAGGERED

    def _loop(self, loop: Loop, depth: int) -> Loop:
        turns = self.turns_of(loop.body, axis(depth, loop.count))
        return replace(loop, body=tuple(self.statements(loop.body, depth + 1)), turns=turns)

    def _apart(self, run: tuple[Statement, ...], depth: int) -> Loop:
        counts = [Index.of(-(-part // strip)) for part, strip in zip(self.part, self.strip)]
        cut = [dim for dim, count in enumerate(counts) if count != 1]
        half = axis(depth, VECTOR_CORES_PER_CUBE)
        parts = [half * part if part < size else ZERO for part, size in zip(self.part, self.tile)]
        strips = [ZERO] * len(counts)
        for position, dim in enumerate(cut, depth + 1):
            strips[dim] = axis(position, counts[dim]) * self.strip[dim]
        inside = self._moved(run, depth, 1 + len(cut), {}, parts, strips)
        body = in_loops([counts[dim] for dim in cut], *inside)
        body = with_early_loads(body, self.workspaces, depth + 1)
        alone = () if any(each != 0 for each in parts) else (-half,)
        return Loop(Index.of(VECTOR_CORES_PER_CUBE), body, alone, Turns.APART)

    def _moved(
        self,
        body: Iterable[Statement],
        depth: int,
        added: int,
        axes: dict[int, Index],
        parts: Sequence[Index],
        strips: Sequence[Index],
    ) -> Iterator[Statement]:
        """`body` on one strip, inside `added` more loops. `axes` has the loops on the way here."""
        for each in body:
            if isinstance(each, Loop):
                inner = axes | {depth: axis(depth + added, each.count)}
                moved = self._moved(each.body, depth + 1, added, inner, parts, strips)
                yield Loop(each.count, tuple(moved), tuple(c.substitute(inner) for c in each.where))
            else:
                yield self._on_strip(each, added, axes, parts, strips)

    def _on_strip(
        self,
        op: TileOp,
        added: int,
        axes: dict[int, Index],
        parts: Sequence[Index],
        strips: Sequence[Index],
    ) -> TileOp:
        shared = len(self.strip)
        op = replace(op, parallel=(*map(Index.of, self.strip), *op.parallel[shared:]))
        own = replace(op, depth=op.depth + added).axes
        points = [*(at + a + b for at, a, b in zip(own, parts, strips)), *own[shared:]]
        axes = axes | dict(enumerate(points, op.depth))
        edges = [size - 1 - point for size, point in zip(self.tile, points)]
        edges += [size - 1 - at - start for size, at, start in zip(self.part, own, strips)]

        def near(access: Access) -> Access:
            tensor = access.tensor
            if tensor.space is not Space.SCRATCH:
                return access
            lasts = len(self.homes[tensor]) > 1
            origins = [a + (ZERO if lasts else b) for a, b in zip(parts, strips)]
            indices = (*map(Index.__sub__, access.indices, origins), *access.indices[shared:])
            turn = (self.turns[tensor],) if tensor in self.turns else ()
            lookups = tuple(dim + len(turn) for dim in access.lookups)
            return Access(self._buffer(tensor, lasts), (*turn, *indices), access.guards, lookups)

        moved = op.substitute(axes).map_accesses(near)
        write = near(op.write.map_indices(lambda index: index.substitute(axes)))
        where = conditions((*moved.where, *edges))
        return replace(
            moved, result=write.tensor, at=write.indices, where=where, depth=op.depth + added
        )

    def _buffer(self, tensor: Tensor, lasts: bool) -> Tensor:
        if tensor not in self.buffers:
            sizes = self.part if lasts else self.strip
            shape, order = (*map(Index.of, sizes), *tensor.shape[len(sizes) :]), tensor.order
            if tensor in self.turns:
                shape, order = (Index.of(2), *shape), [0, *(dim + 1 for dim in order)]
            self.buffers[tensor] = replace(tensor, shape=shape, strides=dense_strides(shape, order))
        return self.buffers[tensor]


def _vector_runs(body: Iterable[Statement]) -> Iterator[tuple[Statement, ...]]:
    for on_cube, run in runs(body):
        if not on_cube:
            yield run
        for loop in (each for each in run if on_cube and isinstance(each, Loop)):
            yield from _vector_runs(loop.body)


def _passed_to_the_late_half(body: Sequence[Statement]) -> set[Tensor] | None:
    """If such a loop can be staggered, what its first vector run leaves for its second."""
    parts = runs(body)
    if [on_cube for on_cube, _ in parts] != [True, False, True, False]:
        return None
    if any(not is_on_cube(op) for on_cube, run in parts if on_cube for op in ops_in(run)):
        return None
    writes = [{op.result for op in ops_in(run)} for _, run in parts]
    reads = [{tensor for op in ops_in(run) for tensor in op.operands} for _, run in parts]
    early, late = writes[0] | writes[1], writes[2] | writes[3]
    passed = early & reads[3]
    if late & (early | reads[0] | reads[1]) or writes[0] & reads[2]:
        return None
    is_fresh = all(t.space is Space.SCRATCH and t not in _carried(parts[1][1]) for t in passed)
    return passed if is_fresh else None


def _carried(run: Sequence[Statement]) -> set[Tensor]:
    """What a run reads before it has written it."""
    written, found = set[Tensor](), set[Tensor]()
    for op in ops_in(run):
        found |= {*op.operands, *[op.result] * op.resume} - written
        written.add(op.result)
    return found
