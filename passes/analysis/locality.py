"""How a stage's axes move through memory, at the hinted sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from npucc.dialects.caches import cached_for_a_compile
from npucc.dialects.index import Index, Quotient
from npucc.dialects.scalar import Scalar, axes_used, walk
from npucc.dialects.stage import Stage
from npucc.dialects.tensor import Access

_SMALL_GAP = 4  # a stride this short still uses every cache line


@dataclass(frozen=True)
class Walk:
    """The average step, in elements, of each axis that moves an address: shortest first."""

    steps: tuple[tuple[float, int], ...]

    @property
    def axes(self) -> list[int]:
        return [position for _, position in self.steps]

    def measure(self, extents: Sequence[int]) -> tuple[float, float]:
        """How many elements a box of `extents` touches, and how many of them lie in one run."""
        runs, run = 1.0, 1.0
        for step, position in self.steps:
            if runs == 1 and step <= max(run, _SMALL_GAP):
                run += step * (extents[position] - 1)
            else:
                runs *= extents[position]
        return runs * run, run


@cached_for_a_compile
def walk_of(address: Index) -> Walk:
    steps = ((abs(_slope(address, position)), position) for position in address.axes)
    return Walk(tuple(sorted(step for step in steps if step[0])))


def hints(extents: Sequence[Index]) -> list[int]:
    return [max(1, extent.hint) for extent in extents]


def points(stage: Stage) -> int:
    return max(1, stage.volume.hint)


def touched(stage: Stage, access: Access) -> float:
    """About how many distinct elements `access` reaches."""
    if access.lookups:
        return min(points(stage), access.tensor.volume.hint)
    return math.prod(hints([stage.extents[position] for position in access.axes]))


def main_walk(stage: Stage, accesses: Sequence[Access]) -> Walk:
    """The walk of the first of `accesses` that reaches the most elements."""
    largest = max(accesses, key=lambda access: touched(stage, access), default=stage.write)
    return walk_of(largest.address)


def slides(stage: Stage, index: Index) -> bool:
    """Whether it is a window: a sum of a parallel axis and a reduced one."""
    return bool(index.axes) and min(index.axes) < stage.result.rank <= max(index.axes)


def sliding_axes(stage: Stage, accesses: Sequence[Access] | None = None) -> set[int]:
    """The axes of the windows that it reads."""
    indices = (index for access in accesses or stage.reads for index in access.indices)
    return set[int]().union(*(index.axes for index in indices if slides(stage, index)))


def memory_order(stage: Stage) -> list[int]:
    """The result's dims in the main read's order, slowest first. Others keep their places."""
    rank = stage.result.rank
    reads = (node for node in stage.nodes if node.op == "read")
    main = max(reads, key=lambda node: touched(stage, node.detail), default=None)
    axes = walk_of(stage.write.address).axes if main is None else _walk_with_lookups(main)
    walked = [dim for dim in axes if dim < rank]
    places = set(walked)
    return [walked.pop() if dim in places else dim for dim in range(rank)]


def _walk_with_lookups(read: Scalar) -> list[int]:
    """Its axes, fastest first. One that only chooses a place moves as that dim does."""
    access = read.detail
    steps = {position: step for step, position in walk_of(access.address).steps}
    for dim, place in zip(access.lookups, read.args):
        for position in sorted(axes_used(walk(place)), reverse=True):
            steps.setdefault(position, access.tensor.layout[dim].hint)
    return sorted(steps, key=steps.__getitem__)


def _slope(index: Index, position: int) -> float:
    slope = 0.0
    for atom, scale in index.parts.items():
        if isinstance(atom, Quotient):
            slope += scale.hint * _slope(atom.dividend, position) / max(1, atom.divisor.hint)
        elif atom is not None and atom.position == position:
            slope += scale.hint
    return slope
