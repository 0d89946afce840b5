"""How one op's values lie in the unified buffer, and how they get into that shape.

The vector unit reads contiguous rows that start on a block. So an op orders its axes, pads the
last one to whole blocks, and keeps each value dense over just the axes that it depends on. Then
arithmetic is one flat instruction however short the rows are, and any other way of looking at a
buffer (shifted, strided, transposed, reversed) is one gather.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from torch_mlir import ir

from npucc.dialects.ascend.chip import FRACTAL
from npucc.dialects.ascend.instructions import (
    TRANSPOSE,
    VECTORS_ONLY,
    per_block,
    runs_as_scalar_loop,
)
from npucc.dialects.ascend.memrefs import longest_transposed
from npucc.dialects.index import ZERO, Index
from npucc.passes.ascend.bounds import Extents
from npucc.passes.ascend.builder import Builder, ChipBuffer, Number, memref_type

FILLER = -1
"""The position of an axis of extent one, which stands last when no other axis can."""

WIDER = {"i8": "f16", "ui8": "f16", "i16": "f32", "f16": "f32", "bf16": "f32"}
"""The float that each narrow type converts to exactly, and is rearranged as."""

_FEW_TURNS = 4
_COPY_GAIN = 4  # lanes that it may copy for each, and still beat a gather
_TRANSPOSE_GAIN = 2  # padding lanes that it may turn for each, and still beat a gather
_FLOATS = {"f32", "f16", "bf16"}
_IN_ROWS = {"ascend.cast": _FLOATS | {"i32", "i8", "ui8"}, "ascend.binary": _FLOATS}


@dataclass(frozen=True)
class Lanes:
    """A value on a tile. It does not depend on the axes that have no stride."""

    buffer: ChipBuffer
    strides: Mapping[int, int] = field(default_factory=dict)
    offset: Index = ZERO

    @property
    def element(self) -> str:
        return self.buffer.element


@dataclass(frozen=True)
class Constant:
    """The same in every lane: a number, or one that the scalar unit has read."""

    value: float | ir.Value
    element: str
    strides: Mapping[int, int] = field(default_factory=dict)


Value = Lanes | Constant


class Frame:
    """`extents` is in order, slowest axis first. `granule` lanes fill whole blocks of any type."""

    def __init__(self, builder: Builder, extents: Extents, granule: int) -> None:
        self.builder, self.granule = builder, granule
        self.extents = dict(extents) or {FILLER: 1}
        *_, self.last = self.extents
        self.padded = self.extents | {self.last: self.rounded(self.extents[self.last])}

    def rounded(self, lanes: int) -> int:
        return -(-lanes // self.granule) * self.granule

    def ordered(self, axes: Collection[int]) -> list[int]:
        return [position for position in self.extents if position in axes]

    def volume(self, axes: Iterable[int]) -> int:
        return math.prod(self.padded[position] for position in axes)

    def strides(self, axes: Collection[int]) -> dict[int, int]:
        order = self.ordered(axes)
        return {position: self.volume(order[n + 1 :]) for n, position in enumerate(order)}

    def new(self, element: str, axes: Collection[int]) -> Lanes:
        buffer = self.builder.alloc(element, self.rounded(self.volume(axes)))
        return Lanes(buffer, self.strides(axes))

    def shaped(self, lanes: Lanes, *sizes: int) -> ir.Value:
        """Dense lanes as a row-major array."""
        strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
        return self.builder.view(lanes.buffer, sizes, strides, self.builder.index(lanes.offset))

    def flat(self, value: Value) -> ir.Value:
        if isinstance(value, Constant):
            if isinstance(value.value, ir.Value):
                return value.value
            return self.builder.constant(value.value, value.element)
        return self.shaped(value, self.rounded(self.volume(value.strides)))

    def apply(self, op: str, element: str, *operands: Value, **attributes: str) -> Lanes:
        """One flat instruction on operands that are first spread over the same axes."""
        axes = {position for operand in operands for position in operand.strides}
        types = {element, operands[0].element}
        in_rows = types <= _IN_ROWS.get(op, set()) and not types.isdisjoint(_FLOATS)
        cuts = [self._cut(operand, axes) if in_rows else None for operand in operands]
        cut = next(filter(None, cuts), None)
        spread = [
            operand
            if (n and isinstance(operand, Constant)) or (cut and cuts[n] == cut)
            else self.dense(operand, axes)
            for n, operand in enumerate(operands)
        ]
        result = self.new(element, axes)
        views = (self._rows(x, cut) if cut else self.flat(x) for x in (*spread, result))
        self.builder.emit(op, *views, **attributes)
        return result

    def cast(self, value: Value, element: str, rounding: str = "rint") -> Lanes:
        return self.apply("ascend.cast", element, value, rounding=rounding)

    def bitcast(self, lanes: Lanes, element: str) -> Lanes:
        source = lanes.buffer
        type_ = memref_type([source.length], element, source.space)
        view = self.builder.emit("ascend.bitcast", source.memref, result=type_)
        return Lanes(ChipBuffer(view, element, source.length), lanes.strides, lanes.offset)

    def compare(self, function: str, lhs: Value, rhs: Value | float) -> Lanes:
        return self.apply("ascend.compare", "i1", lhs, _typed(rhs, lhs), function=function)

    def select(self, mask: Value, chosen: Value, other: Value) -> Lanes:
        if chosen.element == "i64" and isinstance(chosen, Lanes) and isinstance(other, Lanes):
            # Between two i64 vectors the vendor's compiler widens the mask in place.
            zero = Constant(0, "i64")
            halves = self.select(mask, chosen, zero), self.select(mask, zero, other)
            return self.binary("or", *halves)
        return self.apply("ascend.select", chosen.element, mask, chosen, other)

    def as_number(self, value: Value) -> Value:
        """A mask as ones and zeros; anything else as it is."""
        if value.element != "i1":
            return value
        if isinstance(value, Constant):
            return Constant(float(value.value), "f32")
        return self.select(value, Constant(1.0, "f32"), Constant(0.0, "f32"))

    def binary(self, function: str, lhs: Value, other: Value | float) -> Lanes:
        rhs, element = _typed(other, lhs), lhs.element
        axes = self.ordered({*lhs.strides, *rhs.strides})
        if function in VECTORS_ONLY:
            rhs = self.dense(rhs, axes)
        elif not runs_as_scalar_loop(function, element) and self.last in axes:
            for narrow in (rhs, lhs):
                if isinstance(narrow, Lanes) and (shapes := self._as_matrix(narrow, axes)):
                    views = [
                        self.shaped(self.dense(side), *shapes[0])
                        if side is narrow
                        else self.shaped(self.dense(side, axes), *shapes[1])
                        for side in (lhs, rhs)
                    ]
                    result = self.new(element, axes)
                    views.append(self.shaped(result, *shapes[1]))
                    self.builder.emit("ascend.binary", *views, function=function)
                    return result
                if isinstance(narrow, Lanes) and (gap := self._short_gap(narrow, axes)):
                    return self._in_turns(function, lhs, rhs, narrow, gap)
        return self.apply("ascend.binary", element, lhs, rhs, function=function)

    def clamp(self, value: Value, lowest: int, highest: int) -> Lanes:
        return self.binary("min", self.binary("max", value, lowest), highest)

    def arange(self, element: str, axes: Collection[int], start: Number, step: Number) -> Lanes:
        result = self.new(element, axes)
        self.builder.emit("ascend.arange", start, step, self.flat(result))
        return result

    def uniform(self, number: Number, element: str) -> Constant:
        """An index that the scalar unit has, as an operand."""
        if not isinstance(number, int):
            integer = ir.Type.parse("i64" if element == "i64" else "i32")
            number = self.builder.emit("arith.index_cast", number, result=integer)
            if element == "f32":
                number = self.builder.emit("arith.sitofp", number, result=ir.F32Type.get())
        return Constant(number, element)

    def small_quotient(self, dividend: Lanes, divisor: int) -> Lanes:
        """Floor division of i32 below 2^22 in size, where f32 is exact. There is no i32 divide."""
        centred = self.binary("add", self.cast(dividend, "f32"), 0.5)
        return self.cast(self.binary("div", centred, float(divisor)), "i32", "floor")

    def aligned(self, lanes: Lanes) -> bool:
        return lanes.offset % per_block(lanes.element) == 0

    def is_dense(self, lanes: Lanes) -> bool:
        length = self.rounded(self.volume(lanes.strides))
        return (
            lanes.strides == self.strides(lanes.strides)
            and self.aligned(lanes)
            and lanes.offset.below(lanes.buffer.length - length + 1)
        )

    def has_rows(self, lanes: Lanes) -> bool:
        """Whether rows along the last axis are contiguous and start on a block."""
        steps = [step for position, step in lanes.strides.items() if position != self.last]
        return (
            lanes.strides.get(self.last, self.last == FILLER) == 1
            and self.aligned(lanes)
            and all(step > 0 and step % per_block(lanes.element) == 0 for step in steps)
        )

    def needs_gather(self, lanes: Lanes) -> bool:
        inside = lanes.offset.below(lanes.buffer.length - self._reach(lanes))
        in_rows = self.last in lanes.strides and self.has_rows(lanes)
        return not self.is_dense(lanes) and not (in_rows and inside)

    def with_margins(self, lanes: Lanes) -> Lanes:
        """Rows that hang over their buffer's ends, in one that is long enough: no gather."""
        start, in_rows = lanes.offset.constant, self.last in lanes.strides and self.has_rows(lanes)
        if start is None or not in_rows or not self.needs_gather(lanes):
            return lanes
        length = self.rounded(self._reach(lanes) + 1)
        first, end = max(0, start), min(lanes.buffer.length, start + length)
        if end <= first or length > _COPY_GAIN * self.volume(lanes.strides):
            return lanes
        longer, view = self.builder.alloc(lanes.element, length), self.builder.view
        source = view(lanes.buffer, [end - first], offset=first)
        self.builder.emit("ascend.copy", source, view(longer, [end - first], offset=first - start))
        return Lanes(longer, lanes.strides)

    def _reach(self, lanes: Lanes) -> int:
        return sum(step * (self.padded[p] - 1) for p, step in lanes.strides.items())

    def dense(self, value: Value, axes: Collection[int] | None = None) -> Lanes:
        """`value` laid out densely over `axes`, by default those that it depends on."""
        axes = self.ordered(value.strides if axes is None else axes)
        if value.element == "i1":
            return self._mask(value, axes)
        if isinstance(value, Constant):
            result = self.new(value.element, axes)
            self.builder.emit("ascend.broadcast", self.flat(value), self.flat(result))
            return result
        value = self.turned(value)
        adds_columns = value.strides and self.last not in axes and len(axes) > len(value.strides)
        moves = adds_columns or self.needs_gather(value)
        if value.element in WIDER and (moves or self._spreads_badly(value, axes)):
            frame, whole = self.whole(value.buffer)
            wide = replace(value, buffer=frame.cast(whole, WIDER[value.element]).buffer)
            if value.element == "i16":  # no float converts back to that
                return self.cast(self.cast(self.dense(wide, axes), "i32"), "i16", "wrap")
            return self.cast(self.dense(wide, axes), value.element)
        if adds_columns:
            return self._gather(value, axes)
        if self.needs_gather(value):
            value = self._gather(value, self.ordered(value.strides))
        elif not self.is_dense(value):
            value = self._copy(value, self.new(value.element, value.strides))
        return self._broadcast(value, axes)

    def private(self, value: Value, axes: Collection[int] | None = None) -> Lanes:
        """`value` over `axes`, by default all, in a buffer that nothing else uses."""
        lanes = self.dense(value, self.extents if axes is None else axes)
        if isinstance(value, Constant) or lanes.buffer is not value.buffer:
            return lanes
        result = self.new(lanes.element, lanes.strides)
        self.builder.emit("ascend.copy", self.flat(lanes), self.flat(result))
        return result

    def in_rows(self, value: Value) -> Lanes:
        """`value` over all axes, as DMA can take it."""
        complete = self.extents.keys() <= {*value.strides, FILLER}
        value = self.turned(value) if isinstance(value, Lanes) else value
        if isinstance(value, Lanes) and complete and self.has_rows(value):
            return value
        return self.dense(value, self.extents)

    def turned(self, lanes: Lanes) -> Lanes:
        """The same value in rows along the last axis, if it lies in rows along another.

        The axes that vary faster than the last become a matrix's columns, and the rest its rows.
        """
        order = sorted(lanes.strides, key=lambda position: -lanes.strides[position])
        if self.last not in order[:-1] or lanes.element not in TRANSPOSE:
            return lanes
        extents = {p: self.extents[p] for p in order}
        held = Frame(self.builder, extents, per_block(lanes.element))
        squares = Frame(self.builder, extents, FRACTAL)
        squares.padded[self.last] = squares.rounded(extents[self.last])
        strides = squares.strides(order)
        columns = strides[self.last]
        rows = squares.volume(order) // columns
        wasteful = rows * columns > _TRANSPOSE_GAIN * self.volume(order)
        if (
            wasteful
            or held.needs_gather(lanes)
            or max(rows, columns) > longest_transposed(lanes.element)
        ):
            return lanes
        if not squares.is_dense(lanes):
            lanes = held._copy(lanes, squares.new(lanes.element, order))
        result = squares.new(lanes.element, order)
        views = squares.shaped(lanes, rows, columns), squares.shaped(result, columns, rows)
        self.builder.emit("ascend.transpose", *views)
        new = {p: n * rows if n < columns else n // columns for p, n in strides.items()}
        return Lanes(result.buffer, {position: new[position] for position in self.ordered(order)})

    def packed(self, lanes: Lanes) -> Lanes:
        """`lanes` over all axes, with no padding after the rows."""
        frame = Frame(self.builder, self.extents, self.granule)
        frame.padded = frame.extents
        return frame._gather(lanes, list(frame.extents))

    def take(self, source: ChipBuffer, indices: Lanes, start: Number = 0, length: int = 0) -> Lanes:
        """The elements of `source` at `start + indices`, all of which are below `length`."""
        if source.element == "i64":
            return self._take_halves(source, indices, start, length)
        result = self.new(source.element, indices.strides)
        window = self.builder.view(source, [length or source.length], offset=start)
        self.builder.emit("ascend.gather", window, self.flat(indices), self.flat(result))
        return result

    def window(self, source: ChipBuffer, places: Lanes, start: Index, length: int) -> Lanes:
        """As `take`, but the window may hang over the buffer's ends, where any element will do."""
        first = self.builder.index(start)
        if start.below(source.length - length + 1):
            return self.take(source, places, first, length)
        shifted = self.binary("add", places, self.uniform(first, "i32"))
        return self.take(source, self.clamp(shifted, 0, source.length - 1))

    def whole(self, buffer: ChipBuffer) -> tuple[Frame, Lanes]:
        """A frame in which to work on every element of a buffer."""
        return Frame(self.builder, {0: buffer.length}, self.granule), Lanes(buffer, {0: 1})

    def _spreads_badly(self, lanes: Lanes, axes: Collection[int]) -> bool:
        """Whether a broadcast of a narrow type would have no instruction, or unaligned rows."""
        fits = lanes.element == "f16" and self.granule >= per_block("f16")
        return len(axes) > len(lanes.strides) and not fits

    def _cut(self, value: Value, axes: Collection[int]) -> int | None:
        """How many leading axes make the rows, if it is a matrix with gaps that needs no copy."""
        if not isinstance(value, Lanes) or value.strides.keys() != axes or self.needs_gather(value):
            return None
        order, dense = self.ordered(axes), self.strides(axes)
        cut = max((n for n, p in enumerate(order, 1) if value.strides[p] != dense[p]), default=0)
        gaps = {value.strides[position] / dense[position] for position in order[:cut]}
        return cut if len(gaps) == 1 else None

    def _rows(self, value: Value, cut: int) -> ir.Value:
        if isinstance(value, Constant):
            return self.flat(value)
        order = self.ordered(value.strides)
        sizes = self.volume(order[:cut]), self.volume(order[cut:])
        strides = value.strides[order[cut - 1]], 1
        return self.builder.view(value.buffer, sizes, strides, self.builder.index(value.offset))

    def _take_halves(self, source: ChipBuffer, indices: Lanes, start: Number, length: int) -> Lanes:
        """There is no gather of 64-bit elements."""
        frame, wide = self.whole(source)
        halves = (frame.cast(half, "i32", "wrap") for half in (wide, frame.binary("shr", wide, 32)))
        taken = (self.take(half.buffer, indices, start, length) for half in halves)
        low, high = (self.cast(half, "i64") for half in taken)
        return self.binary("or", self.binary("shl", high, 32), self.binary("and", low, 2**32 - 1))

    def _as_matrix(self, narrow: Lanes, axes: list[int]) -> tuple[list[int], list[int]] | None:
        """The shapes of `narrow` and of the result, if it is one element, a column or a row."""
        own, volume = self.ordered(narrow.strides), self.volume(narrow.strides)
        others = self.volume(axes) // volume
        if own == axes:
            return None
        if not own:
            return [1], [others]
        if own == axes[: len(own)]:
            return [volume, 1], [volume, others]
        return ([1, volume], [others, volume]) if own == axes[-len(own) :] else None

    def _short_gap(self, narrow: Lanes, axes: list[int]) -> list[int] | None:
        """The lanes before, in and after one short middle axis, if it lacks only that."""
        lacking = [position for position in axes if position not in narrow.strides]
        if len(lacking) != 1 or lacking[0] == self.last:
            return None
        at = axes.index(lacking[0])
        sizes = [self.volume(each) for each in (axes[:at], lacking, axes[at + 1 :])]
        return sizes if sizes[1] <= _FEW_TURNS else None

    def _in_turns(
        self, function: str, lhs: Value, rhs: Value, narrow: Lanes, sizes: list[int]
    ) -> Lanes:
        """One instruction for each place on the middle axis, and no broadcast along it."""
        (outer, count, inner), axes = sizes, {*lhs.strides, *rhs.strides}
        sides = [self.dense(x, None if x is narrow else axes) for x in (lhs, rhs)]
        result, builder = self.new(lhs.element, axes), self.builder

        def part(lanes: Lanes, turn: int) -> ir.Value:
            pitch = count if lanes.strides.keys() == axes else 1
            offset = builder.index(lanes.offset + turn % pitch * inner)
            return builder.view(lanes.buffer, [outer, inner], [pitch * inner, 1], offset)

        for turn in range(count):
            views = (part(each, turn) for each in (*sides, result))
            builder.emit("ascend.binary", *views, function=function)
        return result

    def _mask(self, mask: Value, axes: list[int]) -> Lanes:
        """A mask's bits cannot be moved, so it spreads as numbers. It is small enough to keep."""
        if isinstance(mask, Lanes) and axes == [*mask.strides]:
            return mask
        source = mask.buffer if isinstance(mask, Lanes) else mask.value
        return self.builder.remember(
            ("mask", source, *self.strides(axes).items(), self.volume(axes)),
            lambda: self.compare("gt", self.dense(self.as_number(mask), axes), 0.0),
        )

    def _copy(self, lanes: Lanes, result: Lanes) -> Lanes:
        """Neighbouring axes that carry on from each other on both sides make one longer row."""
        sizes, steps = list[int](), list[tuple[int, int]]()
        for position in reversed(self.ordered(result.strides)):
            step = lanes.strides[position], result.strides[position]
            if sizes and step == (steps[0][0] * sizes[0], steps[0][1] * sizes[0]):
                sizes[0] *= self.padded[position]
            else:
                sizes, steps = [self.padded[position], *sizes], [step, *steps]
        views = (
            self.builder.view(side.buffer, sizes, strides, self.builder.index(side.offset))
            for side, strides in zip((lanes, result), zip(*steps))
        )
        self.builder.emit("ascend.copy", *views)
        return result

    def _broadcast(self, lanes: Lanes, axes: list[int]) -> Lanes:
        """Add each run of missing axes, the innermost first, which aligns the rows."""
        have = set(lanes.strides)
        runs = [list(run) for held, run in itertools.groupby(axes, have.__contains__) if not held]
        for run in reversed(runs):
            outer = self.volume(have.intersection(axes[: axes.index(run[0])]))
            inner = self.volume(have) // outer
            before, after = [outer] * (outer > 1), [inner] * (inner > 1)
            have.update(run)
            result = self.new(lanes.element, have)
            length = self.volume(run) if before or after else result.buffer.length
            source = self.shaped(lanes, *before, 1, *after)
            self.builder.emit(
                "ascend.broadcast", source, self.shaped(result, *before, length, *after)
            )
            lanes = result
        return lanes

    def _gather(self, lanes: Lanes, axes: list[int]) -> Lanes:
        """The windows of a pooling share one table of places, and differ in where they start."""
        reaches = [step * (self.extents[p] - 1) for p, step in lanes.strides.items()]
        back, length = sum(min(0, reach) for reach in reaches), sum(map(abs, reaches)) + 1
        steps = tuple((self.padded[p], lanes.strides.get(p, 0)) for p in axes)
        with self.builder.outside_loops():
            table = self.builder.remember(
                ("places", steps, back, length), lambda: self._places(axes, steps, back, length)
            )
        return self.window(
            lanes.buffer, Lanes(table, self.strides(axes)), lanes.offset + back, length
        )

    def _places(
        self, axes: list[int], steps: tuple[tuple[int, int], ...], back: int, length: int
    ) -> ChipBuffer:
        """Each lane's place: it moves evenly, but for a jump whenever an axis starts again."""
        places = self.arange("i32", axes, -back, steps[-1][1] if steps else 0)
        for position, (_, step), (size, inner_step) in zip(axes, steps, steps[1:]):
            if jump := step - size * inner_step:
                lane = self.arange("i32", axes, 0, 1)
                restarts = self.small_quotient(lane, places.strides[position])
                places = self.binary("add", places, self.binary("mul", restarts, jump))
        return self.clamp(places, 0, length - 1).buffer


def _typed(value: Value | float, like: Value) -> Value:
    return value if isinstance(value, Lanes | Constant) else Constant(value, like.element)
