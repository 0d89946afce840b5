"""The `trim-stages` pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from npucc.dialects.graph import Graph
from npucc.dialects.index import ONE, ZERO, Index, axis
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.analysis.constants import made_of_weights
from npucc.passes.base import GraphPass

Reader = tuple[Stage, Access]


@dataclass(frozen=True)
class TrimStages(GraphPass):
    """Computes only that slice of a result which all its readers take.

        %y = contract<9x50> over 8 { %x[d0, d2], %w }      %y = contract<1x50> over 8 {
        %z = map<50> { %y[8, d0] }                     ->    %x[8, d2], %w }
                                                           %z = map<50> { %y[0, d0] }

    So a language model that returns its last token's logits computes no others. What can be
    computed once from `weights`, the positions of the constant inputs, stays whole.
    """

    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        readers: dict[Tensor, list[Reader]] = defaultdict(list)
        trimmed: dict[Tensor, tuple[Tensor, list[int]]] = {}
        folded = made_of_weights(graph, self.weights) if self.weights else ()
        whole, stages = {*graph.outputs, *folded}, []
        for stage in reversed(graph.stages):
            is_free = stage.result not in whole and stage.kind is not Kind.SCATTER
            slices = _slices(stage, readers[stage.result]) if is_free else {}
            # A check must see every element, as it does in eager.
            if slices and not stage.may_fail and (part := _part(stage, slices, readers)):
                trimmed[stage.result], stage = (part.result, list(slices)), part
            for access in stage.reads:
                readers[access.tensor].append((stage, access))
            stages.append(stage)

        def updated(stage: Stage) -> Stage:
            def moved(access: Access) -> Access:
                result, dims = trimmed.get(access.tensor, (access.tensor, []))
                indices = (
                    (stage.axes[min(index.axes)] if index.axes else ZERO) if dim in dims else index
                    for dim, index in enumerate(access.indices)
                )
                return replace(access, tensor=result, indices=tuple(indices))

            return stage if trimmed.keys().isdisjoint(stage.operands) else stage.map_accesses(moved)

        return graph.with_stages(map(updated, reversed(stages)))


@dataclass(frozen=True)
class _Slice:
    start: Index
    step: Index
    count: Index

    @staticmethod
    def of(reader: Stage, access: Access, dim: int) -> _Slice | None:
        index = access.indices[dim]
        if dim in access.lookups or len(index.axes) > 1 or index.quotients:
            return None
        if (access.guards or reader.where) and not index.below(access.tensor.shape[dim]):
            return None
        if not index.axes:
            return _Slice(index, ONE, ONE)
        (position,) = index.axes
        start = index.substitute({position: ZERO})
        return _Slice(start, index.stride(position) or ZERO, reader.extents[position])

    def is_small_in(self, extent: Index) -> bool:
        grows = self.count.constant is not None and extent.constant is None
        return grows or 2 * self.count.hint <= extent.hint > 0


def _slices(stage: Stage, readers: Sequence[Reader]) -> dict[int, _Slice]:
    """The dims of which all readers take one and the same small part."""
    found: dict[int, _Slice] = {}
    for dim, extent in enumerate(stage.result.shape):
        taken = {_Slice.of(*reader, dim) for reader in readers}
        if dim not in stage.along and len(taken) == 1 and (only := taken.pop()):
            found |= {dim: only} if only.is_small_in(extent) else {}
    return found


def _part(
    stage: Stage, slices: dict[int, _Slice], readers: dict[Tensor, list[Reader]]
) -> Stage | None:
    """None if it could run when no reader does, for then its slices may be out of range."""
    shape = [slices[n].count if n in slices else x for n, x in enumerate(stage.result.shape)]
    if not any(
        all(extent in shape or (extent - 1).nonnegative for extent in reader.extents)
        for reader, _ in readers[stage.result]
    ):
        return None
    axes = {dim: each.start + each.step * axis(dim, each.count) for dim, each in slices.items()}
    return replace(stage.substitute(axes), result=Tensor(tuple(shape), stage.result.dtype))
