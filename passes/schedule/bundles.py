"""Chooses which launches go as one, because none of them waits for another.

    launch @add(%step_0)                    bundle { @add(%step_0), @add(%step_1) }
    launch @adam(%weight_0, %step_0)   ->   bundle { @adam(%weight_0, %step_0),
    launch @add(%step_1)                             @adam(%weight_1, %step_1) }
    launch @adam(%weight_1, %step_1)

Kernels are compiled as ever, and the back end then joins their code. So they need no axis in
common, and an optimizer's step takes a few launches however many parameters it has.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from npucc.dialects.graph import FusedGraph, Graph, Launch
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Tensor
from npucc.passes.analysis.cost import point_cost

_SMALL_BYTES = 64 << 10


@dataclass(frozen=True)
class BundleLimits:
    """What a back end wants of a bundle. By default it takes none."""

    least: int = 2
    most: int = 1
    instructions: float = math.inf
    """For one point of each kernel, in all: a bound on the length of its code."""


@dataclass(frozen=True, eq=False)
class Bundle:
    """One launch of the plan. Most have one member."""

    members: tuple[Launch, ...]

    @cached_property
    def kernels(self) -> tuple[Graph, ...]:
        return tuple(each.kernel for each in self.members)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [tensor for each in self.members for tensor in (*each.operands, *each.results)]

    @cached_property
    def ties(self) -> dict[Tensor, Tensor]:
        return {new: old for each in self.members for new, old in each.ties.items()}


def arguments_of(kernels: Sequence[Graph]) -> list[list[int]]:
    """Where each kernel finds its buffers among its bundle's: all operands, then all results."""
    found, operand, result = [], 0, sum(len(kernel.inputs) for kernel in kernels)
    for kernel in kernels:
        inputs, outputs = len(kernel.inputs), len(kernel.outputs) - len(kernel.ties)
        found.append([*range(operand, operand + inputs), *range(result, result + outputs)])
        operand, result = operand + inputs, result + outputs
    return found


def bundled(graph: FusedGraph, limits: BundleLimits) -> list[list[Launch]]:
    """The launches in groups, and those in an order in which they can run."""
    outputs = set(graph.outputs)
    joining = {launch for launch in graph.launches if _may_join(launch, outputs)}
    while True:
        bundles = _gathered(graph.launches, joining, limits)
        # One that stays alone goes back to its place, where its operands are in the caches.
        too_few = (launch for each in bundles if len(each) < limits.least for launch in each)
        if not (alone := joining.intersection(too_few)):
            return bundles
        joining -= alone


def _may_join(launch: Launch, outputs: Set[Tensor]) -> bool:
    """Plain work, which can run early without holding memory for longer."""
    held = (
        tensor for tensor in launch.results if tensor not in outputs and tensor not in launch.ties
    )
    return sum(tensor.span.hint * tensor.dtype.bytes for tensor in held) <= _SMALL_BYTES and all(
        not stage.may_fail and (stage.kind in (Kind.MAP, Kind.REDUCE) or stage.is_update)
        for stage in launch.kernel.stages
    )


def _gathered(
    launches: Sequence[Launch], joining: Set[Launch], limits: BundleLimits
) -> list[list[Launch]]:
    """Each joins the first bundle with room that comes after all that it waits for.

    Writes join only writes, so that they start no earlier: no signal stops a call once it writes.
    """
    bundles: list[list[Launch]] = []
    places: dict[Launch, int] = {}
    lengths: Counter[int] = Counter()
    still_open: dict[bool, list[int]] = {False: [], True: []}
    for launch, awaited in zip(launches, _awaited(launches), strict=True):
        candidates = still_open[bool(launch.ties)] if launch in joining else []
        first = bisect.bisect(candidates, max(map(places.__getitem__, awaited), default=-1))
        length = sum(map(point_cost, launch.kernel.stages))
        while first < len(candidates) and (
            len(bundles[candidates[first]]) >= limits.most
            or lengths[candidates[first]] + length > limits.instructions
        ):
            del candidates[first]
        if first == len(candidates):
            candidates.append(len(bundles))
            bundles.append([])
        place = places[launch] = candidates[first]
        bundles[place].append(launch)
        lengths[place] += length
    return bundles


def _awaited(launches: Sequence[Launch]) -> Iterator[list[Launch]]:
    """For each: its producers, the readers of what it overwrites, and the last check before it."""
    producers: dict[Tensor, Launch] = {}
    readers: dict[Tensor, list[Launch]] = defaultdict(list)
    check: list[Launch] = []
    for launch in launches:
        made = (producers[tensor] for tensor in launch.operands if tensor in producers)
        yield [*check, *made, *(each for old in launch.ties.values() for each in readers[old])]
        producers |= dict.fromkeys(launch.results, launch)
        for tensor in launch.operands:
            readers[tensor].append(launch)
        if any(stage.may_fail for stage in launch.kernel.stages):
            check = [launch]
