"""The cost model: how long a kernel takes with one tile of its shared axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from npucc.dialects.hardware import GLOBAL
from npucc.dialects.index import ZERO
from npucc.dialects.targets import Target
from npucc.passes.schedule.blocks import block_of, round_up, volume
from npucc.passes.schedule.footprint import WORD, footprint
from npucc.passes.schedule.sketch import Sketch

_RAGGED = 0.1  # the share of its missing points that a ragged tile still pays for
_STRAGGLING = 0.15  # tiles that the slowest core is behind the others
_CACHED = 0.2  # the cost of reading from the scratchpad, as a share of reading from memory
_ARRANGING = 0.5  # cycles to move one element into a panel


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
    resident = held <= target.scratchpad.capacity
    if any(nbytes > target.memory(name).capacity for name, nbytes in needs.items()):
        return Tiling(sizes, math.inf, resident)
    nearest = target.memory(target.core.nearest).capacity
    again = 1 if not resident else _CACHED if held > nearest else 0

    each, seen, turns = 0.0, set[int](), _turns(sketches, sizes)
    for sketch, tile in zip(sketches, tiles, strict=True):
        computing = (_product_cycles if sketch.product else _vector_cycles)(sketch, tile, target)
        moving = _traffic(sketch, tile, again, seen, target) / target.bytes_per_cycle
        each += (target.step_cycles + computing + moving) * (turns if sketch.loop else 1)

    kinds = (target.kind(s.product.unit.core) for s in sketches if s.product is not None)
    cores, first = next(kinds, target.core).count, sketches[0]
    shares = [first.extents[position] / tiles[0][position] for position in first.shared]
    count = math.prod(map(math.ceil, shares))
    average = each * (_RAGGED + (1 - _RAGGED) * math.prod(shares) / count)
    spread = max(each, math.ceil(count / cores) * average) + _STRAGGLING * each
    alone = count * average + target.solo_cycles
    return Tiling(sizes, min(target.launch_cycles + spread, alone), resident)


def _vector_cycles(sketch: Sketch, tile: Sequence[int], target: Target) -> float:
    lanes = target.core.vector_bytes // WORD
    return math.ceil(sketch.points(tile) / lanes) * sketch.instructions / 2


def _product_cycles(sketch: Sketch, tile: Sequence[int], target: Target) -> float:
    """The unit works on one block while the next is fetched."""
    product = sketch.product
    assert product is not None
    unit, right, block = product.unit, product.right, block_of(sketch, tile, target)
    rows, depth = round_up(volume(tile, product.rows), unit.m), volume(tile, product.depth)
    columns = volume(tile, product.columns[:-1]) * round_up(tile[product.columns[-1]], unit.n)
    passes = math.ceil(volume(tile, product.columns) / volume(block, product.columns))
    moved = (rows * passes + columns) * unit.operands.bytes

    working = (rows + 1) * columns * unit.cycles / (unit.m * unit.n * unit.k)
    working += moved / unit.feed_bytes_per_cycle
    if not product.ready:
        run = right.walk.measure(block)[1] * right.element_bytes
        waiting = right.element_bytes / unit.feed_bytes_per_cycle * target.burst_bytes / run
        working += columns * (_ARRANGING + waiting)
    # A block that outgrows its share of the memory is fetched again for each few rows.
    held = volume(block, product.depth) * volume(block, product.columns) * unit.operands.bytes
    excess = min(1, max(0, 4 * held / target.memory(unit.operands_in).capacity - 1))
    working += excess * rows / unit.rows * columns * unit.operands.bytes / unit.feed_bytes_per_cycle
    fetching = moved / target.rate(GLOBAL, unit.operands_in)
    return depth * max(working, fetching) * volume(tile, product.batch)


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
        seen.add(use.tensor)
    return traffic


def _turns(sketches: Sequence[Sketch], sizes: Sequence[int]) -> float:
    """How many turns of the shared loop the middle tile takes, given the turns that it skips."""
    if (last := next((each for each in reversed(sketches) if each.loop), None)) is None:
        return 1
    position, count = last.loop[0], last.extents[last.loop[0]] / last.loop[1]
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
