"""How vector cores share the tile of a matrix core beside them, and take it in strips.

The stages between two products form a run. What crosses between the two kinds of core goes through
memory, what one run leaves for another stays in the scratchpad, and the rest lasts for a strip.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from npucc.dialects.graph import Graph
from npucc.dialects.hardware import Core
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.passes.schedule.blocks import round_up
from npucc.passes.schedule.footprint import WORD, padded_bytes
from npucc.passes.schedule.sketch import Sketch, sketch_kernel

_ROWS, _COLUMNS = 8, 32  # what a strip's last two sides are multiples of, to keep rows aligned
_INSTRUCTIONS_A_VALUE = 8  # a body keeps about one more value alive for so many


@dataclass(frozen=True)
class Sharing:
    """One vector core's part of a tile of the shared axes."""

    part: tuple[int, ...]
    runs: list[list[Sketch]]
    room: float
    """The scratchpad that is left for a strip; not positive if the tile cannot be shared."""
    products: tuple[int, ...]
    """The tensors that the matrix core makes."""

    @staticmethod
    def of(sketches: Sequence[Sketch], sizes: Sequence[int], target: Target) -> Sharing:
        first, core = sketches[0], matrix_core(sketches, target)
        assert core is not None
        part = _part([first.tile(sizes)[position] for position in first.shared], core.partners)
        stages = [each for each in sketches if not each.absorbed]
        groups = itertools.groupby(stages, key=lambda each: (each.product is None, bool(each.loop)))
        runs = [list(run) for (is_vector, _), run in groups if is_vector]
        users = Counter(t for run in runs for t in {u.tensor for each in run for u in each.uses})
        room: float = target.scratchpad.capacity
        for each in (each for each in stages if each.uses[-1].local):
            result = each.uses[-1]
            if each.keeps_a_dynamic_size:
                room = 0
            elif users[result.tensor] > (each.product is None):
                room -= result.walk.measure(each.tile(part))[0] * WORD
        products = tuple(each.uses[-1].tensor for each in stages if each.product)
        return Sharing(part, runs, room, products)

    def bytes_for(self, strip: Sequence[int], target: Target) -> float:
        """Beside one copy of its part of the sums. What it computes from them shares a few
        buffers, and only what comes from memory or goes there has its own.
        """
        scratchpad, moved, busiest = target.scratchpad, dict[int, float](), 0.0
        stages = list(itertools.chain(*self.runs))
        read = {use.tensor for each in stages for use in each.uses[:-1]}
        for each in stages:
            for use in each.uses:
                is_sums = use.tensor in self.products
                if is_sums or not use.local or use.tensor not in read:
                    nbytes = padded_bytes(use, each.tile(self.part if is_sums else strip), target)
                    is_alone = len(self.runs) > 1 or nbytes > scratchpad.capacity / 4
                    copies = 1 if is_alone else scratchpad.copies
                    moved[use.tensor] = max(moved.get(use.tensor, 0), nbytes * (copies - is_sums))
            values = min(target.core.temporaries, 1 + each.instructions / _INSTRUCTIONS_A_VALUE)
            busiest = max(busiest, values * WORD * each.points(each.tile(strip)))
        return sum(moved.values()) + busiest

    def strip(self, target: Target) -> tuple[int, ...]:
        """The largest that fits, with its outermost axes cut first."""
        strip, wide = list(self.part), [n for n, size in enumerate(self.part) if size > 1]
        granules = dict(zip(reversed(wide), (_COLUMNS if self._ends_in_columns else _ROWS, _ROWS)))
        for coarse, axis in itertools.product((True, False), wide):
            step = granules.get(axis, 1) if coarse else 1
            for count in range(2, self.part[axis] + 1):
                if strip[axis] <= step or self.bytes_for(strip, target) <= self.room:
                    break
                strip[axis] = min(strip[axis], round_up(self.part[axis] / count, step))
        return tuple(strip)

    @property
    def _ends_in_columns(self) -> bool:
        return all(len(each.extents) == len(each.shared) for run in self.runs for each in run)


def strips_of(kernel: Graph, target: Target) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A vector core's part of a scheduled kernel's tile, and its strip; empty if it has it all."""
    if all(stage.kind is not Kind.CONTRACT for stage in kernel.stages):
        return (), ()
    if matrix_core(sketches := sketch_kernel(kernel, target), target) is None:
        return (), ()
    sharing = Sharing.of(sketches, kernel.stages[0].tiles[: kernel.shared], target)
    return sharing.part, sharing.strip(target)


def thinner(strip: tuple[int, ...]) -> tuple[int, ...]:
    """With about two thirds of its rows, if it has enough."""
    rows = next((n for n, size in enumerate(strip) if size > 1), None)
    return tuple(
        max(min(size, _ROWS), size * 2 // 3 // _ROWS * _ROWS) if n == rows else size
        for n, size in enumerate(strip)
    )


def matrix_core(sketches: Sequence[Sketch], target: Target) -> Core | None:
    """The kind of core that runs the products, if it is not the one that runs the rest."""
    kinds = (target.kind(each.product.unit.core) for each in sketches if each.product)
    return next((kind for kind in kinds if kind != target.core), None)


def _part(tile: Sequence[int], count: int) -> tuple[int, ...]:
    """Cut the outermost of the axes that divide about evenly."""
    waste = [math.ceil(size / count) * count / size for size in tile]
    axis = min(range(len(tile)), key=lambda n: max(waste[n], 1.1), default=None)
    return tuple(math.ceil(size / count) if n == axis else size for n, size in enumerate(tile))
