"""Spreads a tile's traffic with memory evenly over its time, by prefetching.

Left alone, a tile's nests take turns: one waits for the inputs, the next computes while memory
idles, and the last waits for the lines of the outputs. So each tensor has a cursor that every nest
moves on by its own share of the tile's time. It starts early enough to stay ahead of the first
nest that needs the tensor, which for an input is a part of the way into the tile before.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from npucc.dialects.index import ZERO, Index, axis, dot, product, unflatten
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor
from npucc.dialects.tile import TileKernel
from npucc.passes.analysis.locality import walk_of
from npucc.passes.cpu.blocking import Blocking, choose_blocking
from npucc.passes.cpu.cache_hints import overflows_caches
from npucc.passes.cpu.flattening import flattened
from npucc.passes.cpu.memory import LINE_BYTES
from npucc.passes.cpu.nests import Nest

_PACE_POINTS = 16  # a cursor moves by a whole number of bytes for this many points
_SLIGHT = 1 / 24  # a share of the time or of the traffic that is not worth any instructions
_BUSY = 24  # instructions for a vector, behind which a fetch from the scratchpad is hidden
_IDLE = 20  # instructions for a line of input, below which a kernel only waits for memory
_SHORTEST_RUN = 4 * LINE_BYTES


@dataclass(frozen=True, eq=False)
class PacedNest:
    """A nest as a part of a tile's time. `loops` are the counts of those around it, by axis."""

    nest: Nest
    blocking: Blocking
    loops: Mapping[int, Index]

    @staticmethod
    def of(nest: Nest, target: Target, loops: Mapping[int, Index] | None = None) -> PacedNest:
        nest = flattened(nest, target.core.vector_bytes // 4)
        return PacedNest(nest, choose_blocking(nest, target), loops or {})

    @cached_property
    def extents(self) -> dict[int, Index]:
        """Outermost first."""
        order = [*self.blocking.order, *self.nest.extents]
        return {**self.loops, **{position: self.nest.extents[position] for position in order}}

    @cached_property
    def points(self) -> int:
        return max(1, product(self.extents.values()).hint)

    @cached_property
    def progress(self) -> Index:
        """How many points are done, at the first one of a block."""
        done, copies = ZERO, 1
        for position, extent in self.extents.items():
            done = done * extent + axis(position, extent) * copies
            if position != self.blocking.vector:
                copies *= self.blocking.copies.get(position, 1)
        return done

    @property
    def takes_blocks(self) -> bool:
        """Whether a step is long enough to bear a prefetch."""
        return self.blocking.vector is not None or bool(self.blocking.copies)

    @cached_property
    def accesses(self) -> list[Access]:
        every = (*self.nest.reads, *(op.write for op in self.nest.ops))
        return [a for a in every if a.tensor.space is Space.GLOBAL and not a.lookups]


@dataclass(frozen=True)
class FetchedRegion:
    """The runs of memory that a tile touches in a tensor, and then those of the next tile."""

    tensor: Tensor
    start: Index
    run: Index
    strides: tuple[Index, ...]
    """From one tile to the next, and then along each of `counts`. Like `run`, they are bytes."""
    counts: tuple[Index, ...] = ()

    @property
    def size(self) -> Index:
        return self.run * product(self.counts)

    def offset(self, cursor: Index) -> Index:
        """How far from `start` the cursor is in memory."""
        if self.strides == (self.run,):
            return cursor
        *places, within_run = unflatten(cursor, [ZERO, *self.counts, self.run])
        return dot(places, self.strides) + within_run


@dataclass(frozen=True)
class Cursor:
    """In one nest it starts at the byte `first` of a region, and moves on with each point."""

    region: FetchedRegion
    first: Index
    pace: int

    def at(self, progress: Index) -> Index:
        return self.first + progress * self.pace // _PACE_POINTS

    def lines(self, points: int) -> int:
        """How many lines it passes in a block of points."""
        return math.ceil(points * self.pace / _PACE_POINTS / LINE_BYTES)


def plan_cursors(
    phases: Sequence[PacedNest], kernel: TileKernel, streamed: Collection[Tensor], target: Target
) -> dict[PacedNest, list[Cursor]]:
    """`streamed` are the outputs that bypass the caches."""
    cursors: dict[PacedNest, list[Cursor]] = {phase: [] for phase in phases}
    found = list(_first_uses(phases, kernel.grid, streamed))
    traffic = sum(region.size.hint for region, _ in found)
    if traffic * product(kernel.grid).hint <= target.scratchpad.capacity:
        return cursors
    room, is_far = target.scratchpad.capacity, overflows_caches(kernel, target)
    if not is_far:
        # The last cache is near enough for the core's own prefetcher, and for its queue of stores.
        results = {op.result for op in kernel.ops}
        found = [(region, user) for region, user in found if region.tensor not in results]
        traffic = sum(region.size.hint for region, _ in found)
        room = target.memory(target.core.nearest).capacity
    times = {phase: phase.points * phase.blocking.cost for phase in phases}
    least = _SLIGHT * sum(times.values())
    times = {p: time for p, time in times.items() if time > least and p.takes_blocks}
    lanes = target.core.vector_bytes // 4
    ahead = round(target.memories[-1].latency * target.bytes_per_cycle)
    found = [(region, user) for region, user in found if region.size.hint >= _SLIGHT * traffic]
    if is_far and len(found) == len(times) == 1 and not streamed:
        return cursors  # on one steady stream, the core's own prefetcher has more under way
    is_idle = sum(times.values()) * LINE_BYTES < _IDLE * traffic
    if is_idle and not is_far and target.core.vector_bytes < LINE_BYTES:
        return cursors  # no work hides them, and they compete with a line's several loads
    for region, user in found:
        lead = ahead + _disorder(user, region.tensor)
        # The cursor ends its tile as the user does.
        after = phases.index(user) + 1
        hosts = [phase for phase in (*phases[after:], *phases[:after]) if phase in times]
        if traffic > room:  # it would push out what is still in use
            busy = [phase for phase in hosts if phase.blocking.cost * lanes >= _BUSY]
            fits = traffic <= target.scratchpad.capacity // 2 and not is_far
            hosts = busy if busy and fits else [user] * (user in times)
        total, elapsed = sum(map(times.__getitem__, hosts)), 0.0
        for host in hosts:
            tiles = elapsed / total + (phases.index(host) >= after)
            first = region.size * round(tiles * 256) // 256 + lead
            pace = region.size.hint * times[host] / total / host.points * _PACE_POINTS
            cursors[host].append(Cursor(region, first, math.ceil(pace)))
            elapsed += times[host]
    return cursors


def _first_uses(
    phases: Sequence[PacedNest], grid: Sequence[Index], streamed: Collection[Tensor]
) -> Iterator[tuple[FetchedRegion, PacedNest]]:
    """The tensors of which each tile takes a part of its own, with the first nest to do so."""
    seen = set(streamed)
    for phase in phases:
        for tensor in dict.fromkeys(access.tensor for access in phase.accesses):
            if tensor not in seen and (region := _region(phase, tensor, grid)) is not None:
                seen.add(tensor)
                yield region, phase


def _region(phase: PacedNest, tensor: Tensor, grid: Sequence[Index]) -> FetchedRegion | None:
    addresses = [access.address for access in phase.accesses if access.tensor is tensor]
    fastest = max((n for n, count in enumerate(grid) if count != 1), default=None)
    starts = [address.split(phase.extents)[0] for address in addresses]
    main, start = addresses[0], min(starts, key=lambda start: start.offset)
    spread = max(each.offset for each in starts) - start.offset
    step = ZERO if fastest is None else start.stride(fastest)
    if step is None or step.hint <= 0 or any((x - start).constant is None for x in starts):
        return None

    def span(axes: Collection[int]) -> Index:
        varying = main - main.split(axes)[0]
        return ZERO if varying.lower != 0 or varying.upper is None else varying.upper + spread + 1

    axes = [position for position in walk_of(main).axes if position in phase.extents]
    strides, counts = [step], []
    while axes and (stride := main.stride(axes[-1])) is not None:
        if stride.hint <= span(axes[:-1]).hint + _SHORTEST_RUN // tensor.dtype.bytes:
            break
        strides.append(stride)
        counts.append(phase.extents[axes.pop()])
    run, size = span(axes), tensor.dtype.bytes
    touched = len(addresses) * product(phase.extents[position] for position in axes).hint
    if run.hint > step.hint:  # the tile before has taken the first part
        start, run = start + run - step, step
    if not _SHORTEST_RUN <= run.hint * size <= touched * LINE_BYTES:
        return None
    if strides != [run] and any(each.constant is None for each in (run, *counts)):
        return None  # finding a line would take a division
    return FetchedRegion(tensor, start, run * size, tuple(x * size for x in strides), tuple(counts))


def _disorder(phase: PacedNest, tensor: Tensor) -> int:
    """The most bytes of a tensor that the nest takes in another order than memory's."""
    address = next(access.address for access in phase.accesses if access.tensor is tensor)
    in_memory = [n for n in reversed(walk_of(address).axes) if n in phase.extents]
    in_time = [position for position in phase.extents if position in in_memory]
    pairs = itertools.dropwhile(lambda pair: pair[0] == pair[1], zip(in_time, in_memory))
    mixed = [phase.extents[position].hint for position, _ in pairs]
    return math.prod(mixed) * tensor.dtype.bytes if mixed else 0
