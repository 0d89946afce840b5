"""What an executor reports of one launch, for the profiler."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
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
    events: Sequence[Event] = ()
