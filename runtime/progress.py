"""How long work reports its progress."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")

_BAR_WIDTH = 30


class Progress(Protocol):
    def __call__(self, items: Sequence[Item], activity: str) -> Iterable[Item]: ...


def silently(items: Sequence[Item], activity: str) -> Iterable[Item]:
    return items


def with_bar(items: Sequence[Item], activity: str) -> Iterator[Item]:
    """Draw a bar on standard error if that is a terminal, and erase it at the end."""
    if not sys.stderr.isatty():
        yield from items
        return
    try:
        for done, item in enumerate(items):
            bar = "#" * (_BAR_WIDTH * done // len(items))
            line = f"\r{activity} [{bar:{_BAR_WIDTH}}] {done}/{len(items)}"
            print(line, end="", file=sys.stderr, flush=True)
            yield item
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
