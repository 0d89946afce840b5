"""The cycles that one stage keeps a unit busy for, on one tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from npucc.dialects.hardware import GLOBAL
from npucc.dialects.targets import Target
from npucc.passes.schedule.blocks import block_of, round_up, volume
from npucc.passes.schedule.footprint import WORD
from npucc.passes.schedule.sketch import ProductSketch, Sketch

_ARRANGING = 0.5  # cycles to move one element into a panel


class ProductWork(NamedTuple):
    multiplying: float
    feeding: float
    """From the operands' memory to the unit."""
    fetching: float
    storing: float
    blocks: float
    """How many times the unit is started."""
    sums_bytes: float

    def times(self, count: float) -> ProductWork:
        return ProductWork(*(each * count for each in self))._replace(sums_bytes=self.sums_bytes)


def suits_its_unit(sketch: Sketch, tile: Sequence[int], target: Target) -> bool:
    """Whether a product's tile is one that a unit with matrices of its own can take."""
    if (product := sketch.product) is None or not product.unit.takes_matrices:
        return True
    sides, block = (product.rows, product.columns), block_of(sketch, tile, target)
    widest = product.unit.bias_columns if product.biased else product.unit.longest_side
    return (
        volume(tile, product.batch) == 1
        and all(tile[side.axes[-1]] > 1 for side in sides if side.axes)
        and product.rows.length(block) <= product.unit.longest_side
        and product.columns.length(block) <= widest
    )


def vector_cycles(sketch: Sketch, tile: Sequence[int], target: Target) -> float:
    lanes = target.core.vector_bytes // WORD
    vectors = math.ceil(sketch.points(tile) / lanes)
    if sketch.scattered and not _updates_along_rows(sketch):
        # Each update finds its place anew, however narrow the tile.
        vectors += math.prod(tile[sketch.scattered[-1] :])
    return vectors * sketch.instructions / 2


def _updates_along_rows(sketch: Sketch) -> bool:
    """Whether each row of a scatter has updates of its own, which lie side by side."""
    walks = (use.walk.axes for use in sketch.uses[:-1] if {*use.walk.axes} & {*sketch.shared})
    return any(axes[0] >= sketch.scattered[-1] for axes in walks)


def product_work(sketch: Sketch, tile: Sequence[int], target: Target) -> ProductWork:
    product = sketch.product
    assert product is not None
    unit, block = product.unit, block_of(sketch, tile, target)
    rows, columns = product.rows.length(tile), product.columns.length(tile)
    depth = volume(tile, product.depth) * volume(tile, product.batch)
    passes = math.ceil(volume(tile, product.columns.axes) / volume(block, product.columns.axes))
    blocks = depth / volume(block, product.depth) * passes
    run = product.right.walk.measure(block)[1] * product.right.element_bytes

    multiplying = (rows + 1) * columns * unit.cycles / (unit.m * unit.n * unit.k)
    fed = rows * passes + columns * (1 + _overflow(product, block, target) * rows / unit.rows)
    feeding = fed * unit.operands.bytes / unit.feed_bytes_per_cycle
    if not product.ready:
        waiting = product.right.element_bytes / unit.feed_bytes_per_cycle * target.burst_bytes / run
        feeding += columns * (_ARRANGING + waiting)

    cache = target.cache_of(unit)
    is_cached = cache and product.operand_bytes <= target.memory(cache).capacity
    latency = target.memory(cache).latency if cache else 0
    fetched = rows * passes + columns * (max(1, target.burst_bytes / run) if cache else 1)
    fetching = (
        fetched
        * unit.operands.bytes
        / target.rate(cache if is_cached else GLOBAL, unit.operands_in)
    )
    # Each band waits for the one before it.
    sides = product.rows, product.columns
    loads = sum(volume(tile, side.banded) - 1 for side in sides)
    stores = math.prod(volume(tile, side.axes[:-1]) for side in sides) - 1

    result = sketch.uses[-1]
    elements, run = result.walk.measure(tile)
    stored = elements / run * round_up(run * result.element_bytes, target.burst_bytes)
    return ProductWork(
        depth * multiplying,
        depth * feeding,
        depth * fetching + blocks * loads * latency,
        stored / target.rate(unit.sums_in, cache or GLOBAL) + stores * latency,
        blocks,
        rows * product.columns.length(block) * unit.sums.bytes,
    )


def _overflow(product: ProductSketch, block: Sequence[int], target: Target) -> float:
    """The share of a right block, past its part of the memory, that each few rows fetch again."""
    unit = product.unit
    held = volume(block, product.depth) * volume(block, product.columns.axes) * unit.operands.bytes
    return min(1, max(0, 4 * held / target.memory(unit.operands_in).capacity - 1))
