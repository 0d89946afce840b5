"""The `schedule` pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from npucc.dialects.graph import Graph
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.targets import Target
from npucc.passes.analysis.locality import main_walk, sliding_axes
from npucc.passes.base import GraphPass
from npucc.passes.levels import KERNELS
from npucc.passes.schedule.blocks import Sizes, block_sizes, round_up
from npucc.passes.schedule.footprint import footprint, local_bytes
from npucc.passes.schedule.search import choose, shrunk
from npucc.passes.schedule.sketch import Sketch, Sketches, sketch_kernel
from npucc.passes.schedule.sorts import most_rows, sort_tiles

_REGISTER_COLUMNS = 128  # results that two passes over the registers hold
_LONG_RUN = 1024  # elements in a page
_SHORTEST_DYNAMIC = 32
_LOG_SUM_PIECE = 128  # the same in every schedule, and so is the order of its roundings
_PIECE_UNIT = 128  # a ragged last piece costs as much as a whole one, so pieces are made even


@dataclass(frozen=True)
class Schedule(GraphPass):
    """Chooses each stage's tile sizes from the target's description. `tile` applies them.

        reduce<4096> sum over 768 { ... }     ->   reduce<4096> sum over 768 tiles (8, 0) { ... }
        contract<512x1536> over 768 { ... }   ->   contract<512x1536> over 768 tiles (512, 48, 384)

    The tile of the shared axes is the first level. The second is what each stage takes of its own
    axes at a time. Sizes that a kernel already has are kept, so a schedule can be forced.
    """

    takes = (KERNELS,)
    target: Target
    most_points: int = 0
    """A bound on the tile of the shared axes, which then gives up whole bursts if it must."""

    def transform(self, graph: Graph) -> Graph:
        if graph.shared is None or any(stage.tiles for stage in graph.stages):
            return graph
        target, sketches = self.target, sketch_kernel(graph, self.target)
        best = shrunk(sketches, choose(sketches, target), target)
        sizes = list(best.sizes)
        if not any(each.product for each in sketches):
            sizes = self._with_headroom(graph.stages[0], sketches, sizes)
        most_points = min([self.most_points or math.inf, *most_rows(graph, target)])
        while math.prod(filter(None, sizes)) > most_points:
            sizes[sizes.index(max(sizes))] //= 2
        room = target.scratchpad.capacity - local_bytes(sketches, sizes, target)
        stages = []
        for stage, each in zip(graph.stages, sketches, strict=True):
            tile, own = each.tile(sizes), range(len(sizes), len(stage.extents))
            if each.product is not None:
                cut = block_sizes(each, tile, target)
            elif target.scratchpad.spills:
                cut = _in_row_order(stage, tile, target.scratchpad.streams)
            elif not best.resident or each.dynamic.intersection(own):
                cut = self._streamed(stage, each, tile, room)
            else:
                cut = {}
            if stage.kind is Kind.SORT:
                cut = sort_tiles(stage, graph, target)
            elif stage.combiner is Combiner.LOG_SUM:
                cut[stage.along[0]] = _LOG_SUM_PIECE
            stages.append(replace(stage, tiles=(*sizes, *(cut.get(n, 0) for n in own))))
        return replace(graph, stages=tuple(stages))

    def _held(self, sketches: Sequence[Sketch], tiles: Sequence[Sequence[int]]) -> int:
        return footprint(sketches, tiles, self.target)[self.target.scratchpad.name]

    def _with_headroom(self, stage: Stage, sketches: Sketches, sizes: list[int]) -> list[int]:
        """Let a dynamic axis that one tile covers grow, so that a small hint does no harm."""
        target = self.target
        room = min(target.memory(target.core.nearest).capacity, target.scratchpad.capacity // 2)

        def fits(sizes: Sequence[int]) -> bool:
            return self._held(sketches, [each.tile(sizes) for each in sketches]) <= room

        for axis in reversed(range(len(sizes))):
            extent = stage.extents[axis]
            if extent.constant is None and sizes[axis] >= extent.hint:
                size = _power_of_two(sizes[axis])
                while size < 2 * (extent.limit or 2**20) and fits(
                    [*sizes[:axis], size, *sizes[axis + 1 :]]
                ):
                    sizes[axis], size = size, size * 2
        return sizes

    def _streamed(self, stage: Stage, each: Sketch, tile: list[int], room: float) -> Sizes:
        """The largest tile of the stage's own axes that fits `room`, fastest axis first."""
        each = replace(each, uses=tuple(use for use in each.uses if not use.local))
        walked = main_walk(stage, [*stage.reads, stage.write]).axes
        own = [n for n in range(len(each.shared), len(tile)) if (n,) != stage.loop[:1]]
        tile = [1 if n in own else size for n, size in enumerate(tile)]
        # Each piece of a scatter's result costs a pass over all the updates, so that comes first.
        first = stage.along if stage.kind is Kind.SCATTER else ()
        for axis in dict.fromkeys(a for a in (*first, *walked, *reversed(own)) if a in own):
            extent = stage.extents[axis]
            tile[axis] = extent.constant or _power_of_two(max(extent.hint, _SHORTEST_DYNAMIC))
            while tile[axis] > 1 and self._held([each], [tile]) > room * (1 - (axis in first) / 8):
                tile[axis] = _power_of_two(tile[axis]) // 2
            if extent.constant and extent.constant > tile[axis] > _PIECE_UNIT:
                tile[axis] = round_up(
                    extent.constant / -(-extent.constant // tile[axis]), _PIECE_UNIT
                )
        return {axis: tile[axis] for axis in own if tile[axis] != stage.extents[axis]}


def _in_row_order(stage: Stage, tile: Sequence[int], streams: int) -> Sizes:
    """Loop over a reduced axis outside the results that lie between its points.

    Memory is then read in its own order, and each result accumulates in the cache.
    """
    rank = stage.result.rank
    walked = [axis for axis in main_walk(stage, stage.reads).axes if tile[axis] > 1]
    first = next((place for place, axis in enumerate(walked) if axis < rank), len(walked))
    outer = [axis for axis in walked[first:] if axis >= rank]
    if stage.kind is not Kind.REDUCE or stage.loop or not outer or not streams:
        return {}
    if _overlaps(stage, outer[0]):  # a block of taps shares the loads along such a row
        rest = outer[1:] if tile[outer[0]] > 2 * streams else []
        return dict.fromkeys(rest, 1) | dict.fromkeys(rest[:1], streams)
    run = math.prod(tile[axis] for axis in walked[:first])
    width = math.prod(tile[axis] for axis in walked[first : walked.index(outer[0])])
    if run == 1 and width > _REGISTER_COLUMNS and tile[outer[0]] > 2 * streams:
        rows = streams
    elif 1 < run < _LONG_RUN and width >= 4 and math.prod(tile[a] for a in outer) <= _LONG_RUN:
        rows = 1
    else:
        return {}
    return dict.fromkeys(outer, 1) | {outer[0]: rows}


def _overlaps(stage: Stage, position: int) -> bool:
    """Whether neighbouring results share points of this reduced axis, as chunks do not."""
    steps = {axis: step for step, axis in main_walk(stage, stage.reads).steps}
    reach = steps[position] * stage.extents[position].hint
    sliding = sliding_axes(stage)
    results = (axis for axis in sliding if axis < stage.result.rank and axis in steps)
    return position in sliding and any(steps[position] <= 2 * steps[n] < 2 * reach for n in results)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
