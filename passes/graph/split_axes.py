"""The `split-axes` pass."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass

from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO, Axis, Index
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor
from npucc.passes.analysis.unpacking import unpacks
from npucc.passes.base import GraphPass
from npucc.passes.graph.reshaping import Replacements, fixed_dims

_SWEEPS = 4  # a split travels any distance forwards in one sweep, but one stage backwards


@dataclass(frozen=True)
class SplitAxes(GraphPass):
    """Splits axes until a reshape between two stages is no more than a renaming of axes.

        map<32> { %x[d0] - %mean[d0 floordiv 8] }   ->   map<4x8> { %x[8 * d0 + d1] - %mean[d0] }

    That removes the divisions, and lets fusion see that both stages share the outer axis.
    """

    def transform(self, graph: Graph) -> Graph:
        for _ in range(_SWEEPS):
            wishes = dict(wish for stage in graph.stages for wish in _wishes(stage))
            for wish in _of_no_use_to_products(graph):
                del wishes[wish]
            replacements, inputs = Replacements(), set(graph.inputs)
            whole = _slid_along(graph)
            stages = [_split(graph, s, inputs, wishes, whole, replacements) for s in graph.stages]
            if tuple(stages) == graph.stages:
                break
            graph = replacements.finish(graph, stages)
        return graph


def _split(
    graph: Graph,
    original: Stage,
    inputs: Set[Tensor],
    wishes: dict[tuple[Tensor, int], Index],
    whole: Set[tuple[Tensor, int]],
    new: Replacements,
) -> Stage:
    stage = new.update(original)
    inner = dict(_divisors(stage, inputs))
    inner |= {d: wishes[t, d] for t in [original.result] for d in range(t.rank) if (t, d) in wishes}
    fixed = fixed_dims(graph, original) if inner else set()
    fixed.update(*(index.axes for index in stage.slices.values()))
    fixed.update(dim for dim in inner if (original.result, dim) in whole)
    if stage.is_scaled:
        fixed.add(len(stage.extents) - 1)
    if inner and any(unpacks(user, original.result) for user in graph.consumers[original.result]):
        fixed.update(range(stage.result.rank))  # or the product's steps would follow its packing
    factors = []
    for position, extent in enumerate(stage.extents):
        outer = extent.exact_div(inner[position]) if position in inner.keys() - fixed else None
        factors.append((extent,) if outer is None or outer == 1 else (outer, inner[position]))
    return new.refactor(stage, factors) if any(len(parts) > 1 for parts in factors) else stage


def _divisors(stage: Stage, inputs: Set[Tensor]) -> Iterator[tuple[int, Index]]:
    """Each axis that the stage divides evenly, and by what."""
    for node in stage.nodes:
        # Nothing is fused into an input, so only what survives in its address matters.
        flat = node.op == "read" and node.detail.tensor in inputs
        for index in (node.detail.address, *node.detail.guards) if flat else node.indices:
            for quotient in index.quotients:
                for atom, scale in quotient.dividend.parts.items():
                    if not isinstance(atom, Axis) or scale != 1:
                        continue
                    if atom.extent.exact_div(quotient.divisor) is not None:
                        yield atom.position, quotient.divisor


def _wishes(stage: Stage) -> Iterator[tuple[tuple[Tensor, int], Index]]:
    """Each dim that the stage walks with several axes, and the size of the inner part."""
    pinned = stage.along if stage.kind is Kind.MAP else ()
    for access in stage.reads:
        for dim, index in enumerate(access.indices):
            if len(index.axes.difference(pinned)) < 2 or index.quotients or None in index.parts:
                continue
            atom, scale = max(index.parts.items(), key=lambda part: part[1].hint)
            assert isinstance(atom, Axis)
            whole = atom.extent * scale == access.tensor.shape[dim]
            if whole and scale != 1 and (index - Index.of(atom) * scale).below(scale):
                yield (access.tensor, dim), scale


def _slid_along(graph: Graph) -> set[tuple[Tensor, int]]:
    """The dims that a convolution's window slides along, and those that lead to them one to one.

    A split could not pass the window, and would pile up along the residuals that go round it.
    """
    found: set[tuple[Tensor, int]] = set()
    for stage in reversed(graph.stages):
        for access in stage.reads:
            for dim, index in enumerate(access.indices):
                if (output := _window_of(stage, index)) is not None:
                    found |= {(access.tensor, dim), (stage.result, output)}
                elif (stage.result, index.as_axis) in found:
                    found.add((access.tensor, dim))
    return found


def _window_of(stage: Stage, index: Index) -> int | None:
    """The result's dim, if `index` slides along it in a contraction, in windows that overlap."""
    axes = sorted(atom.position for atom in index.parts if isinstance(atom, Axis))
    if stage.kind is not Kind.CONTRACT or len(axes) != 2 or axes[0] >= stage.result.rank:
        return None
    step, gap = (abs((index.stride(position) or ZERO).hint) for position in axes)
    overlap = axes[1] >= stage.result.rank and step < gap * stage.extents[axes[1]].hint
    return axes[0] if overlap else None


def _of_no_use_to_products(graph: Graph) -> set[tuple[Tensor, int]]:
    """The dims of a product or its epilogue that a reduction over several axes wishes to split.

    That cannot share the product's kernel, so the split would only cut its columns short.
    """
    sums: set[Tensor] = set()
    for stage in graph.stages:
        follows = any(t in sums and t.shape == stage.extents for t in stage.operands)
        if stage.kind is Kind.CONTRACT or (stage.kind is Kind.MAP and follows):
            sums.add(stage.result)
    wide = (stage for stage in graph.stages if stage.kind is Kind.REDUCE and len(stage.reduced) > 1)
    return {place for stage in wide for place, _ in _wishes(stage) if place[0] in sums}
