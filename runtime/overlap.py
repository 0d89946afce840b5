"""Whether elements of strided arrays lie at the same address."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

_MOST_WORK = 10_000  # the exact answer can take exponential time


class Elements(NamedTuple):
    """How an array lies from its first element on. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


def may_repeat(shape: Sequence[int], strides: Sequence[int], width: int = 1) -> bool:
    """Whether two elements may share an address. One takes up `width` units of a stride."""
    reach = width
    for step, extent in sorted(zip(map(abs, strides), shape)):
        if extent > 1 and step < reach:
            return True
        reach += step * max(extent - 1, 0)
    return False


@functools.lru_cache(maxsize=1024)
def may_share(first: Elements, second: Elements, distance: int) -> bool:
    """Whether two arrays have a byte in common, if the second starts so many bytes later."""
    origin = np.empty(1, np.uint8)

    def unread(elements: Elements, start: int) -> np.ndarray:
        """Only the addresses of this array are looked at."""
        shape, strides, itemsize = elements
        steps = (start, *(stride * itemsize for stride in strides), 1)
        return as_strided(origin, (2, *shape, itemsize), steps)[1]

    return np.may_share_memory(unread(first, 0), unread(second, distance), _MOST_WORK)  # type: ignore[arg-type]
