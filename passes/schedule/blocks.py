"""The ways to cut a side of a matrix product: its rows, its columns or its depth."""

from __future__ import annotations

import math
from collections.abc import Sequence

from npucc.dialects.targets import Target
from npucc.passes.schedule.sketch import Sketch

Sizes = dict[int, int]
"""The tile size of each axis that is cut."""

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_OWN_ROWS = 256
_BLOCKS_HELD = 4  # two of each operand: one in use, and one on its way


def block_of(sketch: Sketch, tile: Sequence[int], target: Target) -> list[int]:
    """The extents that a product takes at a time within `tile`."""
    sizes = block_sizes(sketch, tile, target)
    return [sizes.get(position, extent) for position, extent in enumerate(tile)]


def block_sizes(sketch: Sketch, tile: Sequence[int], target: Target) -> Sizes:
    """How a product cuts its own axes within `tile`, so that its unit's memories hold a block."""
    product = sketch.product
    assert product is not None
    unit, block, sizes = product.unit, list(tile), Sizes()
    if unit.panels:  # each batch has panels of its own, which the one before prefetches
        sizes |= {n: 1 for n in product.batch if n not in sketch.shared}
        block = [sizes.get(position, extent) for position, extent in enumerate(tile)]
    operands, sums = target.memory(unit.operands_in), target.memory(unit.sums_in)
    room = operands.capacity // _BLOCKS_HELD // unit.operands.bytes
    rows = product.rows.length(tile)
    free = [n for n in product.columns.axes if n not in sketch.shared and (n,) != sketch.loop[:1]]
    granule = math.lcm(unit.n, unit.k)

    def cut(axes: Sequence[int], most: int, granule: int) -> None:
        for position, size in _at_most(sketch, axes, max(granule, most), granule, target).items():
            block[position] = sizes[position] = size

    # Where the cut falls on the innermost loop, as on unpacked filters, that must stay long.
    deepest = unit.deepest * (3 if product.turned and not unit.takes_matrices else 1)
    if unit.takes_matrices and not {*product.rows.axes} & {*sketch.shared}:  # tiled by columns
        most = sums.capacity // (product.columns.length(tile) * unit.sums.bytes)
        cut(product.rows.axes, min(most, _MOST_OWN_ROWS) // granule * granule, granule)
        rows = product.rows.length(block)
    if not sums.spills:
        columns = min(unit.longest_side, sums.capacity // (rows * unit.sums.bytes))
        cut(free, columns // granule * granule, granule)
    if not operands.spills:
        widest = max(rows, product.columns.length(block))
        deepest = min(deepest, room // product.peers // widest // granule * granule)
    cut(product.depth, deepest, granule)
    if sums.spills:
        cut(free, room // volume(block, product.depth), product.width)
    return sizes


def side_cuts(sketch: Sketch, axes: Sequence[int], granule: int, target: Target) -> list[Sizes]:
    """The ways to cut one side of a tile out of `axes`, which are slowest first."""
    assert sketch.product is not None
    found: dict[tuple[int, int], Sizes] = {}
    for level in _levels(sketch, axes, target):
        position = axes[level]
        extent, inside = sketch.extents[position], volume(sketch.extents, axes[level + 1 :])
        for count in {*_COUNTS, *(math.ceil(extent / (granule * n)) for n in _COUNTS), extent}:
            sizes = _cut(sketch, axes, level, count, granule)
            if sizes[position] * inside <= sketch.product.unit.longest_side:
                found[level, -sizes[position]] = sizes
    return [found[key] for key in sorted(found)] or [{}]


def volume(extents: Sequence[int], axes: Sequence[int]) -> int:
    return math.prod([extents[position] for position in axes])


def _levels(sketch: Sketch, axes: Sequence[int], target: Target) -> range:
    """The places in `axes` where a cut may fall. The axes inside it are taken whole."""
    assert sketch.product is not None
    # A shared loop can skip the turns that a mask hides only on a tile of a known size.
    bounded = sketch.loop or not target.memory(sketch.product.unit.operands_in).spills
    must_cut = (n for n, axis in enumerate(axes) if bounded and axis in sketch.dynamic)
    flat = sketch.product.unit.takes_matrices and tuple(axes) == sketch.product.depth
    first = len(axes) - 1 if flat else max(must_cut, default=0)
    return range(max(0, first), len(axes))


def _cut(sketch: Sketch, axes: Sequence[int], level: int, count: int, granule: int) -> Sizes:
    """About `count` parts of one axis, with those outside it one by one and those inside whole."""
    position = axes[level]
    size, dynamic = math.ceil(sketch.extents[position] / count), position in sketch.dynamic
    if level == len(axes) - 1 and (count > 1 or dynamic):
        size = round_up(size, granule)
    size = size if dynamic else min(size, sketch.extents[position])
    return dict.fromkeys(axes[:level], 1) | {position: size}


def _at_most(sketch: Sketch, axes: Sequence[int], most: int, granule: int, target: Target) -> Sizes:
    """The even cut of `axes` into the largest blocks of about `most` points."""
    for level in _levels(sketch, axes, target):
        position, inside = axes[level], volume(sketch.extents, axes[level + 1 :])
        if inside <= most:
            extent, step = sketch.extents[position], granule if level == len(axes) - 1 else 1
            fewest = math.ceil(extent / (most // inside))
            counts = range(fewest, fewest if position in sketch.dynamic else 2 * fewest)
            even = (n for n in counts if extent % (n * step) == 0)
            return _cut(sketch, axes, level, next(even, fewest), granule)
    return {}


def round_up(value: float, unit: int) -> int:
    return math.ceil(value / unit) * unit
