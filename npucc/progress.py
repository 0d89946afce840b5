"""One line on standard error that says how far long work has come, if that is a terminal.

A thread draws it, since a step such as torch's tracing may take long and report nothing.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")

_QUIET_SECONDS = 1.0  # shorter work shows nothing
_SECONDS_BETWEEN_DRAWS = 0.2
_BAR_WIDTH = 20
_ERASE = "\x1b[K"


@dataclass(eq=False)
class Activity:
    name: str
    total: int = 0
    done: int = 0

    def __str__(self) -> str:
        if not self.total:
            return self.name
        bar = "#" * (_BAR_WIDTH * self.done // self.total)
        return f"{self.name} [{bar:{_BAR_WIDTH}}] {self.done}/{self.total}"


_activities: list[Activity] = []
"""Those of all threads. The line shows the latest."""
_streams: dict[int, Activity] = {}
"""For each that has a line, by its id: the activity whose thread draws that."""

os.register_at_fork(after_in_child=_activities.clear)
os.register_at_fork(after_in_child=_streams.clear)


@contextlib.contextmanager
def working(name: str, total: int = 0) -> Iterator[Activity]:
    """Activities nest, and the time counts from the start of the outermost."""
    activity = Activity(name, total)
    with contextlib.ExitStack() as stack:
        _activities.append(activity)
        stack.callback(_forget, activity)
        if _has_a_terminal() and _streams.setdefault(id(sys.stderr), activity) is activity:
            stack.callback(_streams.pop, id(sys.stderr), None)
            ended = threading.Event()
            drawer = threading.Thread(target=_draw, args=(ended,), daemon=True)
            with contextlib.suppress(RuntimeError):  # the system may have no thread to give
                drawer.start()
                stack.callback(drawer.join)
                stack.callback(ended.set)
        yield activity


def counted(items: Sequence[Item], name: str) -> Iterator[Item]:
    """Inside `working`. Each item counts once the next is asked for."""
    _activities.append(activity := Activity(name, len(items)))
    try:
        for activity.done, item in enumerate(items):
            yield item
    finally:
        _forget(activity)


def _forget(activity: Activity) -> None:
    with contextlib.suppress(ValueError):  # after a fork
        _activities.remove(activity)


def _has_a_terminal() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # it is absent, or closed
        return False


def _draw(ended: threading.Event) -> None:
    """The cursor waits at the start of the line, so a warning is written over it."""
    start, stream = time.monotonic(), sys.stderr
    if ended.wait(_QUIET_SECONDS):
        return
    with contextlib.suppress(OSError, ValueError):  # the terminal has gone
        while True:
            width = os.get_terminal_size(stream.fileno()).columns or 80
            for activity in _activities[-1:]:
                line = f"npucc, {time.monotonic() - start:.0f} s: {activity}"[: width - 1]
                print(f"{line}{_ERASE}", end="\r", file=stream, flush=True)
            if ended.wait(_SECONDS_BETWEEN_DRAWS):
                break
        print(_ERASE, end="", file=stream, flush=True)
