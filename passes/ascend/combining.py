"""The ops that combine points: reduce, scan and scatter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from torch_mlir import ir

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner
from npucc.dialects.tile import TileOp
from npucc.passes.ascend.bounds import Extents, at_origin, end_set_by, own_extents
from npucc.passes.ascend.builder import Builder, Number
from npucc.passes.ascend.frame import FILLER, Constant, Frame, Lanes, Value
from npucc.passes.ascend.transfers import address_in, each_point, element_at

_SCALAR_OPS = {
    "sum": ("arith.addi", "arith.addf"),
    "prod": ("arith.muli", "arith.mulf"),
    "max": ("arith.maxsi", "arith.maximumf"),
    "min": ("arith.minsi", "arith.minimumf"),
}


def function_of(op: TileOp) -> str:
    """Bools combine as ones and zeros, which only `max` and `min` keep so."""
    if op.result.dtype is DType.BOOL:
        return {Combiner.SUM: "max", Combiner.PROD: "min"}.get(op.combiner, op.combiner.value)
    return op.combiner.value


def reduced_extents(op: TileOp) -> dict[int, int]:
    return {p: n for p, n in own_extents(op).items() if p >= op.depth + len(op.parallel)}


def ragged_counts(builder: Builder, op: TileOp) -> tuple[dict[int, Number], list[Index]]:
    """How many points each reduced axis has, and the conditions that are left for a mask."""
    reduced, own = reduced_extents(op), own_extents(op)
    counts: dict[int, Number] = dict(reduced)
    others = []
    for condition in op.where:
        position, end = end_set_by(condition, own) or (None, ZERO)
        if position in reduced and (end - 1).nonnegative:
            counts[position] = builder.arith("minsi", builder.index(end), counts[position])
        elif position is None or position in reduced:
            others.append(condition)
    return counts, others


def masked(op: TileOp, where: Sequence[Index]) -> Scalar:
    """The op's term, and the identity where one of these conditions fails."""
    valid, identity = scalar.holds(*where), op.combiner.identity(op.result.dtype)
    if identity.dtype is DType.BOOL:
        return op.term | ~valid if identity.detail and where else op.term & valid
    return scalar.select(valid, op.term, identity)


def _source(frame: Frame, value: Value, combined: Iterable[int]) -> Lanes:
    """The vendor's temporary is as large as the source's buffer, so leave a large one first."""
    lanes = frame.dense(value, {*value.strides, *combined, frame.last})
    is_part = lanes.buffer.length > 2 * frame.volume(lanes.strides)
    return frame.private(lanes, lanes.strides) if is_part else lanes


def reduce(frame: Frame, value: Value, function: str, counts: Mapping[int, Number]) -> Value:
    """Combine the axes in `counts`, each of which is the frame's last or before all the others."""
    if not counts:
        return value
    builder, last = frame.builder, frame.last
    lanes = _source(frame, value, counts)
    for position in frame.ordered(counts):
        kept = [p for p in lanes.strides if p != position]
        result, size = frame.new(lanes.element, kept), frame.volume(kept)
        if position != last:
            sizes, strides, shape = [counts[position], size], [size, 1], [1, size]
        else:
            sizes, strides, shape = [size, counts[last]], [frame.padded[last], 1], [size, 1]
        source = builder.view(lanes.buffer, sizes, strides, builder.index(lanes.offset))
        views = source, frame.shaped(result, *shape)
        builder.emit("ascend.reduce", *views, function=function, dim=int(position == last))
        lanes = result
    return lanes


def scan(frame: Frame, value: Value, function: str, position: int) -> Lanes:
    """The running total along the frame's first or last axis."""
    lanes = _source(frame, value, [position])
    length, dim = frame.padded[position], int(position == frame.last)
    others = frame.volume(lanes.strides) // length
    shape = (others, length) if dim else (length, others)
    result = frame.new(lanes.element, lanes.strides)
    views = frame.shaped(lanes, *shape), frame.shaped(result, *shape)
    frame.builder.emit("ascend.scan", *views, function=function, dim=dim)
    return result


def scatter(
    builder: Builder,
    op: TileOp,
    destination: Lanes,
    points: Extents,
    update: Value,
    positions: Sequence[Value],
) -> None:
    """Combine each update whose position is on this tile. The chip has no vector scatter."""
    own = own_extents(op)

    def element(value: Value) -> ir.Value:
        if isinstance(value, Constant):
            return builder.constant(value.value, value.element)
        return element_at(builder, value.buffer, builder.index(address_in(value, own)))

    along = {p for dim in op.along for p in op.at[dim].axes if p in own}
    where = [condition for condition in op.where if condition.axes.isdisjoint(along)]
    with each_point(builder, points, where):
        place = builder.index(at_origin(address_in(destination, own), along))
        margins = []
        for dim, position in zip(op.along, positions, strict=True):
            origin = builder.index(at_origin(op.at[dim], own))
            step = builder.arith("subi", builder.to_index(element(position)), origin)
            axis = min(op.at[dim].axes & along, default=FILLER)
            margins += [step, builder.arith("subi", own.get(axis, 1) - 1, step)]
            distance = builder.arith("muli", step, destination.strides.get(axis, 0))
            place = builder.arith("addi", place, distance)
        with builder.when(margins):
            value = element(update)
            if op.combiner is not Combiner.SET:
                name = _SCALAR_OPS[function_of(op)][destination.element == "f32"]
                old = element_at(builder, destination.buffer, place)
                value = builder.emit(name, old, value, result=value.type)
            builder.emit("memref.store", value, destination.buffer.memref, place)
