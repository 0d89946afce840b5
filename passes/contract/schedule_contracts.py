"""The `schedule-contracts` pass."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from npucc.dialects.graph import Graph
from npucc.dialects.index import Index
from npucc.dialects.stage import Stage
from npucc.dialects.targets import Target
from npucc.passes.analysis.locality import points, walk_of
from npucc.passes.base import GraphPass
from npucc.passes.contract.fusion import products_in
from npucc.passes.contract.roles import (
    BLOCK_ROWS,
    Roles,
    lanes_of,
    packed_width,
    panel_width,
    slowest_first,
)

Sizes = dict[int, int]
"""The tile size of each axis that is cut."""

_DEPTH = 384  # products in one run of additions, which bounds both a block and its rounding error
_DYNAMIC = 128  # a dynamic axis is scheduled for at least this, since examples are often tiny
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LONGEST_SIDE = 1024
_FAR = 8  # how much larger than the scratchpad a core's share of the outer cache is, and slower
# In cycles for each element:
_PACK = 0.5
_FETCH = 0.15
_BROADCAST = 0.1


@dataclass(frozen=True)
class ScheduleContracts(GraphPass):
    """Chooses the tile sizes of each kernel that holds a matrix product.

        contract<512x1536> over 768 { ... }   ->   contract<512x1536> over 768 tiles (512, 48, 384)

    Tall tiles repack less, wide ones read the other operand less often, and there must be enough of
    them for the cores. The depth is cut so that a packed block stays in the scratchpad.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        products = products_in(graph.stages)
        if graph.shared is None or not products or any(stage.tiles for stage in graph.stages):
            return graph
        shared = min(self._tiles(graph, products), key=lambda s: self._cycles(graph, products, s))
        stages = []
        for stage in graph.stages:
            own = self._blocks(stage, products[stage]) if stage in products else {}
            sizes = {n: size for n, size in own.items() if n >= graph.shared} | shared
            tiles = tuple(sizes.get(position, 0) for position in range(len(stage.extents)))
            stages.append(replace(stage, tiles=tiles))
        return replace(graph, stages=tuple(stages))

    def _tiles(self, graph: Graph, products: Mapping[Stage, Roles]) -> Iterator[Sizes]:
        """The tiles of the shared axes that suit the largest product."""
        stage = max(products, key=points)
        roles, shared = products[stage], range(graph.shared or 0)
        rows, columns = ([n for n in side if n in shared] for side in (roles.rows, roles.columns))
        batch = {n: 1 for n in roles.batch if n in shared}
        for tall, wide in itertools.product(
            _cuts(stage, rows, BLOCK_ROWS), _cuts(stage, columns, self._width(stage, roles))
        ):
            yield batch | tall | wide

    def _blocks(self, stage: Stage, roles: Roles) -> Sizes:
        """How a product steps through its depth, and through its columns if no tile cuts them."""
        width = self._width(stage, roles)
        # Where the cut falls on the innermost loop, as on unpacked filters, that must stay long.
        turned = slowest_first(roles.depth, roles.broadcast) != roles.depth
        sizes = _at_most(stage, roles.depth, _DEPTH * (3 if turned else 1), lanes_of(self.target))
        depth = _volume(stage, roles.depth, sizes)
        room = self.target.scratchpad_bytes // 4 // (depth * stage.result.dtype.bytes)
        return sizes | _at_most(stage, roles.columns, max(width, room), width)

    def _cycles(self, graph: Graph, products: Mapping[Stage, Roles], sizes: Sizes) -> float:
        target, first = self.target, graph.stages[0]
        shared = range(graph.shared or 0)
        count = math.prod(math.ceil(_typical(first.extents[n]) / size) for n, size in sizes.items())
        held = _volume(first, shared, sizes) * sum(
            _volume(stage, range(len(shared), stage.result.rank), {}) * stage.result.dtype.bytes
            for stage in graph.stages
            if stage in products or stage.result not in graph.outputs
        )
        each: float = target.step_cycles * len(graph.stages)
        each += sum(self._product_cycles(*product, sizes) for product in products.items())
        # What overflows the scratchpad costs a little, until it overflows the outer cache too.
        spilled = max(0, held - target.scratchpad_bytes / 2)
        spilled += _FAR * max(0, held - target.scratchpad_bytes * _FAR)
        each += spilled / target.bytes_per_cycle
        # Cores never run quite in step, so the last tile is partly run alone.
        spread = target.launch_cycles + (math.ceil(count / target.cores) + 0.3) * each
        return min(spread, count * each)

    def _product_cycles(self, stage: Stage, roles: Roles, shared: Sizes) -> float:
        target, lanes = self.target, lanes_of(self.target)
        sizes = self._blocks(stage, roles) | dict.fromkeys(roles.columns, 0) | shared
        rows, block = _volume(stage, roles.rows, sizes), _volume(stage, roles.depth, sizes)
        depth = _volume(stage, roles.depth, {})
        columns = _volume(stage, roles.columns[:-1], sizes)
        columns *= math.ceil(_volume(stage, [roles.vector], sizes) / lanes) * lanes

        tile = [_volume(stage, [position], sizes) for position in range(len(stage.extents))]
        run = walk_of(roles.streamed.address).measure(tile)[1] * roles.streamed.tensor.dtype.bytes
        streaming = _FETCH
        if not packed_width(roles, target):
            streaming += _PACK + _FETCH * target.burst_bytes / run
        # The next block is fetched while this one is used, and the rows pass by, so little fits.
        overflow = block * columns * stage.result.dtype.bytes / (target.scratchpad_bytes / 4)
        streaming += _FETCH * rows / BLOCK_ROWS * min(1, max(0, overflow - 1))
        multiplying = (rows + 1) * columns / (2 * lanes)
        return depth * (multiplying + columns * streaming + rows * _BROADCAST)

    def _width(self, stage: Stage, roles: Roles) -> int:
        return panel_width(roles.extents[roles.vector], stage.result.dtype, self.target)


