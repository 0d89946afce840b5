"""The cost model: how long a kernel takes with one tile of its shared axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from npucc.dialects.index import ZERO
from npucc.dialects.targets import Target
from npucc.passes.schedule.footprint import footprint
from npucc.passes.schedule.pipes import pace
from npucc.passes.schedule.sketch import Sketch
from npucc.passes.schedule.strips import Sharing, matrix_core
from npucc.passes.schedule.work import product_work, suits_its_unit, vector_cycles

_RAGGED = 0.1  # the share of its missing points that a ragged tile still pays for
_FEW_POINTS = 64
_HIDDEN = 0.25  # the share of such a step that still shows
_STRAGGLING = 0.15  # tiles that the slowest core is behind the others
_CACHED = 0.2  # the cost of reading from the scratchpad, as a share of reading from memory
_UNFIT = 1e15  # for each point, so that the smallest of the tiles that do not fit is best


@dataclass(frozen=True)
class Tiling:
    sizes: tuple[int, ...]
    cycles: float
    resident: bool
    """Whether all that a tile touches fits the scratchpad. If not, its stages must stream."""

    def rank(self, target: Target) -> tuple[bool, float]:
        """Lower is better. A scratchpad that cannot spill makes fitting it come first."""
        return not (self.resident or target.scratchpad.spills), self.cycles


def estimate(sketches: Sequence[Sketch], sizes: tuple[int, ...], target: Target) -> Tiling:
    """The cycles are infinite if a matrix unit cannot hold its share."""
    tiles = [sketch.tile(sizes) for sketch in sketches]
    needs = footprint(sketches, tiles, target)
    held = needs.pop(target.scratchpad.name)
    overflows = any(nbytes > target.memory(name).capacity for name, nbytes in needs.items())
    if overflows or not all(map(suits_its_unit, sketches, tiles, itertools.repeat(target))):
        return Tiling(sizes, math.inf, resident=False)
    turns, cores = _turns(sketches, sizes), target.core.count
    if (core := matrix_core(sketches, target)) is not None:
        if (sharing := Sharing.of(sketches, sizes, target)).room <= target.scratchpad.capacity / 3:
            return Tiling(sizes, _UNFIT * math.prod(sharing.part), resident=False)
        (each, ends), resident, cores = (
            pace(sketches, sharing, sizes, turns, target),
            True,
            core.count,
        )
    else:
        resident, ends = held <= target.scratchpad.capacity, 0.0
        nearest = target.memory(target.core.nearest).capacity
        again = 1 if not resident else _CACHED if held > nearest else 0
        each = _in_turn(sketches, tiles, turns, again, target)

    first = sketches[0]
    shares = [first.extents[position] / tiles[0][position] for position in first.shared]
    count = math.prod(map(math.ceil, shares))
    average = each * (_RAGGED + (1 - _RAGGED) * math.prod(shares) / count)
    spread = max(each, math.ceil(count / cores) * average) + (ends or _STRAGGLING * each)
    alone = count * average + ends + target.solo_cycles
    return Tiling(sizes, min(target.launch_cycles + spread, alone), resident)


def _in_turn(
    sketches: Sequence[Sketch],
    tiles: Sequence[Sequence[int]],
    turns: float,
    again: float,
    target: Target,
) -> float:
    """The cycles of one tile on a core that runs every stage."""
    total, seen = 0.0, set[int]()
    for sketch, tile in zip(sketches, tiles, strict=True):
        if sketch.product is None:
            computing = vector_cycles(sketch, tile, target)
        else:
            work = product_work(sketch, tile, target)
            computing = max(work.multiplying + work.feeding, work.fetching)
        moving = _traffic(sketch, tile, again, seen, target) / target.bytes_per_cycle
        # With two copies of a tile, a step on a row's statistics passes while the next tile moves.
        is_hidden = target.scratchpad.copies > 1 and total and sketch.points(tile) <= _FEW_POINTS
        starting = target.step_cycles * (_HIDDEN if is_hidden else 1)
        total += (starting + computing + moving) * (turns if sketch.loop else 1)
    return total


def _traffic(
    sketch: Sketch, tile: Sequence[int], again: float, seen: set[int], target: Target
) -> float:
    """Bytes, weighed by how far they come. `again` is the weight of what an earlier stage used."""
    traffic = 0.0
    for use in sketch.uses:
        elements, run = use.walk.measure(tile)
        size = elements * use.element_bytes
        shared_by_tiles = len(set(use.walk.axes) & set(sketch.shared)) < len(sketch.shared)
        if use.local or use.tensor in seen:
            traffic += size * again
        elif shared_by_tiles and use.total_bytes <= target.scratchpad.capacity / 4:
            traffic += size * _CACHED / 4
        else:
            traffic += size * (1 + target.burst_bytes / (run * use.element_bytes))
        if sketch.scattered and use is sketch.uses[-1]:  # it is filled, and then updated
            traffic += size * again
        seen.add(use.tensor)
    return traffic


def _turns(sketches: Sequence[Sketch], sizes: Sequence[int]) -> float:
    """How many turns of the shared loop the middle tile takes, given the turns that it skips."""
    if (last := next((each for each in reversed(sketches) if each.loop), None)) is None:
        return 1
    position, count = last.loop[0], last.extents[last.loop[0]] / last.loop[1]
    count = (count + 1) / 2 if last.bounded else count
    for condition in last.where:
        at = [0] * len(last.extents)
        for axis, size in enumerate(last.tile(sizes)[: len(last.shared)]):
            rising = (condition.stride(axis) or ZERO).nonnegative
            at[axis] = (last.extents[axis] + (size if rising else -size)) // 2
        if step := (condition.stride(position) or ZERO).hint:
            edge = -condition.evaluate(axes=at) / step
            live = edge + 0.5 if step < 0 else last.extents[position] - edge + 0.5
            count = min(count, max(1, live))
    return count
