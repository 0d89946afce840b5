"""Times calls against each other on a noisy machine."""

import ctypes
import time
from collections.abc import Callable, Mapping

Call = Callable[[], object]


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(
    calls: Mapping[str, Call], rounds: int = 7, repeats: int = 6, before: Call = tuple
) -> dict[str, float]:
    """Each call's lower-quartile seconds. They take turns, so that noise falls on all alike.

    `before` precedes each turn.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            before()
            call()
            times[name] += [seconds(call) for _ in range(repeats)]
    return {name: sorted(each)[len(each) // 4] for name, each in times.items()}


def keep_freed_memory() -> None:
    """Stop glibc from returning memory, so that page faults count against no contender."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)
