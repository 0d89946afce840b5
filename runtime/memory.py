"""Raw host memory, and a pool that spares large buffers their page faults."""

import ctypes
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from npucc.runtime.plan import ALIGNMENT

POOLED_BYTES = range(256 << 10, (1 << 30) + 1)
"""malloc reuses smaller blocks by itself, and larger ones are too much to hold on to."""

_SPARE_BYTES = 32 << 20
_MOST_SIZES = 64
_MOST_BLOCKS_OF_A_SIZE = 64
_HUGE_PAGE = 2 << 20

View = TypeVar("View")

libc = ctypes.CDLL(None)
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def aligned_bytes(nbytes: int) -> np.ndarray:
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]


def aligned_copy(data: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(data.nbytes)
    copy[:] = data
    return copy


def bytes_at(address: int, nbytes: int, owner: object = None) -> np.ndarray:
    """View memory that the caller, or else `owner`, keeps alive."""
    if not nbytes:
        return aligned_bytes(0)
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


class Block(ABC):
    """Memory that is lent as an array or tensor, and knows when the borrower has let go."""

    address: int

    @abstractmethod
    def __init__(self, nbytes: int) -> None: ...

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether nothing but this block can reach the memory."""

    def is_ready(self) -> bool:
        """Whether it is idle, and the last borrower left it as it was made."""
        return self.is_idle()


class ArrayBlock(Block):
    """Every NumPy view of `owner`, however indirect, holds a reference to it."""

    def __init__(self, nbytes: int) -> None:
        self.owner = np.empty(nbytes + ALIGNMENT, np.uint8)
        self.offset = -self.owner.ctypes.data % ALIGNMENT
        self.address = self.owner.ctypes.data + self.offset
        self._own_references = sys.getrefcount(self.owner)

    def is_idle(self) -> bool:
        return sys.getrefcount(self.owner) == self._own_references


_blocks: dict[tuple[type[Block], int], list[Block]] = {}


def borrow(kind: type[Block], nbytes: int, view: Callable[[Any], View]) -> View:
    """Return `view(block)` for a block that nobody holds. The view must keep the block busy.

    The blocks of this size leave the pool meanwhile, so threads need no lock. At worst a block is
    forgotten, and then it is freed with its last view.
    """
    key = kind, nbytes
    blocks = _blocks.pop(key, [])
    for block in blocks:
        if block.is_ready():
            break
    else:
        blocks = [busy for busy in blocks if not busy.is_idle()][: _MOST_BLOCKS_OF_A_SIZE - 1]
        release_idle(keep=_SPARE_BYTES)
        block = _fresh(kind, nbytes)
        blocks.insert(0, block)
    result = view(block)
    _blocks[key] = blocks
    return result


def release_idle(keep: int = 0) -> None:
    """Free the blocks that nobody holds, but for `keep` bytes of the most recently used."""
    survivors: dict[tuple[type[Block], int], list[Block]] = {}
    for key in reversed(list(_blocks)):
        kept = []
        for block in _blocks.pop(key, []):
            idle = block.is_idle()
            keep -= key[1] * idle
            if not idle or keep >= 0:
                kept.append(block)
        if kept and len(survivors) < _MOST_SIZES:
            survivors[key] = kept
    _blocks.update(reversed(survivors.items()))


def _fresh(kind: type[Block], nbytes: int) -> Block:
    block = kind(nbytes)
    skipped = -block.address % _HUGE_PAGE
    if nbytes >= skipped + _HUGE_PAGE:
        libc.madvise(block.address + skipped, nbytes - skipped, mmap.MADV_HUGEPAGE)
    return block
