"""Decides which stages share a kernel. The reason for each refusal is logged at debug level."""

from __future__ import annotations

import heapq
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter

from npucc.dialects.graph import Graph
from npucc.dialects.stage import Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.analysis.locality import points, touched
from npucc.passes.analysis.roles import product_of
from npucc.passes.graph import partial_sums, product_fusion, tied_fusion
from npucc.passes.graph.mask_fusion import MaskedAttention
from npucc.passes.graph.partial_sums import PartialSum
from npucc.passes.graph.unpacked_weights import unpacking_kernels
from npucc.passes.schedule import footprint, search, sorts
from npucc.passes.schedule.cycles import Tiling
from npucc.passes.schedule.sketch import sketch

logger = logging.getLogger("npucc.fusion")

_MOST_STAGES = 32
_MOST_LOOPING_STAGES = (
    4  # that fetch element by element: a vendor's compiler may take minutes on 20
)
_RECENT_SIBLINGS = 3
_ASIDE = 4  # how many times smaller than its reader a group must be to join it last


@dataclass(frozen=True, eq=False)
class Group:
    """Stages in order, each with the positions of the axes that they all share."""

    members: dict[Stage, tuple[int, ...]]

    @staticmethod
    def of(stage: Stage) -> Group:
        return Group({stage: tuple(n for n in range(stage.result.rank) if n not in stage.along)})

    @cached_property
    def results(self) -> dict[Tensor, Stage]:
        return {stage.result: stage for stage in self.members}

    @cached_property
    def operands(self) -> list[Tensor]:
        used = (tensor for stage in self.members for tensor in stage.operands)
        return [tensor for tensor in dict.fromkeys(used) if tensor not in self.results]

    @cached_property
    def heaviest(self) -> int:
        return max(map(points, self.members))

    def accesses(self) -> Iterator[tuple[Stage, Access]]:
        for stage in self.members:
            yield from ((stage, access) for access in (*stage.reads, stage.write))

    def walks(self, stage: Stage, access: Access, exact: bool) -> dict[Hashable, int]:
        """Each way in which a shared axis walks a dim, and which shared axis that is.

        With `exact`, only an axis that is the dim's whole index counts: a tile then reads just
        what the same tile wrote.
        """
        indices, extents = access.indices, dict(enumerate(stage.extents))
        if isinstance(stage, PartialSum):
            indices, extents[stage.chunks] = tuple(map(stage.as_rows, indices)), stage.rows
        return {
            (dim, index.stride(position), extents[position]): number
            for dim, index in enumerate(indices)
            for number, position in enumerate(self.members[stage])
            if position in index.axes and dim not in access.lookups
            if index.as_axis is not None or not exact
        }


