"""Moves the part of a tile that its conditions leave, between a frame and another buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch_mlir import ir

from npucc.dialects.ascend.instructions import per_block
from npucc.dialects.index import ONE, ZERO, Index, axis, dot
from npucc.passes.ascend.bounds import Extents, at_origin, cuts, linear_steps
from npucc.passes.ascend.builder import Builder, ChipBuffer, Number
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
    axes = [axis(position, extents.get(position, 1)) for position in lanes.strides]
    return lanes.offset + dot(axes, map(Index.of, lanes.strides.values()))


def element_at(builder: Builder, buffer: ChipBuffer, address: Number) -> ir.Value:
    return builder.emit("memref.load", buffer.memref, address, result=ir.Type.parse(buffer.element))


def copy_elements(
    frame: Frame,
    source: ChipBuffer,
    at: Index,
    destination: ChipBuffer,
    to: Index,
    where: Sequence[Index],
) -> None:
    builder = frame.builder
    with each_point(builder, {p: n for p, n in frame.extents.items() if p != FILLER}, where):
        value = element_at(builder, source, builder.index(at))
        builder.emit("memref.store", value, destination.memref, builder.index(to))


def is_one_run(frame: Frame, part: Lanes, where: Sequence[Index]) -> bool:
    """Whether a part of a buffer with no padding starts on a block and has no gaps."""
    _, *inner = frame.extents
    gapless = part.strides == Frame(frame.builder, frame.extents, 1).strides(frame.extents)
    return gapless and frame.aligned(part) and all(c.axes.isdisjoint(inner) for c in where)


def transfer(
    op: str, frame: Frame, near: Lanes, far: ChipBuffer, address: Index, where: Sequence[Index]
) -> None:
    """Load `near` from `far` at `address`, or store or copy it there, in the frame's rows."""
    builder, lanes = frame.builder, per_block(near.element)
    near_steps = {position: Index.of(step) for position, step in near.strides.items()}
    far_steps = linear_steps(address, frame.extents) or {}
    sides = [
        (near.buffer, near.offset, near_steps | {FILLER: ONE}),
        (far, at_origin(address, frame.extents), far_steps | {FILLER: ONE}),
    ]
    with inside(builder, frame.extents, where) as (ranges, joint):
        assert not joint, f"a transfer cannot follow the conditions {joint}"
        if op == "ascend.copy" and frame.last == FILLER:
            ranges[FILLER] = Range(0, lanes)
        counts = _joined(builder, ranges, [steps for *_, steps in sides])
        views = []
        for buffer, origin, steps in sides:
            strides = {position: builder.index(steps[position]) for position in ranges}
            skipped = [builder.arith("muli", ranges[p].start, strides[p]) for p in ranges]
            offset = builder.fold("addi", [builder.index(origin), *skipped])
            views.append(
                builder.view(buffer, [*counts.values()], [strides[p] for p in counts], offset)
            )
        if op == "ascend.load":
            start = ranges[frame.last].start
            blocks = builder.arith("muli", builder.arith("floordivsi", start, lanes), lanes)
            builder.emit(op, views[1], builder.arith("subi", start, blocks), views[0])
        else:
            builder.emit(op, *views)


def _joined(
    builder: Builder, ranges: dict[int, Range], sides: Sequence[Mapping[int, Index]]
) -> dict[int, Number]:
    """The count of each axis, with those that carry on from the next on both sides added to it."""
    *outer, inner = ranges
    counts = {inner: ranges[inner].count}
    for position in reversed(outer):
        count = counts[inner]
        if isinstance(count, int) and all(s[position] == s[inner] * count for s in sides):
            counts[inner] = builder.arith("muli", ranges[position].count, count)
        else:
            inner, counts = position, {position: ranges[position].count} | counts
    return counts
