"""The `tile` pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

from npucc.dialects import scalar
from npucc.dialects.graph import FusedGraph, Graph
from npucc.dialects.index import ONE, ZERO, Index, at_best, axes_of, axis, conditions, is_bound
from npucc.dialects.reader import Unit
from npucc.dialects.stage import Computation, Kind, Stage
from npucc.dialects.tensor import Access, Shape, Space, Tensor, dense_strides
from npucc.dialects.tile import DataBound, Loop, Statement, TileKernel, TileOp, in_loops
from npucc.passes.analysis.softmax import data_bounds, live_turns
from npucc.passes.base import UnitPass
from npucc.passes.levels import KERNELS
from npucc.passes.schedule import pieces
from npucc.passes.schedule.places import places_in_tile
from npucc.passes.schedule.states import States


@dataclass(frozen=True)
class Tile(UnitPass):
    """Applies each kernel's schedule: a grid of tiles, loops, and scratchpad buffers.

        %m = reduce<20> max over 8 tiles (16, 0)        grid (2) {
               { %x[d0, d1] }                      ->     %m = alloc<16>
        ...                                               reduce %m[d1] <16> max over 8
                                                            where 16 * d0 + d1 < 20
                                                            { %x[16 * d0 + d1, d2] } ... }

    Stages that share a loop keep only one turn's results. On a fused graph, it leaves only the
    tiled kernels.
    """

    takes = (KERNELS,)
    part: tuple[int, ...] = ()
    strip: tuple[int, ...] = ()
    """The scheduler's last level, which the tile kernel records for its back end."""

    def apply(self, unit: Unit) -> list[Unit]:
        if isinstance(unit, FusedGraph):
            return list(map(self._tiled, unit.kernels))
        return [self._tiled(unit) if isinstance(unit, Graph) and unit.shared is not None else unit]

    def _tiled(self, kernel: Graph) -> TileKernel:
        return replace(_Tiler(_chunk_by_chunk(kernel)).kernel(), part=self.part, strip=self.strip)


def _chunk_by_chunk(kernel: Graph) -> Graph:
    """With one chunk of rows to a tile, a ragged chunk is like any ragged tile."""
    if not (chunks := {min(end.axes) for stage in kernel.stages for end in stage.ragged_ends}):
        return kernel
    tiles = (each.tiles or (0,) * len(each.extents) for each in kernel.stages)
    single = (tuple(1 if n in chunks else size for n, size in enumerate(own)) for own in tiles)
    stages = (replace(stage, tiles=own) for stage, own in zip(kernel.stages, single))
    return replace(kernel, stages=tuple(stages))


@dataclass(frozen=True)
class _Window:
    """The buffer for a part of a tensor, and where that part starts on each dim that it keeps."""

    buffer: Tensor
    origins: dict[int, Index]
    chunks: tuple[int, ...] = ()
    """A dim of chunks and that of their rows, which are one dim of the buffer."""

    @staticmethod
    def whole(tensor: Tensor, tied: bool, ragged_ends: Sequence[Index]) -> _Window:
        """Its buffer ends where the memory does, and not with a last chunk's missing rows."""
        shape, chunks = dict(enumerate(tensor.shape)), tuple[int, ...]()
        for end in ragged_ends:
            chunks = tuple(sorted(end.axes))
            shape[chunks[1]] = end.substitute(dict.fromkeys(chunks, ZERO)) + 1
            del shape[chunks[0]]
        strides = tuple(tensor.layout[dim] for dim in shape)
        buffer = Tensor(tuple(shape.values()), tensor.dtype, strides, space=Space.GLOBAL, tied=tied)
        return _Window(buffer, dict.fromkeys(shape, ZERO), chunks)


