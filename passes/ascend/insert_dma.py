"""The `insert-dma` pass."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.index import ONE, ZERO, Index, axes_of, conditions
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor
from npucc.dialects.tile import (
    EnclosingLoops,
    Loop,
    Statement,
    TileKernel,
    TileOp,
    Turns,
    filling,
    in_loops,
    ops_with_paths,
    own_element,
    replace_ops,
    scratch,
)
from npucc.passes.analysis.locality import walk_of
from npucc.passes.ascend.bounds import Extents, cuts, linear_steps, loop_extents, own_extents
from npucc.passes.ascend.boxes import Box, box_of, load_of, phase_of, points
from npucc.passes.ascend.tile_ops import is_on_cube
from npucc.passes.ascend.workspaces import is_early_load
from npucc.passes.base import TilePass

RESIDENT_SHARE = 0.85
"""The part of the scratchpad that rows may take, to be read once and streamed several times."""


@dataclass(frozen=True)
class InsertDma(TilePass):
    """Load what each op reads into the scratchpad first. A load is a map that only copies.

        map %y[d0, d1] <4x56> { max(%x[d0, 2 * d1 - 1], %x[d0, 2 * d1]) }

    becomes

        map %box[d0, d1] <4x112> where d1 - 1 >= 0 { %x[d0, d1 - 1] }
        map %y[d0, d1] <4x56> { max(%box[d0, 2 * d1], %box[d0, 2 * d1 + 1]) }

    Overlapping reads share a load, which moves out of the loops that it does not depend on. With
    `resident`, so does a row that several loops read. A read that no box suits, such as a lookup
    in a large table, loads one smaller box at a time. A scatter into a tied buffer becomes a loop
    that stores one box of updates in each turn.
    """

    target: Target
    resident: bool = True

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        room = int(self.target.scratchpad.capacity * RESIDENT_SHARE) if self.resident else 0
        body = replace_ops(kernel.body, lambda op: [op.map_accesses(_without_repeats)])
        body = replace_ops(body, _update_by_update)
        return _Loader(replace(kernel, body=tuple(body)), room).body()


@dataclass(eq=False)
class _Load:
    """A box, the loops that its load is in, and its buffer once the load has been placed."""

    box: Box
    home: EnclosingLoops
    phase: int = 0
    """Where in a block its rows start. DMA shifts a row for less than the vector unit can."""
    buffer: Tensor | None = None


ReadBy = tuple[TileOp, Access]


class _Loader:
    def __init__(self, kernel: TileKernel, room: int) -> None:
        self._body, self._grid_rank = kernel.body, len(kernel.grid)
        self._paths = dict(ops_with_paths(kernel.body))
        crossing = kernel.workspace_buffers
        self._settled = {op for op in self._paths if is_on_cube(op) or is_early_load(op, crossing)}
        self._written = {op.result for op in self._paths}
        self._loads: dict[ReadBy, _Load] = {}
        self._exact: dict[Hashable, Tensor] = {}
        self._open: list[list[Statement]] = []
        reads: dict[Tensor, list[ReadBy]] = defaultdict(list)
        for op in itertools.filterfalse(self._settled.__contains__, self._paths):
            for access in op.reads:
                # A box could reach what the cube left undefined in a workspace.
                if (
                    access.tensor.space is Space.GLOBAL
                    and access.tensor not in kernel.workspace_buffers
                ):
                    reads[access.tensor].append((op, access))
        for tensor in sorted(reads, key=lambda tensor: -tensor.volume.hint):
            loads = _shared(self._whole_rows(reads[tensor]))
            size = sum(load.box.padded_bytes for load in set(loads.values()))
            if loads and size <= room:
                room -= size
                self._loads |= loads
            elif tensor in self._written:
                self._loads |= self._per_tile(reads[tensor])
            else:
                self._loads |= _shared(self._per_tile(reads[tensor]))

    def body(self) -> tuple[Statement, ...]:
        return self._steps(self._body)

    def _whole_rows(self, reads: Sequence[ReadBy]) -> dict[ReadBy, _Load]:
        """Loads outside all loops, if that saves several passes over the same elements."""
        passes = {(self._paths[op] or (op,))[0] for op, _ in reads}
        if len(passes) < 2 or reads[0][1].tensor in self._written or self._least_home(reads[0][0]):
            return {}
        loads = {}
        for op, access in reads:
            if (loops := loop_extents(self._paths[op], self._grid_rank)) is None:
                return {}
            if (box := _plain_box(op, access, loops | own_extents(op))) is None:
                return {}
            loads[op, access] = _Load(box, (), phase_of(access, own_extents(op)))
        return loads

    def _per_tile(self, reads: Sequence[ReadBy]) -> dict[ReadBy, _Load]:
        loads = {}
        for op, access in reads:
            if box := _plain_box(op, access, own_extents(op)):
                needed = max(self._least_home(op), max(box.axes, default=-1) + 1 - self._grid_rank)
                home = self._paths[op][: None if access.tensor in self._written else needed]
                loads[op, access] = _Load(box, home, phase_of(access, own_extents(op)))
        return loads

    def _least_home(self, op: TileOp) -> int:
        """How many loops a load must stay inside, to be on the same core as the op."""
        loops = enumerate(self._paths[op], 1)
        return max((count for count, loop in loops if loop.turns is Turns.APART), default=0)

    def _steps(self, body: Iterable[Statement]) -> tuple[Statement, ...]:
        self._open.append([])
        for step in body:
            if isinstance(step, Loop):
                step = replace(step, body=self._steps(step.body))
            elif step not in self._settled:
                step = self._with_loads(step)
            self._open[-1].append(step)
        return tuple(self._open.pop())

    def _with_loads(self, op: TileOp) -> TileOp:
        def local(node: Scalar) -> Scalar:
            if node.op != "read" or node.detail.tensor.space is Space.SCRATCH:
                return node
            access = node.detail
            if load := self._loads.get((op, access)):
                place = replace(
                    access, tensor=self._buffer(load), indices=load.box.place_of(access)
                )
                return scalar.load(place, *node.args)
            if _loads_exactly(op, access):
                return self._exactly(op, access)
            return self._box_by_box(op, access, node.args)

        return op.map_values(lambda value: scalar.rewrite(value, local))

    def _buffer(self, load: _Load) -> Tensor:
        if load.buffer is None:
            copy = load_of(load.box, self._grid_rank + len(load.home))
            self._open[len(load.home)].append(copy)
            load.buffer = copy.result
        return load.buffer

    def _exactly(self, op: TileOp, access: Access) -> Scalar:
        """Load just the elements that are read, into a buffer with one dim for each axis."""
        shape = _restricted(op, access.axes)
        where = _about(op, access.axes, access.guards)
        key = access, shape, where, op if access.tensor in self._written else self._paths[op]
        if key not in self._exact:
            self._exact[key] = scratch(shape, access.tensor.dtype)
            self._open[-1].append(filling(self._exact[key], scalar.load(access), op.depth, where))
        return own_element(self._exact[key], op.depth)

    def _box_by_box(self, op: TileOp, access: Access, lookups: Sequence[Scalar]) -> Scalar:
        """Loop over the axes that lookups depend on, and over more until the rest make a box."""
        own, plain = own_extents(op), replace(access, lookups=())
        looped = [p for p in own if p in scalar.axes_used(scalar.walk(*lookups))]
        others = [p for p in own if p in access.axes and p not in looped]
        walked = walk_of(access.address).axes
        others.sort(key=lambda p: walked.index(p) if p in walked else len(walked))
        while not (box := box_of(plain, rest := {p: own[p] for p in others}, points(plain, rest))):
            looped.append(others.pop())

        counts, depth = [Index.of(own[p]) for p in looped], op.depth + len(looped)
        turns = dict(zip(looped, axes_of(counts, op.depth)))
        spans = tuple(replace(span, first=span.first.substitute(turns)) for span in box.spans)
        copy = load_of(replace(box, spans=spans), depth)
        found = [scalar.substitute(self._computed(op, each, access), turns) for each in lookups]
        source = scalar.load(replace(copy.reads[0], lookups=access.lookups), *found)
        valid = (c.substitute(turns) for c in _about(op, frozenset(looped), access.guards))
        buffer = scratch((*counts, *copy.result.shape), access.tensor.dtype)
        at, where = (*turns.values(), *copy.at), conditions((*valid, *copy.where))
        self._open[-1] += in_loops(
            counts, replace(copy, result=buffer, values=(source,), at=at, where=where)
        )
        indices = (*(op.axes[p - op.depth] for p in looped), *box.place_of(access))
        return scalar.load(Access(buffer, indices, access.guards))

    def _computed(self, op: TileOp, value: Scalar, access: Access) -> Scalar:
        """`value`, read from a buffer that a map of its own fills."""
        self._open[-1].append(fill := _filled(op, value, access.guards))
        return own_element(fill.result, op.depth)


def _filled(op: TileOp, value: Scalar, guards: Iterable[Index] = ()) -> TileOp:
    axes = scalar.axes_used(scalar.walk(value))
    buffer = scratch(_restricted(op, axes), value.dtype)
    return filling(buffer, value, op.depth, _about(op, axes, guards))


def _update_by_update(op: TileOp) -> list[Statement]:
    """Loop over a resumed scatter's updates, and over the axes that its positions depend on."""
    if op.kind is not Kind.SCATTER or not op.resume:
        return [op]
    fills = [_filled(op, position) for position in op.values[2:]]
    positions = [own_element(fill.result, op.depth) for fill in fills]
    old = scalar.load(replace(op.write, lookups=op.along), *positions)
    values = scalar.const(0, old.dtype), op.combiner.combine(old, op.values[1]), *positions

    own, moving = own_extents(op), scalar.axes_used(scalar.walk(*positions))
    looped = [p for p in own if p in moving or p >= op.depth + len(op.parallel)]
    parallel = _restricted(op, frozenset(own) - {*looped})[: len(op.parallel)]
    axes = dict(enumerate(axes_of(parallel, op.depth + len(looped)), op.depth))
    axes |= zip(looped, axes_of([own[p] for p in looped], op.depth))
    store = replace(op, values=values, combiner=Combiner.SET).substitute(axes)
    turns = range(op.depth, op.depth + len(looped))
    step: Statement = replace(
        store,
        parallel=parallel,
        reduced=(),
        at=tuple(index.substitute(axes) for index in op.at),
        where=tuple(c for c in store.where if c.axes.isdisjoint(turns)),
        depth=turns.stop,
    )
    for turn, position in reversed(list(zip(turns, looped))):
        step = Loop(
            Index.of(own[position]), (step,), tuple(c for c in store.where if turn in c.axes)
        )
    return [*fills, step]


