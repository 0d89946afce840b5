"""Progress, as the commands show it."""

import sys
from collections.abc import Iterator, Sequence

from npucc.compiler.progress import Item

_BAR_WIDTH = 30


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
