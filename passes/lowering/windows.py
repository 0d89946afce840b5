"""One description of a pooling window along a dimension, for values, indices and gradients."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from npucc.dialects.index import ONE, Index, within
from npucc.passes.lowering.array import Array, Int, as_array, positions

Conditions = tuple[Index, ...]


@dataclass(frozen=True)
class Window(ABC):
    """Maps the `extent` elements of dimension `dim` to `outputs` of them."""

    dim: int
    extent: Index
    outputs: Index

    @abstractmethod
    def start(self, output: Index) -> Index:
        """Where an output's window begins, which is negative in the padding."""

    @abstractmethod
    def end(self, output: Index) -> Index:
        """One past its last tap, which may be beyond the input."""

    @property
    @abstractmethod
    def taps(self) -> Index:
        """At least as many as any window has."""

    @property
    @abstractmethod
    def overlaps(self) -> Index:
        """At least as many as the windows that cover any one element."""

    @abstractmethod
    def last_covering(self, element: Index) -> Index:
        """The last window that begins at or before an element, were there no end to them."""

    def offset(self, tap: Index) -> Index:
        return tap

    def element(self, output: Index, tap: Index) -> tuple[Index, Conditions]:
        """The element that a tap reads, and the conditions under which there is one."""
        at = self.start(output) + self.offset(tap)
        return at, (*within(at, self.extent), self.end(output) - 1 - at)

    def covering(self, element: Index, overlap: Index) -> tuple[Index, Conditions]:
        """One of the outputs whose window spans an element, and when there is one."""
        output = self.last_covering(element) - overlap
        return output, (*within(output, self.outputs), self.end(output) - 1 - element)

    @property
    def is_whole(self) -> bool:
        is_dense = self.taps == self.extent and self.offset(ONE) == 1
        return is_dense and self.outputs == 1 and self.start(Index.of(0)) == 0

    def first_tap(self, result: Array) -> Array:
        """For each element of `result`, where its window's first tap past the padding is."""
        start = self.start(result.axes[self.dim])
        return positions(result.shape, start).maximum(
            positions(result.shape, start % self.offset(ONE))
        )

    def count(self, result: Array, margin: Int = 0) -> Array:
        """How many taps of each window lie within `margin` of the input; broadcasts to `result`."""
        shape = tuple(n if dim == self.dim else ONE for dim, n in enumerate(result.shape))
        output = result.axes[self.dim]
        start, end = self.start(output), self.end(output)
        count = positions(shape, end - start) if (end - start).axes else as_array(end - start)
        for outside in (-margin - start, end - self.extent - margin):
            if not (-outside).nonnegative:
                count -= positions(shape, outside).maximum(0)
        return count


@dataclass(frozen=True)
class Sliding(Window):
    size: Int
    stride: Int
    padding: Int = 0
    dilation: Int = 1

    @property
    def _span(self) -> Index:
        return (self.taps - 1) * self.dilation + 1

    def start(self, output: Index) -> Index:
        return output * self.stride - self.padding

    def end(self, output: Index) -> Index:
        return self.start(output) + self._span

    @property
    def taps(self) -> Index:
        return Index.of(self.size)

    @property
    def overlaps(self) -> Index:
        return self._span.ceil_div(self.stride)

    def last_covering(self, element: Index) -> Index:
        return (element + self.padding) // self.stride

    def offset(self, tap: Index) -> Index:
        return tap * self.dilation


@dataclass(frozen=True)
class Adaptive(Window):
    """Windows of uneven size and spacing that together cover the input."""

    def start(self, output: Index) -> Index:
        return output * self.extent // self.outputs

    def end(self, output: Index) -> Index:
        return ((output + 1) * self.extent).ceil_div(self.outputs)

    @property
    def taps(self) -> Index:
        return _widest(self.extent, self.outputs)

    @property
    def overlaps(self) -> Index:
        return _widest(self.outputs, self.extent)

    def last_covering(self, element: Index) -> Index:
        return ((element + 1) * self.outputs - 1) // self.extent


def sliding(
    source: Sequence[Index], result: Sequence[Index], rank: int, *options: Sequence[Int]
) -> list[Sliding]:
    """Windows on the last `rank` dimensions, from torch's size, stride, padding and dilation."""
    size, stride, *others = options
    lists = [
        list(each) * rank if len(each) == 1 else each for each in (size, stride or size, *others)
    ]
    dims = range(len(source) - rank, len(source))
    return [Sliding(dim, source[dim], result[dim], *rest) for dim, *rest in zip(dims, *lists)]


def adaptive(source: Sequence[Index], result: Sequence[Index], rank: int) -> list[Window]:
    def window(dim: int) -> Window:
        if (size := source[dim].exact_div(result[dim])) is not None and size != 0:
            return Sliding(dim, source[dim], result[dim], size, stride=size)
        return Adaptive(dim, source[dim], result[dim])

    return [window(dim) for dim in range(len(source) - rank, len(source))]


def _widest(length: Index, pieces: Index) -> Index:
    """The most whole units that one of `pieces` equal parts of `length` touches."""
    if length.constant is None or not pieces.constant:
        return length.ceil_div(pieces) + 1
    common = math.gcd(length.constant, pieces.constant)
    return (length + pieces - common).ceil_div(pieces)