def _without_repeats(access: Access) -> Access:
    """A dim with no stride holds one element."""
    pairs = zip(access.indices, access.tensor.layout)
    return replace(access, indices=tuple(ZERO if stride == 0 else at for at, stride in pairs))


def _shared(loads: dict[ReadBy, _Load]) -> dict[ReadBy, _Load]:
    """Let reads use one load wherever their boxes join: taps into rows, then rows into planes."""
    kept: list[_Load] = []
    joined: dict[_Load, _Load] = {}
    for load in dict.fromkeys(loads.values()):
        for other in kept:
            alike = (other.home, other.phase) == (load.home, load.phase)
            if alike and (box := other.box.joined(load.box)):
                other.box, joined[load] = box, other
                break
        else:
            kept.append(load)
    return _shared({r: joined.get(load, load) for r, load in loads.items()}) if joined else loads


def _plain_box(op: TileOp, access: Access, extents: Extents) -> Box | None:
    """The box around a read, unless loading exactly what it reads is as little and better laid."""
    own = own_extents(op)
    reads = math.prod(own.values()) if access.lookups else points(access, extents)
    box = box_of(access, extents, reads)
    tangled = any(len(at.axes & own.keys()) > 1 or at.quotients for at in access.indices)
    in_rows = any(access.address.stride(position) == 1 for position in own)
    if box and tangled and in_rows and box.volume >= reads and _loads_exactly(op, access):
        return None
    return box


def _loads_exactly(op: TileOp, access: Access) -> bool:
    """Whether one DMA can walk the op's own axes, and stop wherever a condition fails."""
    own = own_extents(op)
    steps = linear_steps(access.address, own)
    if access.lookups or steps is None or steps.keys() != access.axes & own.keys():
        return False
    relevant = [*access.guards, *(c for c in op.where if not c.axes.isdisjoint(steps))]
    _, others = cuts(relevant, own)
    return (
        all(step.nonnegative for step in steps.values())
        and all(condition.axes.isdisjoint(own) for condition in others)
        and all(condition.axes & own.keys() <= steps.keys() for condition in relevant)
    )


def _restricted(op: TileOp, axes: frozenset[int]) -> tuple[Index, ...]:
    """The op's extents, with one for all but `axes`."""
    return tuple(extent if p in axes else ONE for p, extent in enumerate(op.extents, op.depth))


def _about(op: TileOp, axes: frozenset[int], guards: Iterable[Index]) -> tuple[Index, ...]:
    """The op's conditions and the guards that mention none of its own axes but `axes`."""
    unrelated = own_extents(op).keys() - axes
    return conditions(c for c in (*op.where, *guards) if c.axes.isdisjoint(unrelated))
