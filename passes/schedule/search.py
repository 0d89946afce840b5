"""Finds the tile of a kernel's shared axes that the cost model likes best.

Fusion asks whether a group of stages is worth making, and `schedule` asks for the tile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from npucc.dialects.caches import cached_for_a_compile
from npucc.dialects.graph import Graph
from npucc.dialects.targets import Target
from npucc.passes.schedule.blocks import round_up, side_cuts
from npucc.passes.schedule.cycles import Tiling, estimate
from npucc.passes.schedule.footprint import locals_fit
from npucc.passes.schedule.sketch import Sketch, Sketches, Use, sketch_kernel

_SHORT_AXIS = 8
_GRANULE = 32  # elements of a contiguous axis that a tile takes at the least
_MINOR = 4  # a stage that many times smaller than another need not have whole vectors


def best_tiling(kernel: Graph, target: Target) -> Tiling:
    return choose(sketch_kernel(kernel, target), target)


@cached_for_a_compile
def choose(sketches: Sketches, target: Target) -> Tiling:
    products = [each for each in sketches if each.product is not None]
    if not products:
        return _grown(sketches, target)
    largest = max(products, key=lambda sketch: math.prod(sketch.extents))
    stored = (each for each in reversed(sketches) if not each.uses[-1].local)
    main = max(stored, key=lambda each: each.uses[-1].total_bytes, default=sketches[-1])
    batch, whole = _batch_axes(products), _whole_axes(main)
    if main.uses[-1].total_bytes <= target.scratchpad.capacity // 8:
        whole &= batch  # its stores hit the cache, and it may have few other rows for the cores
    tiles = _product_tiles(largest, batch, whole, target)
    tilings = (estimate(sketches, sizes, target) for sizes in tiles)
    return min(tilings, key=lambda tiling: tiling.rank(target))


def _whole_axes(main: Sketch) -> set[int]:
    """The numbers of the short shared axes along which the largest result is contiguous.

    They stay whole, so that stores are contiguous too: a filter's taps are such axes.
    """
    short = itertools.takewhile(lambda n: main.extents[n] <= _SHORT_AXIS, main.uses[-1].walk.axes)
    return {main.shared.index(n) for n in itertools.islice(short, 2) if n in main.shared}


def _batch_axes(products: Sequence[Sketch]) -> set[int]:
    """The numbers of the shared axes that both operands of some product use."""
    return {
        number
        for each in products
        for number, position in enumerate(each.shared)
        if each.product and position in each.product.batch
    }


def _product_tiles(
    sketch: Sketch, batch: set[int], whole: set[int], target: Target
) -> Iterator[tuple[int, ...]]:
    """Whole blocks of the product's unit, which divide its sides about evenly."""
    product = sketch.product
    assert product is not None
    whole = set() if product.unit.takes_matrices else whole
    single = {sketch.shared[number]: 1 for number in batch - whole}
    cut = {*sketch.shared} - single.keys() - {sketch.shared[number] for number in whole}
    rows, columns = (
        side_cuts(sketch, [position for position in side if position in cut], granule, target)
        for side, granule in (
            (product.rows.axes, product.unit.rows),
            (product.columns.axes, product.width),
        )
    )
    for tall, wide in itertools.product(rows, columns):
        sizes = single | tall | wide
        yield tuple(sizes.get(position, 0) for position in sketch.shared)


def _grown(sketches: Sketches, target: Target) -> Tiling:
    """Grow the tile along whichever axis helps most, and keep the best seen on the way."""
    extents = [sketches[0].extents[position] for position in sketches[0].shared]
    ladders = list(map(_ladder, extents, _granules(sketches, target)))
    if len(ladders) == 1 and not target.scratchpad.spills and ladders[0][0] == 1:
        ladders = [sorted({*ladders[0], math.ceil(extents[0] / target.core.count)})]  # one round
    rungs = [0] * len(ladders)

    def at(rungs: Sequence[int]) -> Tiling:
        sizes = tuple(ladder[rung] for ladder, rung in zip(ladders, rungs, strict=True))
        return estimate(sketches, sizes, target)

    def is_allowed(tiling: Tiling) -> bool:
        fits = tiling.resident or target.scratchpad.spills
        return fits and locals_fit(sketches, tiling.sizes, target)

    best = current = at(rungs)
    while current.cycles < 1.5 * best.cycles:
        larger = [
            [rung + (axis == grown) for axis, rung in enumerate(rungs)]
            for grown in reversed(range(len(rungs)))
            if rungs[grown] + 1 < len(ladders[grown])
        ]
        options = [(tiling, option) for option in larger if is_allowed(tiling := at(option))]
        if not options:
            break
        current, rungs = min(options, key=lambda option: option[0].cycles)
        best = min(best, current, key=lambda tiling: tiling.cycles)
    return best


def shrunk(sketches: Sketches, best: Tiling, target: Target) -> Tiling:
    """Growing may have passed by the tiles that a cache nearer than the scratchpad holds."""
    if target.core.nearest == target.core.scratchpad or any(each.product for each in sketches):
        return best
    extents = [sketches[0].extents[position] for position in sketches[0].shared]
    for number, ladder in enumerate(map(_ladder, extents, _granules(sketches, target))):
        before, own, after = best.sizes[:number], best.sizes[number], best.sizes[number + 1 :]
        smaller = (estimate(sketches, (*before, n, *after), target) for n in ladder if n < own)
        best = min([best, *smaller], key=lambda tiling: tiling.cycles)
    return best


def _granules(sketches: Sketches, target: Target) -> list[int]:
    """For each shared axis, what its tile size should be a multiple of."""
    heaviest = max(sketches, key=lambda sketch: math.prod(sketch.extents))
    fastest = {use.walk.axes[0] for use in heaviest.uses if _is_heavy(use, heaviest)}
    granule = max(target.scratchpad.alignment // 2, _GRANULE)
    sizes = dict.fromkeys(fastest, granule)
    if heaviest.scattered and target.scratchpad.spills:  # cores would fight over a row's lines
        sizes |= dict.fromkeys(heaviest.uses[-1].walk.axes[:1], granule)
    for use in heaviest.uses:  # the taps of a filter's gradient share their loads
        inside = {step for step, position in use.walk.steps if position not in heaviest.shared}
        taps = (n for step, n in use.walk.steps if step in inside)
        sizes |= {n: heaviest.extents[n] for n in taps if heaviest.extents[n] <= _SHORT_AXIS}
    turned = {  # a transposed copy has another fastest axis
        sketch.shared.index(use.walk.axes[0])
        for sketch in sketches
        if math.prod(sketch.extents) * _MINOR >= math.prod(heaviest.extents)
        for use in sketch.uses
        if _is_heavy(use, sketch) and use.walk.axes[0] in sketch.shared
    }
    return [sizes.get(x, granule if n in turned else 1) for n, x in enumerate(heaviest.shared)]


def _ladder(extent: int, granule: int) -> list[int]:
    """Tile sizes that about double, each dividing `extent` as evenly as it can."""
    sizes = {extent}
    size = granule
    while size < extent:
        unit = max(granule, min(size, 8))
        near = range(round_up(size * 0.75, unit), int(size * 1.5), unit)
        even = round_up(extent / math.ceil(extent / size), unit)
        sizes.add(min(extent, next((n for n in near[:64] if extent % n == 0), even)))
        size *= 2
    return sorted(sizes)


def _is_heavy(use: Use, sketch: Sketch) -> bool:
    walked = math.prod(sketch.extents[position] for position in use.walk.axes)
    return bool(use.walk.steps) and walked == math.prod(sketch.extents)
