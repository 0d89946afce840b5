"""Raw host memory, and a pool that spares large buffers their page faults."""

import ctypes
import mmap
import sys
from abc import ABC, abstractmethod
from collections import deque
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


_Key = tuple[type[Block], int]
_blocks: dict[_Key, list[Block]] = {}
_given_up: deque[_Key] = deque(maxlen=_MOST_SIZES)
"""The sizes of which blocks were lately freed or forgotten, to make room."""
_most_lent = 0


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
        blocks = [busy for busy in blocks if not busy.is_idle()]
        _make_room(key, len(blocks) + 1)
        del blocks[_MOST_BLOCKS_OF_A_SIZE - 1 :]
        block = _fresh(kind, nbytes)
        blocks.insert(0, block)
    result = view(block)
    _blocks[key] = blocks
    return result


def release_idle() -> None:
    """Free the blocks that nobody holds."""
    global _most_lent
    _trim(keep=0)
    _given_up.clear()
    _most_lent = 0


def _make_room(key: _Key, count: int) -> None:
    """A size that comes back shows a cycle, as of the forward and backward passes of training.

    Each part of that would free what the next one needs, so more is then kept.
    """
    global _most_lent
    is_cycle = key in _given_up or count > _MOST_BLOCKS_OF_A_SIZE
    lent = _trim(keep=max(_SPARE_BYTES, 2 * _most_lent * is_cycle))
    _most_lent = max(_most_lent, lent + key[1] * count)


def _trim(keep: int) -> int:
    """Free idle blocks, but for `keep` bytes of the most recently used. Returns the bytes lent."""
    survivors: dict[_Key, list[Block]] = {}
    lent = 0
    for key in reversed(list(_blocks)):
        kept = []
        for block in _blocks.pop(key, []):
            idle = block.is_idle()
            keep, lent = keep - key[1] * idle, lent + key[1] * (not idle)
            if not idle or keep >= 0:
                kept.append(block)
            elif key not in _given_up:
                _given_up.append(key)
        if kept and len(survivors) < _MOST_SIZES:
            survivors[key] = kept
    _blocks.update(reversed(survivors.items()))
    return lent


def _fresh(kind: type[Block], nbytes: int) -> Block:
    block = kind(nbytes)
    skipped = -block.address % _HUGE_PAGE
    if nbytes >= skipped + _HUGE_PAGE:
        libc.madvise(block.address + skipped, nbytes - skipped, mmap.MADV_HUGEPAGE)
    return block
