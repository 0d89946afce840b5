"""The `split-cores` pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import takewhile

from npucc.dialects.ascend.chip import VECTOR_CORES_PER_CUBE
from npucc.dialects.index import ZERO, Index, axis, conditions, product
from npucc.dialects.reader import Unit
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor, dense_strides
from npucc.dialects.tile import (
    Loop,
    Statement,
    TileKernel,
    TileOp,
    Turns,
    filling,
    in_loops,
    ops_in,
    own_element,
    replace_ops,
)
from npucc.passes.ascend.tile_ops import is_on_cube, quarters_of, runs
from npucc.passes.ascend.workspaces import (
    in_two_parts,
    is_early_load,
    with_early_loads,
    with_workspaces,
)
from npucc.passes.base import UnitPass
from npucc.passes.levels import TILES

Body = tuple[Statement, ...]

_FEW_ROUNDS, _MANY_TURNS = 2, 4


@dataclass(frozen=True)
class SplitCores(UnitPass):
    """Give each of a cube's two vector cores a part of the tile, which it takes in strips.

        map %s <128x256> { %sums }            map %workspace <128x256> { %sums }
        map %y <128x256> { gelu(%s) }    ->   loop (2) apart { loop (4) {
                                                map %y[64 * d2 + 16 * d3 + d4, d5] <16x256> {
                                                  gelu(%workspace[64 * d2 + 16 * d3 + d4, d5]) } } }

    Two products in a loop or a tile are staggered, so that neither side waits. What one turn
    leaves for a later one is then in `apart` loops of its own: loads, and copies.
    """

    takes = (TILES,)
    target: Target

    def apply(self, unit: Unit) -> list[Unit]:
        if not isinstance(unit, TileKernel) or len(set(map(is_on_cube, unit.ops))) < 2:
            return [unit]
        kernel = _with_bounds_that_pay(with_workspaces(unit), self.target.kind("cube").count)
        splitter = _Splitter(kernel)
        body, turns = splitter.turns_of(kernel.body, len(kernel.grid))
        turns = Turns.STAGGERED if _goes_on_into_the_next_tile(kernel.body) else turns
        return [reduce(in_two_parts, splitter.ahead, replace(kernel.with_body(body), turns=turns))]


class _Splitter:
    def __init__(self, kernel: TileKernel) -> None:
        first = next(op for op in kernel.ops if not is_on_cube(op))
        self.tile = [extent.hint for extent in first.parallel[: len(kernel.grid)]]
        self.part, self.least = kernel.part or self.tile, kernel.strip or self.tile
        self.strip = self.least
        self.widest = max(map(self._width, _vector_runs(kernel.body)))
        self.workspaces = kernel.workspace_buffers
        self.homes: dict[Tensor, set[tuple[Statement, ...]]] = defaultdict(set)
        for run in _vector_runs(kernel.body):
            for op in ops_in(run):
                for tensor in (op.result, *op.operands):
                    self.homes[tensor].add(run)
        self.buffers: dict[Tensor, Tensor] = {}
        self.ahead: list[Tensor] = []
        """The workspaces that are loaded a turn early."""

    def statements(self, body: Sequence[Statement], depth: int) -> Iterator[Statement]:
        for on_cube, run in runs(body):
            if not on_cube:
                yield self._apart(run, depth)
                continue
            for each in run:
                yield self._loop(each, depth) if isinstance(each, Loop) else each

    def turns_of(self, body: Sequence[Statement], depth: int) -> tuple[Body, Turns]:
        """Stagger a loop if it can be. Its late run then reads copies of what the early leaves."""
        split = tuple(self.statements(body, depth))
        if (passed := _passed_to_the_late_half(body)) is None:
            return split, Turns.IN_ORDER
        first, (early,), second, late = quarters_of(split)
        kept = {new: replace(new) for old, new in self.buffers.items() if old in passed}
        last = (each for half in late for each in _with_copies(half, kept, depth + 1))
        *loads, rest = _with_loads_apart(early, first)
        self.ahead += (t for t in self.workspaces if t in _reads(loads) & _writes(first))
        return (*first, *loads, rest, *second, *last), Turns.STAGGERED

    def _loop(self, loop: Loop, depth: int) -> Loop:
        body, turns = self.turns_of(loop.body, depth + 1)
        return replace(loop, body=body, turns=turns)

    def _width(self, run: Body) -> int:
        """The most points that an op has for each of the tile's."""
        return max(product(op.extents[len(self.tile) :]).hint for op in ops_in(run)) or 1

    def _apart(self, run: Body, depth: int) -> Loop:
        # A run with fewer points takes as many more rows at a time.
        times, self.strip = self.widest // self._width(run), list(self.least)
        for dim in reversed(range(len(self.part))):
            self.strip[dim] = min(self.part[dim], self.least[dim] * times)
            times //= -(-self.strip[dim] // self.least[dim])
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
            return replace(access, tensor=self._buffer(tensor, lasts), indices=indices)

        moved = op.substitute(axes).map_accesses(near)
        write = near(op.write.map_indices(lambda index: index.substitute(axes)))
        where = conditions((*moved.where, *edges))
        return replace(
            moved, result=write.tensor, at=write.indices, where=where, depth=op.depth + added
        )

    def _buffer(self, tensor: Tensor, lasts: bool) -> Tensor:
        if tensor not in self.buffers:
            sizes = self.part if lasts else self.strip
            shape = (*map(Index.of, sizes), *tensor.shape[len(sizes) :])
            strides = dense_strides(shape, tensor.order)
            self.buffers[tensor] = replace(tensor, shape=shape, strides=strides)
        return self.buffers[tensor]


