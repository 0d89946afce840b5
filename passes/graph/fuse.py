"""The `fuse` pass."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass, replace

from npucc.dialects.graph import FusedGraph, Graph, Launch
from npucc.dialects.reader import Unit
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.passes.analysis.epilogues import taker_of
from npucc.passes.analysis.locality import main_walk, points
from npucc.passes.base import UnitPass
from npucc.passes.graph import partial_sums, product_fusion
from npucc.passes.graph.grouping import Group, Grouping
from npucc.passes.graph.reshaping import Replacements
from npucc.passes.graph.split_reductions import SplitReductions
from npucc.passes.graph.tied_fusion import on_its_part, with_tied_inputs
from npucc.passes.levels import GRAPH

_NAMESPACES = "torch", "aten", "prims", "npucc", "higher_order"


@dataclass(frozen=True)
class Fuse(UnitPass):
    """Groups stages that share parallel axes into kernels, through reductions and broadcasts.

        %m = reduce<4> max over 8 { %x[d0, d1] }         %y = launch @softmax_0(%x)
        %y = map<4x8> { %x[d0, d1] - %m[d0] }       ->   func @softmax_0 {shared = 1} { ... }

    Each kernel's shared axes come first, and identical kernels become one function. `apart`
    names those that a back end could not fit, whose stages then each get a kernel.
    """

    takes = (GRAPH,)
    target: Target
    apart: tuple[str, ...] = ()

    def apply(self, unit: Unit) -> list[Unit]:
        if not isinstance(unit, Graph) or unit.shared is not None:
            return [unit]
        unit = replace(unit, stages=tuple(self._with_partial_sums(unit)))
        alone = {stage for stage in unit.stages if taker_of(stage, unit, self.target)}
        names = list(self.apart)
        while True:
            launches = dict(self._launches(unit, alone))
            kernels = {launch.kernel for launch in launches.values()}
            if crowded := {each for each in kernels if not product_fusion.fits(each, self.target)}:
                members = (s for g, x in launches.items() if x.kernel in crowded for s in g.members)
                alone.update(stage for stage in members if stage.kind is Kind.CONTRACT)
            elif names:
                name = names.pop(0)
                alone.update(*(g.members for g, x in launches.items() if x.kernel.name == name))
            else:
                fused = tuple(launches.values())
                return [FusedGraph(unit.inputs, fused, unit.outputs, unit.sizes, unit.name)]

    def _with_partial_sums(self, graph: Graph) -> Iterator[Stage]:
        for stage in graph.stages:
            if cut := partial_sums.cut_of(stage, graph, self.target):
                partial, total = partial_sums.in_two_steps(stage, *cut)
                merging = Graph((partial.result,), (total,), (total.result,))
                yield from (partial, *SplitReductions(self.target).transform(merging).stages)
            else:
                yield stage

    def _launches(self, unit: Graph, alone: Set[Stage]) -> Iterator[tuple[Group, Launch]]:
        grouping = Grouping(unit, self.target, alone)
        kernels: dict[Hashable, Graph] = {}
        for group in grouping.in_order():
            # A stage that nothing reads is there for its checks.
            results = tuple(
                t for t in group.results if grouping.escapes(t, group) or not unit.consumers[t]
            )
            members, in_chunks = partial_sums.in_chunks(group.members)
            outputs = tuple(in_chunks.get(tensor, tensor) for tensor in results)
            signature = replace(unit, inputs=tuple(group.operands), outputs=outputs, writes=())
            walked, offset = Group(dict(members)), None
            if (first := next(iter(group.members))).is_update:
                part, offset = on_its_part(first)
                walked, signature = Group.of(part), replace(signature, outputs=(part.result,))
            kernel = with_tied_inputs(_outline(walked, signature))
            name = f"{_label(group)}_{len(kernels)}"
            kernel = kernels.setdefault(kernel.fingerprint, replace(kernel, name=name))
            origins = dict.fromkeys(origin for stage in group.members for origin in stage.origins)
            yield group, Launch(kernel, tuple(group.operands), results, tuple(origins), offset)


def _outline(group: Group, signature: Graph) -> Graph:
    """The group as a kernel, with its shared axes in the order in which memory holds them."""
    heaviest = max(group.members, key=points)
    # A product goes by its result, so that one tile after another reads the same rows.
    reads = [] if heaviest.kind is Kind.CONTRACT else heaviest.reads
    walked = main_walk(heaviest, [*reads, heaviest.write]).axes
    shared = group.members[heaviest]
    speed = [walked.index(position) if position in walked else len(walked) for position in shared]
    slowest_first = sorted(range(len(shared)), key=lambda axis: -speed[axis])

    replacements, stages = Replacements(), []
    for stage, positions in group.members.items():
        order = [positions[axis] for axis in slowest_first]
        order += [dim for dim in range(stage.result.rank) if dim not in positions]
        stages.append(replacements.permute(replacements.update(stage), order))
    return replace(replacements.finish(signature, stages), shared=len(shared))


def _label(group: Group) -> str:
    """The name of the torch op that does most of the work."""
    heaviest = max(group.members, key=lambda stage: (bool(stage.reduced), points(stage)))
    op = heaviest.origins[-1].op if heaviest.origins else "kernel"
    words = [word for word in op.split(".") if word not in _NAMESPACES]
    return re.sub(r"\W", "_", words[0], flags=re.ASCII).strip("_")
