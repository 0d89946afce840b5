"""Streams and events. Each op has finished when it returns, so nothing ever has to wait."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from npucc.npu.memory import DEVICE
from npucc.npu.module.devices import DeviceLike, set_device
from npucc.torch_internals.device_guard import DEVICE_TYPE

__all__ = [
    "Event",
    "Stream",
    "current_stream",
    "default_stream",
    "is_current_stream_capturing",
    "set_stream",
    "stream",
]


class Event(torch.Event):
    """A moment on the host's clock."""

    _seconds: float | None = None

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        return super().__new__(cls, DEVICE, enable_timing=enable_timing, blocking=blocking)

    def record(self, stream: torch.Stream | None = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("both events must be recorded first")
        return 1000 * (end_event._seconds - self._seconds)

    def query(self) -> bool:
        return True

    def wait(self, stream: torch.Stream | None = None) -> None:
        """What was recorded has already happened."""

    def synchronize(self) -> None:
        self.wait()


class Stream(torch.Stream):
    _ids = itertools.count()

    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> "Stream":
        set_device(device)
        construct: Any = super().__new__
        return construct(cls, next(cls._ids), DEVICE.index, DEVICE_TYPE)

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def __enter__(self) -> "Stream":
        _thread.streams.append(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _thread.streams.pop()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.streams: list[torch.Stream] = [_DEFAULT]


_DEFAULT = Stream()
_thread = _Thread()


def default_stream(device: DeviceLike = None) -> torch.Stream:
    set_device(device)
    return _DEFAULT


def current_stream(device: DeviceLike = None) -> torch.Stream:
    set_device(device)
    return _thread.streams[-1]


def set_stream(stream: torch.Stream | None) -> None:
    _thread.streams[-1] = stream or current_stream()


@contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    previous = current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(previous)


def is_current_stream_capturing() -> bool:
    return False
