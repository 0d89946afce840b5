"""The `schedule` pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from npucc.dialects.graph import Graph
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.passes.analysis import tiling
from npucc.passes.analysis.locality import main_walk
from npucc.passes.base import GraphPass

_REGISTER_COLUMNS = 128  # results that two passes over the registers hold
_LONG_RUN = 1024  # elements in a page
_STREAMS = 8  # rows that a cache's prefetcher follows at once


@dataclass(frozen=True)
class Schedule(GraphPass):
    """Chooses each stage's tile sizes from the target's description. `tile` applies them.

        reduce<4096> sum over 768 { ... }   ->   reduce<4096> sum over 768 tiles (8, 0) { ... }

    Sizes that a kernel already has are kept, so a schedule can be forced.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        if graph.shared is None or any(stage.tiles for stage in graph.stages):
            return graph
        local = graph.producers.keys() - graph.outputs
        steps = tiling.describe(dict.fromkeys(graph.stages, range(graph.shared)), local)
        best = tiling.choose(steps, self.target)
        sizes = self._with_headroom(graph.stages[0], steps, list(best.sizes))
        stages = []
        for stage, step in zip(graph.stages, steps, strict=True):
            private = [0] * (len(stage.extents) - graph.shared)
            if stage.kind in (Kind.MAP, Kind.REDUCE, Kind.CONTRACT):
                dynamic = any(extent.constant is None for extent in stage.extents[graph.shared :])
                if not self.target.needs_dma:
                    private = _in_row_order(stage, step.tile(sizes))[graph.shared :]
                elif dynamic or not best.resident:
                    room = self.target.scratchpad_bytes - tiling.local_bytes(steps, sizes)
                    private = self._streamed(stage, step, sizes, room)
            stages.append(replace(stage, tiles=(*sizes, *private)))
        return replace(graph, stages=tuple(stages))

    def _with_headroom(
        self, stage: Stage, steps: Sequence[tiling.Step], sizes: list[int]
    ) -> list[int]:
        """Let a dynamic axis that one tile covers grow, so that a small hint does no harm."""

        def fits(sizes: Sequence[int]) -> bool:
            held = tiling.footprint(steps, [step.tile(sizes) for step in steps], self.target)
            return held <= min(self.target.nearest_bytes, self.target.scratchpad_bytes // 2)

        for axis in reversed(range(len(sizes))):
            extent = stage.extents[axis]
            if extent.constant is None and sizes[axis] >= extent.hint:
                size = _power_of_two(sizes[axis])
                while size < 2 * (extent.limit or 2**20) and fits(
                    [*sizes[:axis], size, *sizes[axis + 1 :]]
                ):
                    sizes[axis], size = size, size * 2
        return sizes

    def _streamed(
        self, stage: Stage, step: tiling.Step, sizes: Sequence[int], room: float
    ) -> list[int]:
        """The largest tile of the stage's own axes that fits `room`, fastest axis first."""
        step = replace(step, uses=tuple(use for use in step.uses if not use.local))
        walked = main_walk(stage, [*stage.reads, stage.write]).axes
        private = range(len(sizes), len(stage.extents))
        tile = [*sizes, *(1 for _ in private)]
        for axis in dict.fromkeys(a for a in (*walked, *reversed(private)) if a in private):
            extent = stage.extents[axis]
            size = extent.constant or _power_of_two(max(extent.hint, 32))
            while size > 1:
                if (
                    tiling.footprint([step], [[*tile[:axis], size, *tile[axis + 1 :]]], self.target)
                    <= room
                ):
                    break
                size = _power_of_two(size) // 2
            tile[axis] = size
        return [0 if tile[axis] == stage.extents[axis] else tile[axis] for axis in private]


def _in_row_order(stage: Stage, tile: Sequence[int]) -> list[int]:
    """Loop over a reduced axis outside the results that lie between its points.

    Memory is then read in its own order, and each result accumulates in the cache.
    """
    tiles, rank = [0] * len(tile), stage.result.rank
    walked = [axis for axis in main_walk(stage, stage.reads).axes if tile[axis] > 1]
    first = next((place for place, axis in enumerate(walked) if axis < rank), len(walked))
    outer = [axis for axis in walked[first:] if axis >= rank]
    if stage.kind is not Kind.REDUCE or not outer:
        return tiles
    run = math.prod(tile[axis] for axis in walked[:first])
    width = math.prod(tile[axis] for axis in walked[first : walked.index(outer[0])])
    if run == 1 and width > _REGISTER_COLUMNS and tile[outer[0]] > 2 * _STREAMS:
        rows = _STREAMS
    elif 1 < run < _LONG_RUN and width >= 4 and math.prod(tile[a] for a in outer) <= _LONG_RUN:
        rows = 1
    else:
        return tiles
    return [rows if axis == outer[0] else int(axis in outer) for axis in range(len(tile))]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
