"""Zeros that take no room: neither in a file nor, until they are written, in memory."""

import mmap
from dataclasses import dataclass

import numpy as np

from npucc.runtime.memory import aligned_bytes, libc

_LEAST_MAPPED_BYTES = 16 << 10  # a mapping takes whole pages, and a process has only so many


@dataclass(frozen=True)
class Zeros:
    nbytes: int


Contents = np.ndarray | Zeros
"""Flat bytes."""


def compacted(data: np.ndarray) -> Contents:
    return data if data[: mmap.PAGESIZE].any() or np.count_nonzero(data) else Zeros(data.nbytes)


def expanded(contents: Contents) -> np.ndarray:
    return zeros(contents.nbytes) if isinstance(contents, Zeros) else contents


def zeros(nbytes: int) -> np.ndarray:
    """Aligned bytes, of which a page becomes resident only when it is written."""
    if nbytes >= _LEAST_MAPPED_BYTES:
        return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)
    (data := aligned_bytes(nbytes)).fill(0)
    return data


def clear(data: np.ndarray) -> None:
    """Make an array from `zeros` as it was at first, and give its pages back."""
    is_mapped = data.nbytes >= _LEAST_MAPPED_BYTES
    if not is_mapped or libc.madvise(data.ctypes.data, data.nbytes, mmap.MADV_DONTNEED):
        data.fill(0)  # locked pages cannot be given back


def copy_over_zeros(destination: np.ndarray, source: Contents) -> None:
    """Leaves the pages untouched that would stay zero, such as the free slots of a cache."""
    if isinstance(source, Zeros):
        return
    whole = source.nbytes - source.nbytes % mmap.PAGESIZE
    pages = source[:whole].reshape(-1, mmap.PAGESIZE)
    is_used = pages.max(axis=1, initial=0) > 0
    edges = np.flatnonzero(np.diff(is_used, prepend=False, append=False)) * mmap.PAGESIZE
    for start, stop in (*edges.reshape(-1, 2), (whole, source.nbytes)):
        destination[start:stop] = source[start:stop]