class Grouping:
    """Merges each stage with its producers' groups, then with its siblings', while that pays."""

    def __init__(self, graph: Graph, target: Target, alone: Set[Stage] = frozenset()) -> None:
        partial = [stage for stage in graph.stages if isinstance(stage, PartialSum)]
        self.graph, self.target, self.alone = graph, target, {*alone, *partial}
        self.outputs = set(graph.outputs)
        self.places = {stage: place for place, stage in enumerate(graph.stages)}
        self.groups: dict[Tensor, Group] = {}
        self._tilings: dict[Group, Tiling] = {}
        self._waits, self._masked = tied_fusion.waits(graph), MaskedAttention(graph)
        self._unpacking = unpacking_kernels(graph, target)
        self._awaited_by: dict[Tensor, list[Tensor]] = defaultdict(list)
        for later, earlier in self._waits.items():
            for tensor in earlier:
                self._awaited_by[tensor].append(later)
        asides: dict[Stage, list[Tensor]] = {}
        for stage in (stage for stage in graph.stages if stage.result.volume != 0):
            self.groups[stage.result] = Group.of(stage)
            neighbours = self._neighbours(stage)
            asides[stage] = [tensor for tensor in neighbours if self._is_aside(tensor, stage)]
            self._join(stage, [tensor for tensor in neighbours if tensor not in asides[stage]])
        # A small stage, such as a mask or a scale, would take axes from all that joined after it.
        for stage, tensors in asides.items():
            self._join(stage, tensors)
        # So would a partial sum, which leaves its group only the chunks to share.
        self.alone = {*alone}
        for stage in partial:
            readers = (each.result for t in stage.operands for each in graph.consumers[t])
            self._join(stage, [*self._neighbours(stage), *filter(self.groups.get, readers)])

    def in_order(self) -> Iterator[Group]:
        """The groups in an order in which they can run, as near to the graph's own as may be."""
        needs = {group: self._producers(group) for group in self.groups.values()}
        sorter, ready = TopologicalSorter(needs), list[tuple[int, Group]]()
        sorter.prepare()
        while sorter.is_active():
            for group in sorter.get_ready():
                heapq.heappush(ready, (self._last(group), group))
            _, group = heapq.heappop(ready)
            sorter.done(group)
            yield group

    def escapes(self, tensor: Tensor, group: Group) -> bool:
        readers = self.graph.consumers[tensor]
        return tensor in self.outputs or any(stage not in group.members for stage in readers)

    def _is_aside(self, tensor: Tensor, stage: Stage) -> bool:
        return self.groups[tensor].heaviest * _ASIDE < points(stage)

    def _join(self, stage: Stage, neighbours: Sequence[Tensor]) -> None:
        tried: set[Group] = set()
        for tensor in neighbours:
            own, other = self.groups[stage.result], self.groups[tensor]
            if other is own or other in tried:
                continue
            tried.add(other)
            merged = self._merged(other, own)
            if refusal := self._refusal(merged, other, own):
                ops = [origin.op for origin in stage.origins]
                logger.debug("%s stays apart from %s: %s", ops, tensor.name, refusal)
            else:
                self.groups.update(dict.fromkeys(merged.results, merged))

    def _neighbours(self, stage: Stage) -> list[Tensor]:
        """The results of its producers, largest first, then of others that read what it reads."""
        produced = sorted(filter(self.groups.get, stage.operands), key=lambda t: -t.volume.hint)
        streamed = (a.tensor for a in stage.reads if touched(stage, a) >= points(stage))
        siblings = []
        for tensor in dict.fromkeys(streamed):
            readers = self.graph.consumers[tensor]
            place = readers.index(stage)
            siblings += readers[max(0, place - _RECENT_SIBLINGS) : place]
        return produced + [
            other.result for other in reversed(siblings) if other.result in self.groups
        ]

    def _merged(self, first: Group, second: Group) -> Group:
        """Both groups, sharing the axes on which every tensor that links them is walked in step."""
        links = first.results.keys() & second.operands | second.results.keys() & first.operands
        exact = bool(links)
        if not links:
            common = [tensor for tensor in first.operands if tensor in second.operands]
            links = set(sorted(common, key=lambda tensor: -tensor.volume.hint)[:1])

        pairs: set[tuple[int, int]] | None = None
        theirs = [(s, a) for s, a in second.accesses() if a.tensor in links]
        for stage, access in first.accesses():
            for other, other_access in theirs:
                if other_access.tensor is access.tensor:
                    left = first.walks(stage, access, exact)
                    right = second.walks(other, other_access, exact)
                    found = {(left[way], right[way]) for way in left.keys() & right.keys()}
                    pairs = found if pairs is None else pairs & found
        one_to_one = {b: a for a, b in sorted(dict(sorted(pairs or ())).items())}
        members = {
            s: tuple(axes[a] for a in one_to_one.values()) for s, axes in first.members.items()
        }
        members |= {s: tuple(axes[b] for b in one_to_one) for s, axes in second.members.items()}
        return Group(dict(sorted(members.items(), key=lambda member: self.places[member[0]])))

    def _refusal(self, merged: Group, first: Group, second: Group) -> str | None:
        target = self.target
        members: partial_sums.Members = merged.members
        looping = 0 if target.scratchpad.spills else sum(map(_looks_up_unbounded, members))
        if len(members) > _MOST_STAGES or looping > _MOST_LOOPING_STAGES:
            return "the kernel would be too long"
        if not self.alone.isdisjoint(members):
            return "their kernel had no room"
        if self._waits_through_another(first, second) or self._waits_through_another(second, first):
            return "another kernel must run between them"
        if refusal := tied_fusion.refusal(members) or sorts.fusion_refusal(members, target):
            return refusal
        if refusal := self._masked.refusal(members) or partial_sums.refusal(members):
            return refusal
        if kernel := next(filter(None, map(self._unpacking.get, members)), None):
            is_own = all(stage in kernel for stage in members) and all(members.values())
            return None if is_own else "a product that unpacks weights is tiled by columns"
        local = {stage.result for stage in members if not self.escapes(stage.result, merged)}
        members, results = partial_sums.in_chunks(members)
        if any(product_of(stage, target) for stage in members):
            return product_fusion.refusal(members, target)
        sketches = sketch(members, {results.get(tensor, tensor) for tensor in local}, target)
        if not target.scratchpad.spills and any(each.keeps_a_dynamic_size for each in sketches):
            return "an intermediate has no static size"
        best = self._tilings[merged] = search.choose(sketches, target)
        if not footprint.locals_fit(sketches, best.sizes, target):
            return "the intermediates do not fit the scratchpad"
        if best.cycles > 1.05 * (self._cycles(first) + self._cycles(second)):
            return "they would share too few axes to run well"
        return None

    def _cycles(self, group: Group) -> float:
        if group not in self._tilings:
            sketches = sketch(partial_sums.in_chunks(group.members)[0], (), self.target)
            self._tilings[group] = search.choose(sketches, self.target)
        return self._tilings[group].cycles

    def _waits_through_another(self, early: Group, late: Group) -> bool:
        """Search from both ends at once: one of them is nearly always soon done."""
        if late in self._producers(early):
            return False  # there is no cycle, so nothing leads back
        forwards = _beyond(early, late, self._consumers)
        backwards = _beyond(late, early, self._producers)
        return any(map(any, zip(forwards, backwards)))

    def _consumers(self, group: Group) -> list[Group]:
        readers = (s.result for tensor in group.results for s in self.graph.consumers[tensor])
        return self._groups_of(*readers, *_across(self._awaited_by, group))

    def _producers(self, group: Group) -> list[Group]:
        return self._groups_of(*group.operands, *_across(self._waits, group))

    def _groups_of(self, *tensors: Tensor) -> list[Group]:
        return [self.groups[tensor] for tensor in tensors if tensor in self.groups]

    def _last(self, group: Group) -> int:
        return self.places[next(reversed(group.members))]


def _looks_up_unbounded(stage: Stage) -> bool:
    """Whether data indexes a dim of dynamic size, which no scratchpad is sure to hold."""
    return any(a.tensor.shape[dim].constant is None for a in stage.reads for dim in a.lookups)


def _across(edges: dict[Tensor, list[Tensor]], group: Group) -> list[Tensor]:
    """Where the edges from a group's results lead, outside it."""
    ends = (end for tensor in group.results for end in edges.get(tensor, ()))
    return [end for end in ends if end not in group.results]


def _beyond(
    start: Group, goal: Group, neighbours: Callable[[Group], list[Group]]
) -> Iterator[bool]:
    """For each other group that `start` leads to, whether it leads straight to `goal`."""
    seen, queue = {start, goal}, deque([start])
    while queue:
        found = neighbours(group := queue.popleft())
        yield group is not start and goal in found
        queue += [each for each in dict.fromkeys(found) if each not in seen]
        seen.update(found)