def _vector_runs(body: Iterable[Statement]) -> Iterator[tuple[Statement, ...]]:
    for on_cube, run in runs(body):
        if not on_cube:
            yield run
        for loop in (each for each in run if on_cube and isinstance(each, Loop)):
            yield from _vector_runs(loop.body)


def _with_loads_apart(half: Statement, first: Sequence[Statement]) -> tuple[Loop, ...]:
    """If only its first ops read the product, those can run a turn before the rest."""
    assert isinstance(half, Loop)
    sums = _writes(first)
    loads = tuple(takewhile(lambda x: isinstance(x, TileOp) and is_early_load(x, sums), half.body))
    rest = half.body[len(loads) :]
    if not loads or not rest or sums & _reads(rest):
        return (half,)
    return replace(half, body=loads), replace(half, body=rest)


def _with_copies(half: Statement, kept: Mapping[Tensor, Tensor], depth: int) -> tuple[Loop, ...]:
    assert isinstance(half, Loop)

    def redirected(access: Access) -> Access:
        return replace(access, tensor=kept.get(access.tensor, access.tensor))

    copies = tuple(
        filling(copy, own_element(tensor, depth), depth) for tensor, copy in kept.items()
    )
    rest = replace(
        half, body=tuple(replace_ops(half.body, lambda op: [op.map_accesses(redirected)]))
    )
    return (replace(half, body=copies), rest) if copies else (half,)


def _with_bounds_that_pay(kernel: TileKernel, blocks: int) -> TileKernel:
    """A loop that data bounds drains after each tile, which costs many short ones too much."""
    if product(kernel.grid).hint <= _FEW_ROUNDS * blocks:
        return kernel
    return kernel.with_body(
        replace(each, bounds=())
        if isinstance(each, Loop) and each.count.hint < _MANY_TURNS
        else each
        for each in kernel.body
    )


def _goes_on_into_the_next_tile(body: Sequence[Statement]) -> bool:
    """Whether all around one staggered loop is vector work that only its last run has a part in."""
    match [each for on_cube, run in runs(body) if on_cube for each in run]:
        case [Loop(bounds=()) as loop] if _passed_to_the_late_half(loop.body) is not None:
            around = [each for each in body if each is not loop]
            early = [each for _, run in runs(loop.body)[:3] for each in run]
            shared = _writes(around) & (_reads(early) | _writes(early))
            return not shared and not _writes(early) & _reads(around)
    return False


def _writes(body: Iterable[Statement]) -> set[Tensor]:
    return {op.result for op in ops_in(body)}


def _reads(body: Iterable[Statement]) -> set[Tensor]:
    return {tensor for op in ops_in(body) for tensor in op.operands}


def _passed_to_the_late_half(body: Sequence[Statement]) -> set[Tensor] | None:
    """If such a loop can be staggered, what its first vector run leaves for its second."""
    if [on_cube for on_cube, _ in runs(body)] not in ([True, False, True], [True, False] * 2):
        return None
    parts = quarters_of(body)
    if not all(map(is_on_cube, ops_in([*parts[0], *parts[2]]))):
        return None
    writes, reads = list(map(_writes, parts)), list(map(_reads, parts))
    early, late = writes[0] | writes[1], writes[2] | writes[3]
    passed = early & reads[3]
    if late & (early | reads[0] | reads[1]) or writes[0] & reads[2]:
        return None
    is_fresh = all(t.space is Space.SCRATCH and t not in _carried(parts[1]) for t in passed)
    return passed if is_fresh else None


def _carried(run: Sequence[Statement]) -> set[Tensor]:
    """What a run reads before it has written it."""
    written, found = set[Tensor](), set[Tensor]()
    for op in ops_in(run):
        found |= {*op.operands, *[op.result] * op.resume} - written
        written.add(op.result)
    return found
