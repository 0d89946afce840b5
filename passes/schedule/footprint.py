"""How much of each memory a tile takes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from npucc.dialects.targets import Target
from npucc.passes.schedule.blocks import block_of, round_up, volume
from npucc.passes.schedule.sketch import Sketch, Use

WORD = 4
"""Bytes in the usual compute type."""


class Overflow(Exception):
    """A back end has found that a tile takes more of a memory than there is."""

    def __init__(self, memory: str, nbytes: int) -> None:
        super().__init__(memory, nbytes)
        self.memory, self.nbytes = memory, nbytes


def footprint(
    sketches: Sequence[Sketch], tiles: Sequence[Sequence[int]], target: Target
) -> Counter[str]:
    """The bytes of each memory that hold everything which the stages touch on these tiles."""
    scratchpad, needs = target.scratchpad, Counter[str]()
    held: dict[int, float] = {}
    copies, busiest = 1 if _is_one_round(sketches, tiles, target) else scratchpad.copies, 0
    for sketch, tile in zip(sketches, tiles, strict=True):
        if sketch.absorbed:
            continue
        if (product := sketch.product) is not None:
            unit, block = product.unit, block_of(sketch, tile, target)
            rows = product.rows.length(block)
            columns = product.columns.length(block)
            operands = target.memory(unit.operands_in)
            if operands is not scratchpad:
                depth = round_up(volume(block, product.depth), unit.k) * unit.operands.bytes
                needs[operands.name] += (rows + columns) * depth * operands.copies
            if unit.sums_in != scratchpad.name:
                needs[unit.sums_in] += rows * columns * unit.sums.bytes
                continue
        else:
            busiest = max(busiest, sketch.points(tile))
        for use in sketch.uses:
            size = padded_bytes(use, tile, target) * (1 if use.local else copies)
            held[use.tensor] = max(held.get(use.tensor, 0), size)
    at_once = _most_at_once(held, sketches, target)
    needs[scratchpad.name] += int(at_once) + target.core.temporaries * WORD * busiest
    return needs


def _is_one_round(
    sketches: Sequence[Sketch], tiles: Sequence[Sequence[int]], target: Target
) -> bool:
    """Whether each core takes one tile, all at once, so that no second copy is ever filled."""
    count = math.prod(math.ceil(sketches[0].extents[n] / tiles[0][n]) for n in sketches[0].shared)
    return 1 < count <= target.core.count and all(
        not each.dynamic and (position in each.shared or size == each.extents[position])
        for each, tile in zip(sketches, tiles)
        for position, size in enumerate(tile)
    )


def padded_bytes(use: Use, tile: Sequence[int], target: Target) -> float:
    elements, run = use.walk.measure(tile)
    return elements / run * round_up(run * use.element_bytes, target.scratchpad.alignment)


def local_bytes(sketches: Sequence[Sketch], sizes: Sequence[int], target: Target) -> float:
    """The bytes of the tensors that stay in the scratchpad, even when stages stream."""
    nbytes: dict[int, float] = {}
    for each in sketches:
        if (use := each.uses[-1]).local:
            tile = each.tile(sizes)
            row = next((tile[axis] for axis in use.walk.axes if tile[axis] > 1), 1)
            padded = round_up(row * max(WORD, use.element_bytes), target.scratchpad.alignment)
            nbytes[use.tensor] = use.walk.measure(tile)[0] / row * padded
    return _most_at_once(nbytes, sketches, target)


def _most_at_once(nbytes: dict[int, float], sketches: Sequence[Sketch], target: Target) -> float:
    """In a scratchpad that is no cache, a local tensor gives up its place after its last reader."""
    if target.scratchpad.spills or any(each.loop or each.product for each in sketches):
        return sum(nbytes.values())
    steps = [(use.tensor, n) for n, each in enumerate(sketches) for use in each.uses if use.local]
    first, last = dict(reversed(steps)), dict(steps)
    return max(
        sum(size for x, size in nbytes.items() if first.get(x, step) <= step <= last.get(x, step))
        for step in range(len(sketches))
    )


def locals_fit(sketches: Sequence[Sketch], sizes: Sequence[int], target: Target) -> bool:
    """A memory that cannot spill must keep room to stream everything else."""
    share = 2 if target.scratchpad.spills else 1 / 4
    return local_bytes(sketches, sizes, target) <= share * target.scratchpad.capacity
