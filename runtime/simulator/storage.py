"""Simulated memory, which knows for each element whether it is defined and who wrote it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from npucc.dialects.ascend.chip import BLOCK, FRACTAL, MemorySpace

ELEMENTS: dict[str, np.dtype] = {
    "i1": np.dtype(np.bool_),
    "i8": np.dtype(np.int8),
    "ui8": np.dtype(np.uint8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
}

JUNK = 0xA5
"""The byte that on-chip memory starts out holding."""


class Fault(Exception):
    """Something undefined on the chip. The interpreter adds where it happened."""


@dataclass(eq=False)
class Storage:
    """One buffer.

    `marks` has an entry for each element. On chip it says whether the element is defined; in global
    memory it says who has used it, as races.py lays down.
    """

    space: MemorySpace
    data: np.ndarray
    marks: np.ndarray
    is_workspace: bool = False
    _views: dict[Any, "MemRef"] = field(default_factory=dict)

    @staticmethod
    def on_chip(space: MemorySpace, length: int, dtype: np.dtype) -> "Storage":
        junk = np.full(length * dtype.itemsize, JUNK if dtype != np.bool_ else 1, np.uint8)
        return Storage(space, junk.view(dtype), np.zeros(length, np.bool_))

    @staticmethod
    def over(memory: np.ndarray, dtype: np.dtype, is_workspace: bool = False) -> "Storage":
        data = memory.view(dtype)
        return Storage(MemorySpace.GLOBAL, data, np.zeros(data.size, np.uint16), is_workspace)

    def view(
        self, dtype: np.dtype, offset: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> "MemRef":
        if self.space is MemorySpace.GLOBAL:
            return MemRef(self, dtype, offset, sizes, strides)
        key = dtype, offset, sizes, strides
        if key not in self._views:
            self._views[key] = MemRef(self, dtype, offset, sizes, strides)
        return self._views[key]

    def whole(self) -> "MemRef":
        return self.view(self.data.dtype, 0, (self.data.size,), (1,))


class MemRef:
    """A strided part of a buffer. Making one is harmless; `access` faults if it is illegal."""

    __slots__ = "storage", "dtype", "offset", "sizes", "strides", "_arrays", "_aligned"

    def __init__(
        self,
        storage: Storage,
        dtype: np.dtype,
        offset: int,
        sizes: Sequence[int],
        strides: Sequence[int],
    ) -> None:
        self.storage, self.dtype = storage, dtype
        self.offset, self.sizes, self.strides = offset, sizes, strides
        self._arrays: tuple[np.ndarray, np.ndarray] | None = None
        self._aligned = False

    def access(self) -> tuple[np.ndarray, np.ndarray]:
        """Its elements and their marks."""
        if self._arrays is None:
            self._check_bounds()
            storage = self.storage
            self._arrays = (
                self._window(storage.data, self.dtype),
                self._window(storage.marks, storage.marks.dtype),
            )
        return self._arrays

    def rows(self, or_column: bool = False, padding: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """As `access`, for a unit that needs contiguous rows which start on a block on chip.

        The vector unit also takes a column whose elements are adjacent.
        """
        if not self._aligned:
            if or_column and self.sizes[-1] == 1 and self.strides[-2:-1] == (1,):
                self._check_alignment(self.offset, self.sizes[:-1], self.strides[:-1])
            else:
                self._check_alignment(self.offset - padding, self.sizes, self.strides)
                self._aligned = not padding
        return self.access()

    def corner(self, rows: int, columns: int) -> "MemRef":
        """The first rows and columns of a part of a tile in L1 or L0C, which starts a fractal."""
        width = BLOCK // self.dtype.itemsize if self.storage.space is MemorySpace.L1 else FRACTAL
        pitch = self.strides[0]
        if self.offset % width:
            raise Fault(f"misaligned: {self} starts inside a fractal")
        room = self.sizes[0], min(-(-self.sizes[1] // width) * width, pitch - self.offset % pitch)
        if rows > room[0] or columns > room[1]:
            raise Fault(f"out of bounds: {self} holds no {rows}x{columns} matrix")
        return self.storage.view(self.dtype, self.offset, (rows, columns), self.strides)

    def _window(self, flat: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if 0 in self.sizes:
            return np.empty(self.sizes, dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.sizes, dtype, flat, self.offset * dtype.itemsize, strides)

    def _check_bounds(self) -> None:
        if 0 in self.sizes:
            return
        length = self.storage.data.size
        last = self.offset + sum((n - 1) * step for n, step in zip(self.sizes, self.strides))
        if min(self.offset, *self.sizes, *self.strides) < 0 or last >= length:
            raise Fault(
                f"out of bounds: {self} reaches elements {self.offset} to {last} of {length}"
            )

    def _check_alignment(self, start: int, sizes: Sequence[int], strides: Sequence[int]) -> None:
        if sizes[-1] > 1 and strides[-1] != 1:
            raise Fault(f"misaligned: the rows of {self} are not contiguous")
        if self.storage.space is MemorySpace.GLOBAL:
            return
        per_block = 8 * BLOCK if self.dtype == np.bool_ else BLOCK // self.dtype.itemsize
        steps = [step for size, step in zip(sizes[:-1], strides) if size > 1]
        if any(distance % per_block for distance in (start, *steps)):
            raise Fault(f"misaligned: a row of {self} starts inside a {BLOCK}-byte block")

    def __str__(self) -> str:
        place = f"offset {self.offset}, sizes {list(self.sizes)}, strides {list(self.strides)}"
        return f'the "{self.storage.space}" view ({place})'
