"""Tensors, and the way that a scalar body addresses them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, Index, conditions, dot, product

Shape = tuple[Index, ...]


class Space(Enum):
    """Where a buffer of the `npu_tile` dialect lives."""

    GLOBAL = "global"
    SCRATCH = "scratch"
    OPERANDS = "operands"
    SUMS = "sums"
    """These two are a matrix unit's own memories."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """An SSA value: two tensors are equal only if they are the same object.

    `strides` count elements, and are None until a layout is chosen. `name` is the captured value
    whose elements this holds in row-major order. `space` is set only once a kernel is tiled,
    and so is `tied`: the buffer is both an input and an output, and may start at any address.
    """

    shape: Shape
    dtype: DType
    strides: Shape | None = None
    name: str | None = None
    space: Space | None = None
    tied: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def volume(self) -> Index:
        return product(self.shape)

    @property
    def typical_bytes(self) -> int:
        """Of its elements, at the hinted sizes."""
        return self.volume.hint * self.dtype.bytes

    @cached_property
    def layout(self) -> Shape:
        """The strides, row-major if none are chosen."""
        return dense_strides(self.shape) if self.strides is None else self.strides

    @cached_property
    def order(self) -> list[int]:
        """The dims, slowest first."""
        return sorted(range(self.rank), key=lambda dim: -self.layout[dim].hint)

    @cached_property
    def span(self) -> Index:
        """How many elements lie from the first to the last, if there is any element."""
        return self.address([extent - 1 for extent in self.shape]) + 1

    def address(self, indices: Iterable[Index]) -> Index:
        return dot(indices, self.layout)


def dense_strides(shape: Sequence[Index], order: Sequence[int] | None = None) -> Shape:
    """The strides that store `shape` without gaps, with the dims of `order` slowest first."""
    strides, step = [ONE] * len(shape), ONE
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


@dataclass(frozen=True)
class Access:
    """The element of `tensor` at `indices`.

    Where one of `guards` is negative the indices may be outside the tensor: reading there is
    harmless and gives an arbitrary value. The dims in `lookups` have data added to their index.
    """

    tensor: Tensor
    indices: tuple[Index, ...]
    guards: tuple[Index, ...] = ()
    lookups: tuple[int, ...] = ()

    @cached_property
    def address(self) -> Index:
        return self.tensor.address(self.indices)

    @cached_property
    def axes(self) -> frozenset[int]:
        return frozenset[int]().union(*(index.axes for index in self.indices))

    def map_indices(self, change: Callable[[Index], Index]) -> Access:
        indices, guards = tuple(map(change, self.indices)), conditions(map(change, self.guards))
        return replace(self, indices=indices, guards=guards)