class _Tiler:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        sizes, counts = _cut(graph.stages[0])
        self.sizes, self.grid = sizes[: graph.shared], counts[: graph.shared]
        self.windows: dict[Tensor, _Window] = {}
        for tensor in (*graph.inputs, *graph.outputs):
            ends = graph.producers[tensor].ragged_ends if tensor in graph.producers else []
            self.windows[tensor] = _Window.whole(tensor, tensor in graph.ties, ends)
        self.windows |= {old: self.windows[new] for new, old in graph.ties.items()}

    def kernel(self) -> TileKernel:
        graph, body = self.graph, list[Statement]()
        for looped, stages in itertools.groupby(graph.stages, key=lambda stage: bool(stage.loop)):
            if looped:
                body += self._shared_loop(list(stages))
            else:
                body += (each for stage in stages for each in self._alone(stage, []))
        arguments = dict.fromkeys(self.windows[t].buffer for t in (*graph.inputs, *graph.outputs))
        return TileKernel.of(graph.name, tuple(arguments), self.grid, body, graph.sizes)

    def _alone(self, stage: Stage, outer: list[int], one_turn: bool = False) -> Sequence[Statement]:
        """A stage with loops of its own, inside those over `outer`."""
        starts, updates, rank = [], [stage], stage.result.rank
        if _goes_in_turns(stage):
            (states := States()).add(stage, len(self.grid))
            starts, updates = [replace(s, loop=stage.loop) for s in states.starts], states.updates
        self._allocate(updates, one_turn)
        if len(updates) > 1:
            serial = list(range(rank, len(stage.extents)))
            turn = self._each(updates, outer + serial)
            return [*self._each(starts, outer), *in_loops(_counts(updates[0], serial), *turn)]
        # Each piece of the result is finished before the next is begun.
        ordered = stage.along if stage.kind in (Kind.SCAN, Kind.SORT) else ()
        own = [n for n in self._loops(stage) if n < rank and n not in (*outer, *ordered)]
        return in_loops(_counts(stage, own), *self._each([*starts, *updates], outer + own))

    def _each(self, stages: Sequence[Stage], outer: Sequence[int]) -> list[Statement]:
        return [statement for stage in stages for statement in self._statements(stage, outer)]

    def _shared_loop(self, stages: Sequence[Stage]) -> Iterator[Statement]:
        """The reductions over the loop's axis come last in each turn."""
        body: list[Statement] = []
        states, live = States(), list[set[Index | DataBound]]()
        for stage in stages:
            if stage.loop[0] >= stage.result.rank:
                states.add(stage, len(self.grid))
                live.append(self._live_turns(stage))
                continue
            readers = self.graph.consumers[stage.result]
            lasts = stage.result in self.graph.outputs or not {*readers} <= {*stages}
            body += self._alone(stage, [stage.loop[0]], one_turn=not lasts)
            live += [set()] * lasts
        self._allocate(states.updates)
        yield from self._each(states.starts, [])
        body += (each for s in states.updates for each in self._statements(s, s.loop[:1]))
        (turns,) = _counts(stages[0], stages[0].loop[:1])
        common = sorted(set.intersection(*live), key=str)
        where = tuple(each for each in common if isinstance(each, Index))
        bounds = tuple(each for each in common if isinstance(each, DataBound))
        yield Loop(turns, tuple(body), where, bounds=bounds)

    def _live_turns(self, stage: Stage) -> set[Index | DataBound]:
        """Bounds on the turns that change any element of a reduction's tile."""
        where = (*stage.where, *live_turns(stage, self.graph.producers))
        points = dict(enumerate(self._points(stage, stage.loop[:1])))
        own = {n for point in points.values() for n in point.axes if n > len(self.grid)}

        def on_turns(index: Index) -> list[Index]:
            best = at_best(index.substitute(points), own)
            return [best] if best is not None and is_bound(best, len(self.grid)) else []

        found: set[Index | DataBound] = {*conditions(c for each in where for c in on_turns(each))}
        for index, hidden in data_bounds(stage, self.graph.producers):
            at = tuple(each.substitute(points) for each in hidden.indices)
            if hidden.tensor in self.graph.inputs and (places := places_in_tile(at, own)):
                buffer = self.windows[hidden.tensor].buffer
                found |= {DataBound(position, buffer, places) for position in on_turns(index)}
        return found

    def _allocate(self, stages: Sequence[Stage], one_turn: bool = False) -> None:
        for stage in stages:
            if stage.result not in self.windows:
                self.windows[stage.result] = self._window(stage, one_turn)

    def _window(self, stage: Stage, one_turn: bool) -> _Window:
        tensor, tiles = stage.result, axes_of(self.grid)
        shape = dict(enumerate((*self.sizes, *tensor.shape[len(self.sizes) :])))
        origins = {dim: tiles[dim] * shape[dim] if dim < len(tiles) else ZERO for dim in shape}
        if one_turn and (dim := stage.loop[0]) < tensor.rank:
            shape[dim] = Index.of(stage.loop[1])
            origins[dim] = axis(len(tiles), *_counts(stage, [dim])) * shape[dim]
            if shape[dim] == 1:
                del shape[dim], origins[dim]
        order = [list(shape).index(dim) for dim in tensor.order if dim in shape]
        # What a map has rounded stays in the compute type, so that readers need not widen it.
        readers = self.graph.consumers[tensor]
        widens = stage.kind is Kind.MAP and all(each.kind is not Kind.CONTRACT for each in readers)
        dtype, extents = tensor.dtype.compute if widens else tensor.dtype, tuple(shape.values())
        buffer = Tensor(extents, dtype, dense_strides(extents, order), space=Space.SCRATCH)
        return _Window(buffer, origins)

    def _buffered(self, access: Access) -> Access:
        window, at = self.windows[access.tensor], list(access.indices)
        if window.chunks:
            chunk, row = window.chunks
            at[row] += at[chunk] * access.tensor.shape[row]
        indices = tuple(at[dim] - origin for dim, origin in window.origins.items())
        lookups = tuple(map(list(window.origins).index, access.lookups))
        return Access(window.buffer, indices, access.guards, lookups)

    def _loops(self, stage: Stage) -> list[int]:
        """The stage's own axes that are cut."""
        return [n for n, count in enumerate(_cut(stage)[1]) if n >= len(self.grid) and count != 1]

    def _statements(self, stage: Stage, outer: Sequence[int]) -> Sequence[Statement]:
        """The stage inside loops over `outer`, with one for each other axis that is cut."""
        inner = [position for position in self._loops(stage) if position not in outer]
        op, counts = self._op(stage, [*outer, *inner]), _counts(stage, inner)
        if stage.kind is Kind.SCAN and inner:
            return pieces.carrying(op, *counts)
        if stage.kind is Kind.SORT and inner:
            return pieces.merging(self._op(stage, outer), op, *counts)
        if stage.is_update:
            op = replace(op, resume=True)
        elif stage.kind is Kind.SCATTER and inner:
            start = replace(stage, kind=Kind.MAP, values=stage.values[:1], reduced=(), along=())
            return pieces.accumulating(self._op(start, outer), op, counts)
        return in_loops(counts, op)

    def _points(self, stage: Stage, looped: Sequence[int]) -> list[Index]:
        """Each of the stage's axes, in terms of the grid's, those loops' and an op's own."""
        (sizes, counts), outer, kept = _cut(stage), [*range(len(self.grid)), *looped], _own(stage)
        own = dict(zip(kept, axes_of([sizes[position] for position in kept], len(outer))))
        return [
            own.get(n, ZERO) + size * (axis(outer.index(n), counts[n]) if n in outer else ZERO)
            for n, size in enumerate(sizes)
        ]

    def _op(self, stage: Stage, looped: Sequence[int]) -> TileOp:
        sizes, kept, points = _cut(stage)[0], _own(stage), self._points(stage, looped)
        outer, rank = [*range(len(self.grid)), *looped], stage.result.rank
        ragged = [stage.extents[position] - 1 - points[position] for position in outer]
        plain = stage.map_values(scalar.without_masks) if stage.term.op == "masked" else stage
        moved = plain.substitute(dict(enumerate(points))).map_accesses(self._buffered)
        write = self._buffered(Access(stage.result, tuple(points[:rank])))
        if write.tensor.dtype is not stage.result.dtype:
            moved = moved.map_values(lambda value: value.narrow(stage.result.dtype))
        common = {field.name: getattr(moved, field.name) for field in fields(Computation)}
        common |= {
            "result": write.tensor,
            "parallel": tuple(sizes[position] for position in kept if position < rank),
            "reduced": tuple(sizes[position] for position in kept if position >= rank),
            "where": conditions((*ragged, *moved.where)),
            "resume": stage.kind in (Kind.REDUCE, Kind.CONTRACT) and max(outer, default=-1) >= rank,
        }
        if stage.kind is Kind.MAP:  # one that updates a state has its turns as reduced axes
            common |= {"reduced": (), "along": ()}
        return TileOp(at=write.indices, depth=len(outer), **common)


def _own(stage: Stage) -> list[int]:
    """The axes that its op has: not that of a shared loop which takes one element a turn."""
    return [position for position in range(len(stage.extents)) if stage.loop != (position, 1)]


def _goes_in_turns(stage: Stage) -> bool:
    """Whether a reduction takes its reduced axes in several turns."""
    cut = any(count != 1 for count in _cut(stage)[1][stage.result.rank :])
    return stage.kind in (Kind.REDUCE, Kind.CONTRACT) and (cut or stage.combiner.states > 1)


def _counts(stage: Stage, positions: Sequence[int]) -> list[Index]:
    return [_cut(stage)[1][position] for position in positions]


def _cut(stage: Stage) -> tuple[Shape, Shape]:
    """The size of a tile on each axis, and how many tiles there are."""
    sizes, counts = [], []
    for position, extent in enumerate(stage.extents):
        size = stage.tiles[position] if stage.tiles else 0
        size = stage.loop[1] if stage.loop[:1] == (position,) else size
        whole = size == 0 or (extent.constant is not None and size >= extent.constant)
        sizes.append(extent if whole else Index.of(size))
        counts.append(ONE if whole else extent.ceil_div(size))
    return tuple(sizes), tuple(counts)
