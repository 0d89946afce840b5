"""Runs many cases in a process of their own, so that a crash or a hang is only a failure."""

import faulthandler
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from fuzz.drawing import draw_case
from fuzz.running import failure
from fuzz.shrinking import shrink

_MOST_SECONDS = 180
_CRASH = "the process crashed or hung"


class Campaign:
    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__, "torch._dynamo", "npucc.backend"])
        self._pool = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._pool is not None:
            self._pool.shutdown()

    def failure(self, case):
        return self._isolated(failure, case)

    def report(self, seed, simulator=False, shrinks=True, focus=None):
        """The shortest program that fails as this seed's does; None if that passes."""
        case = self._isolated(draw_case, seed, simulator, focus)
        if case == _CRASH or not (first := self.failure(case)):
            return None  # drawing runs only eager, so a crash there is not ours
        if shrinks:
            case = shrink(case, lambda smaller: (self.failure(smaller) or "")[:4] == first[:4])
        return f"seed {seed}: {self.failure(case) if shrinks else first}\n{case.source}\n{case!r}"

    def _isolated(self, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, self._context, _collect_rarely)
        try:
            return self._pool.submit(_limited, function, *arguments).result()
        except BrokenProcessPool:
            self._pool = None
            return _CRASH


def _collect_rarely():
    """Walking torch's own objects would take a sixth of the time."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def _limited(function, *arguments):
    faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()
