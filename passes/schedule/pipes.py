"""The cost of a tile on a matrix core with vector cores beside it, whose pipes overlap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from npucc.dialects.targets import Target
from npucc.passes.schedule.sketch import Sketch
from npucc.passes.schedule.strips import Sharing
from npucc.passes.schedule.work import ProductWork, product_work, vector_cycles

_INSTRUCTION_START = 20  # cycles before a vector core's next instruction can use its result
_DEPENDENT = 1.6  # an instruction that waits for the one before, against one of a pair
_ACROSS_LANES = 7  # cycles to combine the lanes of one result
_IN_FLIGHT = 3  # turns that are between the first product and the last sum at one time
_OTHERS = 0.05  # the share of the other pipes' time that the slowest fails to hide


class Pace(NamedTuple):
    each: float
    """Cycles for each tile."""
    ends: float
    """Those that nothing overlaps, at the start and the end of a kernel."""


def pace(
    sketches: Sequence[Sketch], sharing: Sharing, sizes: Sequence[int], turns: float, target: Target
) -> Pace:
    products = {each: each.product for each in sketches if each.product is not None}
    works = [
        product_work(each, each.tile(sizes), target).times(turns if each.loop else 1)
        for each in products
    ]
    work = ProductWork(*map(sum, zip(*works)))
    unit = next(iter(products.values())).unit
    multiplying = max(work.multiplying, work.feeding) + work.blocks * target.step_cycles
    # Sums leave while others are made, if there is room for both.
    if len(products) == 1 and 2 * work.sums_bytes > target.memory(unit.sums_in).capacity:
        multiplying += work.storing
    vector = _vector_side(sharing, turns, target)
    pipes, chain = [multiplying, work.fetching, work.storing, vector], 0.0
    if sharing.runs:
        # Data goes to the vector cores and back through a copy and a flag each way.
        handing = 4 * target.memory(target.cache_of(unit)).latency * turns
        at_once = 0.5 if len(works) > 1 and works[0].blocks <= turns else 1  # in two parts
        chain = max(
            1.5 * at_once * works[0].storing + handing, (sum(pipes) + 2 * handing) / _IN_FLIGHT
        )
    slowest, ends = max(chain, *pipes), (work.storing + min(vector, multiplying)) / turns
    return Pace(slowest + _OTHERS * (sum(pipes) - slowest), ends)


def _vector_side(sharing: Sharing, turns: float, target: Target) -> float:
    strips = math.prod(math.ceil(a / b) for a, b in zip(sharing.part, sharing.strip(target)))
    total = 0.0
    for sketch in itertools.chain(*sharing.runs):
        tile = sketch.tile(sharing.part)
        cycles = strips * (1 + sketch.instructions) * _INSTRUCTION_START
        cycles += vector_cycles(sketch, tile, target) * _DEPENDENT
        results = sketch.uses[-1].walk.measure(tile)[0]
        cycles += _ACROSS_LANES * results * (results < sketch.points(tile))
        total += cycles * (turns if sketch.loop else 1)
    return total
