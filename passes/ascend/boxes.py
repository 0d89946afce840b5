"""The strided box of a tensor that a read can reach on one tile."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.ascend.chip import BLOCK
from npucc.dialects.index import ZERO, Index, axes_of, conditions, within
from npucc.dialects.tensor import Access, Tensor
from npucc.dialects.tile import TileOp, filling, scratch
from npucc.passes.ascend.bounds import Extents, static_steps, sweep

_WASTE = 4  # a box may hold this many elements for each that is read
_SLACK = 256
_SHORT_ROW = 8


@dataclass(frozen=True)
class Span:
    """`count` positions on one dim. The step of a single position is zero."""

    first: Index
    step: int
    count: int

    def joined(self, other: Span) -> Span | None:
        if (shift := (other.first - self.first).constant) is None:
            return None
        step = math.gcd(self.step, other.step, shift)
        last = max(self.step * (self.count - 1), shift + other.step * (other.count - 1))
        return Span(self.first + min(0, shift), step, (last - min(0, shift)) // (step or 1) + 1)


@dataclass(frozen=True)
class Box:
    """It may hang over the edges of the tensor; a load leaves that part undefined."""

    tensor: Tensor
    spans: tuple[Span, ...]

    @property
    def volume(self) -> int:
        return math.prod(span.count for span in self.spans)

    @property
    def padded_bytes(self) -> int:
        pairs = zip(self.spans, self.tensor.layout)
        row = max((span.count for span, stride in pairs if stride * span.step == 1), default=1)
        return self.volume // row * -(-row * self.tensor.dtype.bytes // BLOCK) * BLOCK

    @property
    def axes(self) -> frozenset[int]:
        return frozenset[int]().union(*(span.first.axes for span in self.spans))

    def joined(self, other: Box) -> Box | None:
        """One box for both, if that is no more to load."""
        if other.tensor is not self.tensor:
            return None
        spans = [mine.joined(theirs) for mine, theirs in zip(self.spans, other.spans, strict=True)]
        box = Box(self.tensor, tuple(filter(None, spans)))
        return box if all(spans) and box.volume <= self.volume + other.volume else None

    def with_whole_rows(self) -> Box:
        """DMA moves whole blocks, so gaps within a block cost nothing to load."""
        spans = [
            Span(span.first, 1, (span.count - 1) * span.step + 1)
            if stride == 1 and span.step * self.tensor.dtype.bytes <= BLOCK
            else span
            for span, stride in zip(self.spans, self.tensor.layout)
        ]
        return replace(self, spans=tuple(spans))

    def place_of(self, access: Access) -> tuple[Index, ...]:
        """Where in the box the element is."""
        pairs = zip(access.indices, self.spans, strict=True)
        return tuple((index - span.first) // (span.step or 1) for index, span in pairs)


def points(access: Access, extents: Extents) -> int:
    return math.prod(extents[position] for position in access.axes if position in extents)


def phase_of(access: Access, extents: Extents) -> int:
    """How far into a block the read's rows start, if they are contiguous and not tiny."""
    for index, stride in zip(access.indices, access.tensor.layout):
        steps = static_steps(index, extents) or {}
        if stride == 1 and any(n == 1 and extents[p] >= _SHORT_ROW for p, n in steps.items()):
            return index.offset * access.tensor.dtype.bytes % BLOCK
    return 0


def box_of(access: Access, extents: Extents, reads: int) -> Box | None:
    """The box around `access` as these axes vary, unless it is far more than `reads` elements."""
    spans = []
    for dim, (index, extent) in enumerate(zip(access.indices, access.tensor.shape, strict=True)):
        span = None if dim in access.lookups else _span_of(index, extents)
        uneven = static_steps(index, extents) is None
        if extent.constant is not None and (not span or (uneven and span.count >= extent.constant)):
            span = Span(ZERO, 1, max(1, extent.constant))
        if span is None:
            return None
        spans.append(span)
    box = Box(access.tensor, tuple(spans))
    slack = _SLACK if reads > 1 else 0
    return box.with_whole_rows() if box.volume <= _WASTE * reads + slack else None


def _span_of(index: Index, extents: Extents) -> Span | None:
    if (swept := sweep(index, extents)) is None:
        return None
    steps = static_steps(index, extents)
    step = 1 if steps is None else math.gcd(*steps.values())
    return Span(swept[0], step, swept[1] // (step or 1) + 1)


def load_of(box: Box, depth: int) -> TileOp:
    """A map that copies the part of the box inside its tensor to a new buffer."""
    buffer = scratch([span.count for span in box.spans], box.tensor.dtype)
    own = axes_of(buffer.shape, depth)
    indices = [span.first + at * span.step for span, at in zip(box.spans, own, strict=True)]
    where = [c for index, extent in zip(indices, box.tensor.shape) for c in within(index, extent)]
    return filling(buffer, scalar.read(box.tensor, indices), depth, conditions(where))
