"""Keeps signal handlers, such as Ctrl-C's, from running in the middle of a call's writes."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back every handler that is written in Python until the block ends."""
    if threading.current_thread() is not threading.main_thread():  # which alone runs them
        yield
        return
    handlers: dict[int, Any] = {n: signal.getsignal(n) for n in range(1, signal.NSIG)}
    held: dict[int, FrameType | None] = {}
    is_holding = False  # until all are swapped, and once they are being put back

    def stand_in(number: int, frame: FrameType | None) -> None:
        if is_holding:
            held.setdefault(number, frame)
        else:
            handlers[number](number, frame)

    # A stack runs all its callbacks, even if a handler raises among them.
    with ExitStack() as replays, ExitStack() as swapped:
        for number, handler in handlers.items():
            if callable(handler):
                swapped.callback(signal.signal, number, handler)
                signal.signal(number, stand_in)
        try:
            is_holding = True
            yield
        finally:
            is_holding = False
            for number, frame in reversed(held.items()):
                replays.callback(handlers[number], number, frame)