def _typical(extent: Index) -> int:
    """The extent to schedule for."""
    return max(1, extent.hint, min(_DYNAMIC, _DYNAMIC if extent.limit is None else extent.limit))


def _volume(stage: Stage, axes: Sequence[int], sizes: Sizes) -> int:
    extents = {n: stage.extents[n] for n in axes}
    return math.prod(sizes.get(n) or _typical(x) for n, x in extents.items())


def _cut(stage: Stage, axes: Sequence[int], level: int, count: int, granule: int) -> Sizes:
    """About `count` parts of one axis, with those outside it one by one and those inside whole."""
    extent = stage.extents[axes[level]]
    size = math.ceil(_typical(extent) / count)
    if level == len(axes) - 1 and (count > 1 or extent.constant is None):
        size = math.ceil(size / granule) * granule
    return dict.fromkeys(axes[:level], 1) | {axes[level]: min(size, extent.constant or size)}


def _cuts(stage: Stage, axes: Sequence[int], granule: int) -> list[Sizes]:
    """The ways to cut one side of a tile out of `axes`, which are slowest first."""
    found: dict[tuple[int, int], Sizes] = {}
    for level, position in enumerate(axes):
        extent = _volume(stage, [position], {})
        inside = _volume(stage, axes[level + 1 :], {})
        for count in {*_COUNTS, *(math.ceil(extent / (granule * n)) for n in _COUNTS), extent}:
            sizes = _cut(stage, axes, level, count, granule)
            if sizes[position] * inside <= _LONGEST_SIDE:
                found[level, -sizes[position]] = sizes
    return [found[key] for key in sorted(found)] or [{}]


def _at_most(stage: Stage, axes: Sequence[int], most: int, granule: int) -> Sizes:
    """The even cut of `axes` into the largest blocks of about `most` points."""
    for level, position in enumerate(axes):
        inside = _volume(stage, axes[level + 1 :], {})
        if inside <= most:
            fewest = math.ceil(_volume(stage, [position], {}) / (most // inside))
            unit = granule if level == len(axes) - 1 else 1
            extent = stage.extents[position].constant
            counts = range(fewest, 2 * fewest)
            even = (n for n in counts if extent is not None and extent % (n * unit) == 0)
            return _cut(stage, axes, level, next(even, fewest), granule)
    return {}
