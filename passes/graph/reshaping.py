"""Swaps tensors for others that hold the same elements, and rewrites their readers to suit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from npucc.dialects.graph import Graph
from npucc.dialects.index import axes_of, dot, unflatten
from npucc.dialects.stage import Stage
from npucc.dialects.tensor import Access, Shape, Tensor, dense_strides


class Replacements:
    """What has become of each tensor, as a pass works through the stages in order."""

    def __init__(self) -> None:
        self.tensors: dict[Tensor, Tensor] = {}
        self._converters: dict[Tensor, Callable[[Access], Access]] = {}

    def update(self, stage: Stage) -> Stage:
        """`stage`, reading the replacements."""
        if self._converters.keys().isdisjoint(stage.operands):
            return stage
        return stage.map_accesses(self._convert)

    def finish(self, graph: Graph, stages: Iterable[Stage]) -> Graph:
        stages = list(stages)
        outputs = tuple(self.tensors.get(tensor, tensor) for tensor in graph.outputs)
        return replace(graph, outputs=outputs).with_stages(stages)

    def rename(self, old: Tensor, new: Tensor) -> None:
        self._record(old, new, lambda access: replace(access, tensor=new))

    def restride(self, stage: Stage, strides: Shape) -> Stage:
        result = replace(stage.result, strides=strides)
        self.rename(stage.result, result)
        return replace(stage, result=result)

    def refactor(self, stage: Stage, factors: Sequence[Shape]) -> Stage:
        """Turn each axis into as many as it has `factors`: several to split it, none to drop it."""
        old, starts = stage.result, [0]
        for parts in factors:
            starts.append(starts[-1] + len(parts))
        extents = tuple(extent for parts in factors for extent in parts)
        axes = {
            position: dot(axes_of(parts, starts[position]), dense_strides(parts))
            for position, parts in enumerate(factors)
        }
        rank, dims, result = starts[old.rank], factors[: old.rank], old
        if extents[:rank] != old.shape:
            strides = old.strides and tuple(
                stride * step
                for stride, parts in zip(old.strides, dims, strict=True)
                for step in dense_strides(parts)
            )
            result = replace(old, shape=extents[:rank], strides=strides)

            def convert(access: Access) -> Access:
                indices = (i for pair in zip(access.indices, dims) for i in unflatten(*pair))
                lookups = tuple(starts[dim] for dim in access.lookups)
                return Access(result, tuple(indices), access.guards, lookups)

            self._record(old, result, convert)
        along = tuple(starts[dim] for dim in stage.along)
        return replace(stage.substitute(axes), result=result, reduced=extents[rank:], along=along)

    def permute(self, stage: Stage, order: Sequence[int]) -> Stage:
        """Make `order` the result's dims. No element moves in memory."""
        old = stage.result
        shape, strides = (tuple(each[dim] for dim in order) for each in (old.shape, old.layout))
        result = Tensor(shape, old.dtype, strides)

        def convert(access: Access) -> Access:
            indices = tuple(access.indices[dim] for dim in order)
            return Access(result, indices, access.guards, tuple(map(order.index, access.lookups)))

        self._record(old, result, convert)
        axes = {dim: new for dim, new in zip(order, axes_of(shape)) if new != stage.axes[dim]}
        moved = stage.substitute(axes) if axes else stage
        return replace(moved, result=result, along=tuple(map(order.index, stage.along)))

    def _record(self, old: Tensor, new: Tensor, convert: Callable[[Access], Access]) -> None:
        self.tensors[old], self._converters[old] = new, convert

    def _convert(self, access: Access) -> Access:
        while (convert := self._converters.get(access.tensor)) is not None:
            access = convert(access)
        return access


def fixed_dims(graph: Graph, stage: Stage) -> set[int]:
    """The dims of the stage's result that data or a scan addresses, which must stay as they are."""
    reads = (access for user in graph.consumers[stage.result] for access in user.reads)
    return {*stage.along, *(d for a in reads if a.tensor is stage.result for d in a.lookups)}
