"""The `merge-axes` pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO, Index, axes_of
from npucc.dialects.stage import Stage
from npucc.dialects.tensor import Access, Shape, Tensor
from npucc.passes.base import GraphPass
from npucc.passes.levels import KERNELS

Pair = tuple[int, int]
T = TypeVar("T")


@dataclass(frozen=True)
class MergeAxes(GraphPass):
    """Merges two axes of a kernel wherever every tensor lays one right after the other.

        map<8x7x7> { %x[d0, d1, d2] * %scale[d0] }   ->   map<8x49> { %x[d0, d1] * %scale[d0] }

    Short rows become long ones, and tiles no longer stop at the end of a dim.
    """

    takes = (KERNELS,)

    def transform(self, graph: Graph) -> Graph:
        if graph.shared is None or any(stage.tiles or stage.loop for stage in graph.stages):
            return graph
        while (merged := next(_merges(graph), None)) is not None:
            graph = merged
        return graph


def evenly_spaced(index: Index, pair: Pair, inner_extent: Index) -> bool:
    """Whether one step of the outer axis moves `index` as far as a whole run of the inner one."""
    outer, inner = map(index.stride, pair)
    return inner is not None and outer == inner * inner_extent


def _merges(kernel: Graph) -> Iterator[Graph]:
    for stage in kernel.stages:
        for pair in itertools.permutations(range(len(stage.extents)), 2):
            if _can_merge(kernel, stage, pair) and (found := _spread(kernel, stage, pair)):
                yield _merge(kernel, *found)


def _can_merge(kernel: Graph, stage: Stage, pair: Pair) -> bool:
    roles = {(position < (kernel.shared or 0), position < stage.result.rank) for position in pair}
    fixed = (position in stage.along or stage.extents[position] == 1 for position in pair)
    if len(roles) > 1 or any(fixed):
        return False
    indices = [access.address for access in (stage.write, *stage.reads)]
    indices += [guard for access in stage.reads for guard in access.guards]
    indices += [index for node in stage.nodes if node.op != "read" for index in node.indices]
    return all(evenly_spaced(i, pair, stage.extents[pair[1]]) for i in (*indices, *stage.where))


def _spread(
    kernel: Graph, first: Stage, pair: Pair
) -> tuple[dict[Stage, Pair], dict[Tensor, Pair]] | None:
    """The axes and dims that must merge along with `pair`, so that each tensor keeps one view."""
    axes = dict.fromkeys(kernel.stages if pair[0] < (kernel.shared or 0) else [first], pair)
    dims: dict[Tensor, Pair] = {}
    size = -1
    while size != len(axes) + len(dims):
        size = len(axes) + len(dims)
        for stage in kernel.stages:
            tied = [Access(stage.tied, stage.write.indices)] if stage.tied else []
            for access in (stage.write, *stage.reads, *tied):
                if stage in axes and not access.axes.isdisjoint(axes[stage]):
                    found = _dims_of(access, axes[stage], stage.extents)
                    if found is None or dims.setdefault(access.tensor, found) != found:
                        return None
                elif access.tensor in dims:
                    outer, inner = (access.indices[dim] for dim in dims[access.tensor])
                    if stage in axes or outer.as_axis is None or inner.as_axis is None:
                        return None
                    axes[stage] = outer.as_axis, inner.as_axis
    if not all(_can_merge(kernel, stage, each) for stage, each in axes.items()):
        return None
    return axes, {tensor: each for tensor, each in dims.items() if each[0] != each[1]}


def _dims_of(access: Access, pair: Pair, extents: Shape) -> Pair | None:
    """The dims that the two axes walk: one and the same, or two that can become one."""
    outer, inner = ([d for d, i in enumerate(access.indices) if p in i.axes] for p in pair)
    if len(outer) != 1 or len(inner) != 1:
        return None
    (slow,), (fast,), tensor = outer, inner, access.tensor
    joined = tensor.layout[slow] == tensor.layout[fast] * tensor.shape[fast]
    whole = access.indices[fast].as_axis is not None and tensor.shape[fast] == extents[pair[1]]
    plain = slow not in access.lookups and fast not in access.lookups
    return (slow, fast) if slow == fast or (joined and whole and plain) else None


def _merge(kernel: Graph, axes: dict[Stage, Pair], dims: dict[Tensor, Pair]) -> Graph:
    views = {
        tensor: replace(
            tensor,
            shape=_joined(tensor.shape, pair, tensor.shape[pair[0]] * tensor.shape[pair[1]]),
            strides=_joined(tensor.layout, pair, tensor.layout[pair[1]]),
        )
        for tensor, pair in dims.items()
    }

    def viewed(access: Access) -> Access:
        if (pair := dims.get(access.tensor)) is None:
            return access
        at = access.indices[pair[0]] * access.tensor.shape[pair[1]] + access.indices[pair[1]]
        lookups = tuple(dim - (dim > pair[0]) for dim in access.lookups)
        return Access(
            views[access.tensor], _joined(access.indices, pair, at), access.guards, lookups
        )

    def merged(stage: Stage) -> Stage:
        if (pair := axes.get(stage)) is None:
            return stage
        extents = _joined(stage.extents, pair, stage.extents[pair[0]] * stage.extents[pair[1]])
        new = list(axes_of(extents))
        new.insert(pair[0], ZERO)
        result = views.get(stage.result, stage.result)
        along = tuple(dim - (dim > pair[0]) for dim in stage.along)
        stage = stage.map_accesses(viewed).substitute(dict(enumerate(new)))
        reduced, tied = extents[result.rank :], stage.tied and views.get(stage.tied, stage.tied)
        return replace(stage, result=result, reduced=reduced, along=along, tied=tied)

    shared = kernel.shared or 0
    return replace(
        kernel,
        inputs=tuple(views.get(tensor, tensor) for tensor in kernel.inputs),
        stages=tuple(map(merged, kernel.stages)),
        outputs=tuple(views.get(tensor, tensor) for tensor in kernel.outputs),
        shared=shared - (next(iter(axes.values()))[0] < shared),
    )


def _joined(values: tuple[T, ...], pair: Pair, value: T) -> tuple[T, ...]:
    """`values` with `value` in the inner one's place, and without the outer one."""
    return tuple(value if n == pair[1] else old for n, old in enumerate(values) if n != pair[0])
