"""What an executor reports of one launch, for the profiler."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from npucc.runtime.plan import Layout, PlannedLaunch


@dataclass(frozen=True)
class BusySpan:
    """A span of work on one pipe of one core, in microseconds from the start of its launch."""

    core: str
    pipe: str
    name: str
    start: float
    duration: float


@dataclass(frozen=True)
class Measurement:
    """One profiled launch. `limit` names the pipe that bounds its time."""

    microseconds: float
    bytes_read: int
    bytes_written: int
    limit: str
    estimated: bool
    events: Iterable[BusySpan] = ()
    roofline: float | None = None
    """The microseconds that its least traffic, or else its multiply-adds, take at the peak rate."""
    multiply_adds: int = 0


@runtime_checkable
class Estimator(Protocol):
    """An executor that can say what a call costs without making it."""

    def estimator(self, layout: Layout) -> Callable[[PlannedLaunch], Measurement]:
        """For one call, whose launches it must be given in their order."""
