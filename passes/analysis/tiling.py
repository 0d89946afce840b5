"""The cost model: which tile of a kernel's shared axes is best on a target, and what it costs.

Fusion asks it whether a group of stages is worth making, and the scheduler asks for the tile.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from npucc.dialects.caches import cached_for_a_compile
from npucc.dialects.stage import Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor
from npucc.passes.analysis.cost import point_cost
from npucc.passes.analysis.locality import Walk, hints, points, walk_of

_WORD = 4  # bytes in the usual compute type
_TEMPORARIES = 3  # whole tiles that a DMA target holds while it works through a body
_RAGGED = 0.1  # the share of its missing points that a ragged tile still pays for
_STRAGGLING = 0.15  # tiles that the slowest core is behind the others
_CACHED = 0.2  # the cost of reading from the scratchpad, as a share of reading from memory


@dataclass(frozen=True)
class Use:
    """One way in which a stage walks a tensor."""

    tensor: int
    walk: Walk
    element_bytes: int
    total_bytes: int
    local: bool


@dataclass(frozen=True)
class Step:
    """A stage, reduced to the numbers that its cost depends on."""

    extents: tuple[int, ...]
    shared: tuple[int, ...]
    instructions: float
    """For each point of the box that `extents` span."""
    uses: tuple[Use, ...]

    def tile(self, sizes: Sequence[int]) -> list[int]:
        extents = list(self.extents)
        for position, size in zip(self.shared, sizes, strict=True):
            extents[position] = size
        return extents


@dataclass(frozen=True)
class Tiling:
    sizes: tuple[int, ...]
    cycles: float
    resident: bool
    """Whether all that a tile touches fits the scratchpad. If not, its stages must stream."""


def describe(members: Mapping[Stage, Sequence[int]], local: Collection[Tensor]) -> tuple[Step, ...]:
    """`members` gives each stage's shared axes; `local` tensors never leave the scratchpad."""
    numbers: dict[Tensor, int] = {}
    steps = []
    for stage, shared in members.items():
        uses = {
            Use(
                numbers.setdefault(access.tensor, len(numbers)),
                walk_of(access.address),
                access.tensor.dtype.bytes,
                access.tensor.volume.hint * access.tensor.dtype.bytes,
                access.tensor in local,
            ): None
            for access in (*stage.reads, stage.write)
        }
        extents = tuple(hints(stage.extents))
        cost = point_cost(stage) * points(stage) / math.prod(extents)
        steps.append(Step(extents, tuple(shared), cost, tuple(uses)))
    return tuple(steps)


def footprint(steps: Sequence[Step], tiles: Sequence[Sequence[int]], target: Target) -> float:
    """The scratchpad bytes needed to hold everything that `steps` touch on these tiles."""
    held: dict[int, float] = {}
    for step, extents in zip(steps, tiles, strict=True):
        for use in step.uses:
            elements, run = use.walk.measure(extents)
            size = elements * use.element_bytes
            if target.needs_dma:  # rows are padded, and what moves is double-buffered
                size = elements / run * _round_up(run * use.element_bytes, target.alignment)
                size *= 1 if use.local else 2
            held[use.tensor] = max(held.get(use.tensor, 0), size)
    temporaries = _TEMPORARIES * _WORD * max(map(math.prod, tiles)) if target.needs_dma else 0
    return sum(held.values()) + temporaries


def local_bytes(steps: Sequence[Step], sizes: Sequence[int]) -> float:
    """The bytes of the tensors that stay in the scratchpad, even when stages stream."""
    written = ((step.tile(sizes), step.uses[-1]) for step in steps if step.uses[-1].local)
    return sum(use.walk.measure(tile)[0] * max(_WORD, use.element_bytes) for tile, use in written)


