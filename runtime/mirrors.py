"""Lets a device keep a program's buffers between calls, and moves them only when they must."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class DeviceMemory(NamedTuple):
    address: int
    upload: Callable[[np.ndarray], None]
    download: Callable[[np.ndarray], None]


class Mirror:
    """Knows whether the host or a device has a block's newest bytes. Its owner takes the turns."""

    def __init__(self, block: np.ndarray) -> None:
        self._block = block
        self.memory: DeviceMemory | None = None
        """The first executor that wants to keep the block sets this."""
        self.is_exposed = False
        """Whether the host may use the block without notice, so each call moves it both ways."""
        self._host_is_stale, self._device_is_stale = False, True
        if block.nbytes:
            _mirrors[block.ctypes.data, block.nbytes] = self

    def to_host(self) -> None:
        if self.memory and self._host_is_stale:
            self.memory.download(self._block)
            self._host_is_stale = False

    def to_device(self) -> None:
        if self.memory and (self._device_is_stale or self.is_exposed):
            self.memory.upload(self._block)
            self._device_is_stale = False

    def written_on_host(self) -> None:
        self._host_is_stale, self._device_is_stale = False, True

    def written_on_device(self) -> None:
        self._host_is_stale = True
        if self.is_exposed:
            self.to_host()


_mirrors: weakref.WeakValueDictionary[tuple[int, int], Mirror] = weakref.WeakValueDictionary()


def mirror_of(argument: np.ndarray) -> Mirror | None:
    """The mirror of the block that an executor was given, if it is one."""
    return _mirrors.get((argument.ctypes.data, argument.nbytes))
