"""The `find-updates` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import ONE, ZERO, Index, axes_of, within
from npucc.dialects.rules import is_element
from npucc.dialects.scalar import Scalar, plain_read
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.base import GraphPass


@dataclass(frozen=True)
class FindUpdates(GraphPass):
    """Makes one scatter of each write to a part of an input. Any other write of a slice is a map.

        %r = scatter<8> at %p { %x[1, d0], %v }
        %y = scatter<4x8> at 1 { %x[d0, d1], %r[d1] }   ->   %y = scatter<4x8> at (1, %p) { %x, %v }

    A map fuses with its neighbours, but a scatter still says how little of the tensor changes.
    """

    def transform(self, graph: Graph) -> Graph:
        if not any(map(_writes_a_slice, graph.stages)):
            return graph
        direct: dict[Tensor, Stage] = {}
        for stage in graph.stages:
            direct[stage.result] = _direct(stage, direct) if _writes_a_slice(stage) else stage
        updates = {}
        for output, _ in graph.writes:
            tensor = graph.outputs[output]
            while tensor in direct and (source := plain_read(direct[tensor].values[0])):
                updates[tensor], tensor = direct[tensor], source.tensor
        return graph.with_stages(updates.get(s.result) or as_map(s) for s in graph.stages)


def as_map(stage: Stage) -> Stage:
    """A write of a slice as a choice for each element. Any other stage stays as it is."""
    if not _writes_a_slice(stage):
        return stage
    (initial, update, *_), steps, inside = stage.values, {}, list[Index]()
    for dim, index in stage.slices.items():
        distance = stage.axes[dim] - index.substitute(dict.fromkeys(index.axes, ZERO))
        for axis in index.axes:
            step = index.stride(axis) or ONE
            steps[axis] = distance // step
            inside += (*within(steps[axis], stage.extents[axis]), -(distance % step))
        inside += () if index.axes else within(distance, 1)
    value = stage.combiner.combine(initial, scalar.substitute(update, steps))
    values = (scalar.guarded(inside, value, initial),)
    return Stage(Kind.MAP, stage.result, values, origins=stage.origins)


def _writes_a_slice(stage: Stage) -> bool:
    return stage.kind is Kind.SCATTER and stage.own_address is not None


def _direct(outer: Stage, producers: dict[Tensor, Stage]) -> Stage:
    """`outer` puts a slice back. If that is a scatter into the same slice, do only the scatter."""
    start, source = map(plain_read, outer.values[:2])
    if start is None or source is None or outer.combiner is not Combiner.SET:
        return outer
    target = start.address.substitute(outer.slices)
    if is_element(outer.values[1], start.tensor, target):
        return Stage(Kind.MAP, outer.result, outer.values[:1], origins=outer.origins)
    inner = producers.get(source.tensor)
    if (
        inner is None
        or inner.kind is not Kind.SCATTER
        or inner.result.dtype is not outer.result.dtype
    ):
        return outer
    axes = dict(enumerate(source.indices))
    walked = [index.as_axis for index in source.indices if index != 0]
    in_step = None not in walked and len({*walked}) == len(walked)
    is_same_slice = is_element(scalar.substitute(inner.values[0], axes), start.tensor, target)
    is_whole = inner.result.volume == outer.volume and all(axes[dim] != 0 for dim in inner.along)
    return _composed(outer, inner, source) if in_step and is_same_slice and is_whole else outer


def _composed(outer: Stage, inner: Stage, source: Access) -> Stage:
    """`source` says which of the outer axes walks each dim of the inner result."""
    axes = dict(enumerate(source.indices))
    axes |= enumerate(axes_of(inner.reduced, len(outer.extents)), inner.result.rank)
    _, update, *positions = (scalar.substitute(value, axes) for value in inner.values)
    places, extents = dict(zip(outer.along, outer.values[2:])), list(outer.extents)
    for position, walker in zip(positions, (axes[dim].as_axis for dim in inner.along)):
        assert walker is not None
        dim = next((dim for dim, index in outer.slices.items() if walker in index.axes), walker)
        places[dim] = _at(outer.slices.get(dim, outer.axes[dim]), walker, position)
        extents[walker] = ONE
    return replace(
        outer,
        values=(outer.values[0], update, *places.values()),
        reduced=(*extents[outer.result.rank :], *inner.reduced),
        along=tuple(places),
        combiner=inner.combiner,
        origins=(*inner.origins, *outer.origins),
    )


def _at(index: Index, axis: int, position: Scalar) -> Scalar:
    """The value of `index` where its one axis is at `position`."""
    if position.op in ("index", "const"):
        return scalar.index_value(index.substitute({axis: Index.of(position.detail)}))
    if index.as_axis is not None:
        return position
    parts = index.substitute({axis: ZERO}), index.stride(axis) or ONE
    start, step = (scalar.index_value(part, DType.I64) for part in parts)
    return position.cast(DType.I64) * step + start