def granules(steps: Sequence[Step], target: Target) -> list[int]:
    """For each shared axis, what its tile size should be a multiple of."""
    heaviest = max(steps, key=lambda step: math.prod(step.extents))
    fastest = {use.walk.axes[0] for use in heaviest.uses if _is_heavy(use, heaviest)}
    granule = max(target.alignment // 2, 32)
    return [granule if position in fastest else 1 for position in heaviest.shared]


@cached_for_a_compile
def choose(steps: tuple[Step, ...], target: Target) -> Tiling:
    """Grow the tile along whichever axis helps most, and keep the best seen on the way."""
    extents = [steps[0].extents[position] for position in steps[0].shared]
    ladders = list(map(_ladder, extents, granules(steps, target)))
    rungs = [0] * len(ladders)

    def at(rungs: Sequence[int]) -> Tiling:
        sizes = tuple(ladder[rung] for ladder, rung in zip(ladders, rungs, strict=True))
        return _estimate(steps, extents, sizes, target)

    best = current = at(rungs)
    while current.cycles < 1.5 * best.cycles:
        larger = [
            [rung + (axis == grown) for axis, rung in enumerate(rungs)]
            for grown in reversed(range(len(rungs)))
            if rungs[grown] + 1 < len(ladders[grown])
        ]
        options = [(at(option), option) for option in larger]
        if target.needs_dma and best.resident:
            options = [option for option in options if option[0].resident]
        options = [o for o in options if local_bytes(steps, o[0].sizes) <= local_limit(target)]
        if not options or (target.needs_dma and not best.resident):
            break
        current, rungs = min(options, key=lambda option: option[0].cycles)
        best = min(best, current, key=lambda tiling: tiling.cycles)
    return best


def local_limit(target: Target) -> int:
    """What intermediates may take. A DMA target must keep room to stream everything else."""
    return target.scratchpad_bytes // 4 if target.needs_dma else 2 * target.scratchpad_bytes


def _estimate(
    steps: Sequence[Step], extents: Sequence[int], sizes: tuple[int, ...], target: Target
) -> Tiling:
    tiles = [step.tile(sizes) for step in steps]
    held = footprint(steps, tiles, target)
    resident = held <= target.scratchpad_bytes
    again = 1 if not resident else _CACHED if held > target.nearest_bytes else 0
    lanes = target.vector_bytes // _WORD

    compute, traffic, seen = 0.0, 0.0, set()
    for step, tile in zip(steps, tiles, strict=True):
        compute += target.step_cycles + math.ceil(math.prod(tile) / lanes) * step.instructions / 2
        for use in step.uses:
            elements, run = use.walk.measure(tile)
            size = elements * use.element_bytes
            shared_by_tiles = len(set(use.walk.axes) & set(step.shared)) < len(step.shared)
            if use.local or use.tensor in seen:
                traffic += size * again
            elif shared_by_tiles and use.total_bytes <= target.scratchpad_bytes / 4:
                traffic += size * _CACHED / 4
            else:
                traffic += size * (1 + target.burst_bytes / (run * use.element_bytes))
            seen.add(use.tensor)

    shares = [extent / size for extent, size in zip(extents, sizes, strict=True)]
    count, each = math.prod(map(math.ceil, shares)), compute + traffic / target.bytes_per_cycle
    average = each * (_RAGGED + (1 - _RAGGED) * math.prod(shares) / count)
    spread = max(each, math.ceil(count / target.cores) * average) + _STRAGGLING * each
    alone = count * average + (target.launch_cycles if target.needs_dma else target.step_cycles)
    return Tiling(sizes, min(target.launch_cycles + spread, alone), resident)


def _ladder(extent: int, granule: int) -> list[int]:
    """Tile sizes that about double, each dividing `extent` as evenly as it can."""
    sizes = {extent}
    size = granule
    while size < extent:
        unit = max(granule, min(size, 8))
        near = range(_round_up(size * 0.75, unit), int(size * 1.5), unit)
        even = _round_up(extent / math.ceil(extent / size), unit)
        sizes.add(min(extent, next((n for n in near[:64] if extent % n == 0), even)))
        size *= 2
    return sorted(sizes)


def _is_heavy(use: Use, step: Step) -> bool:
    walked = math.prod(step.extents[position] for position in use.walk.axes)
    return bool(use.walk.steps) and walked == math.prod(step.extents)


def _round_up(value: float, unit: int) -> int:
    return math.ceil(value / unit) * unit
