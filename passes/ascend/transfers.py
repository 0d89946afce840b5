"""Moves the part of a tile that its conditions leave, between a frame and another buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch_mlir import ir

from npucc.dialects.ascend.instructions import per_block
from npucc.dialects.index import ONE, ZERO, Index, axis, dot
from npucc.passes.ascend.bounds import Extents, at_origin, cuts, linear_steps
from npucc.passes.ascend.builder import Buffer, Builder, Number
from npucc.passes.ascend.frame import FILLER, Frame, Lanes


@dataclass(frozen=True)
class Range:
    start: Number
    count: Number


def memory_order(address: Index, extents: Extents) -> dict[int, int]:
    """The axes in the order of their strides, ending in one whose elements are adjacent."""
    steps = linear_steps(address, extents) or {}
    order = sorted(extents, key=lambda position: -steps.get(position, ZERO).hint)
    adjacent = [position for position in order if steps.get(position) == 1][-1:]
    ordered = {position: extents[position] for position in order if position not in adjacent}
    return ordered | ({adjacent[0]: extents[adjacent[0]]} if adjacent else {FILLER: 1})


@contextmanager
def inside(
    builder: Builder, extents: Extents, where: Iterable[Index]
) -> Iterator[tuple[dict[int, Range], list[Index]]]:
    """Add ops that run only if `where` may leave any point.

    Yields the range left of each axis, and the conditions that tie several axes together.
    """
    found, others = cuts(where, extents)
    joint = [condition for condition in others if not condition.axes.isdisjoint(extents)]
    margins = [builder.index(condition) for condition in others if condition not in joint]
    ranges = {}
    for position, cut in found.items():
        start = builder.fold("maxsi", [*map(builder.index, cut.starts), 0])
        end = builder.fold("minsi", [*map(builder.index, cut.ends), extents[position]])
        ranges[position] = Range(start, count := builder.arith("subi", end, start))
        if cut.starts or not all((each - 1).nonnegative for each in cut.ends):
            margins.append(builder.arith("subi", count, 1))
    with builder.when(margins):
        yield ranges, joint


@contextmanager
def each_point(builder: Builder, extents: Extents, where: Iterable[Index]) -> Iterator[None]:
    """Add ops that the scalar unit runs for each point, with the axes bound."""
    with ExitStack() as stack:
        ranges, joint = stack.enter_context(inside(builder, extents, where))
        for position, span in ranges.items():
            end = builder.arith("addi", span.start, span.count)
            builder.axes[position] = stack.enter_context(builder.loop(span.start, end))
        stack.enter_context(builder.when([builder.index(condition) for condition in joint]))
        yield


def address_in(lanes: Lanes, extents: Extents) -> Index:
    axes = [axis(position, extents[position]) for position in lanes.strides]
    return lanes.offset + dot(axes, map(Index.of, lanes.strides.values()))


def element_at(builder: Builder, buffer: Buffer, address: Number) -> ir.Value:
    return builder.emit("memref.load", buffer.memref, address, result=ir.Type.parse(buffer.element))


def copy_elements(
    frame: Frame, source: Buffer, at: Index, destination: Buffer, to: Index, where: Sequence[Index]
) -> None:
    builder = frame.builder
    with each_point(builder, {p: n for p, n in frame.extents.items() if p != FILLER}, where):
        value = element_at(builder, source, builder.index(at))
        builder.emit("memref.store", value, destination.memref, builder.index(to))


def transfer(
    op: str, frame: Frame, near: Lanes, far: Buffer, address: Index, where: Sequence[Index]
) -> None:
    """Load `near` from `far` at `address`, or store or copy it there. Both have the frame's rows."""
    builder = frame.builder
    steps = (linear_steps(address, frame.extents) or {}) | {FILLER: ONE}
    near_steps = {position: Index.of(step) for position, step in near.strides.items()}
    with inside(builder, frame.extents, where) as (ranges, joint):
        assert not joint, f"a transfer cannot follow the conditions {joint}"
        if op == "ascend.copy" and frame.last == FILLER:
            ranges[FILLER] = Range(0, per_block(near.element))
        dims = _merged(builder, ranges, (near_steps | {FILLER: ONE}, steps))
        sizes, *strides = zip(*dims)
        views = []
        for buffer, base, side, by in (
            (near.buffer, near.offset, strides[0], near_steps),
            (far, at_origin(address, frame.extents), strides[1], steps),
        ):
            skipped = [
                builder.arith("muli", span.start, builder.index(by[position]))
                for position, span in ranges.items()
                if position != FILLER
            ]
            offset = builder.fold("addi", [builder.index(base), *skipped])
            views.append(builder.view(buffer, sizes, list(map(builder.index, side)), offset))
        if op != "ascend.load":
            builder.emit(op, *views)
            return
        start, lanes = ranges[frame.last].start, per_block(near.element)
        whole_blocks = builder.arith("muli", builder.arith("floordivsi", start, lanes), lanes)
        builder.emit(op, views[1], builder.arith("subi", start, whole_blocks), views[0])


def _merged(
    builder: Builder, ranges: Mapping[int, Range], sides: Sequence[Mapping[int, Index]]
) -> list[tuple]:
    """A count and each side's stride for each dim, with dims that continue each other joined."""
    dims: list[tuple] = []
    for position, span in reversed(ranges.items()):
        strides = [side[position] for side in sides]
        if dims and isinstance(count := dims[0][0], int):
            if all(outer == inner * count for outer, inner in zip(strides, dims[0][1:])):
                dims[0] = (builder.arith("muli", span.count, count), *dims[0][1:])
                continue
        dims.insert(0, (span.count, *strides))
    return dims
