"""Keeps Python's collector from walking torch's millions of objects again and again.

A compile makes many objects that live until its end, and few cycles. At the usual threshold, they
set off full collections, which take 0.3 s or more each: a quarter of a long compile.
"""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    usual = gc.get_threshold()
    with contextlib.ExitStack() as stack:
        if 0 < usual[0] < _OBJECTS_BETWEEN_COLLECTIONS:  # else someone has already chosen
            stack.callback(gc.set_threshold, *usual)
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *usual[1:])
        yield
