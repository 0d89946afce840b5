"""Which of a program's bytes are in L2, as launch follows launch."""

from collections.abc import Iterator
from typing import NamedTuple

from npucc.runtime.plan import Layout, Plan, PlannedLaunch

_ARENA, _WORKSPACES = -1, -2


class Argument(NamedTuple):
    """A buffer as a launch finds it."""

    needed: int
    """The bytes of it that the launch cannot do without."""
    cached: float = 0
    """The share of them that is in L2."""


class _Span(NamedTuple):
    allocation: int
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def overlap(self, other: "_Span") -> int:
        return max(0, min(self.stop, other.stop) - max(self.start, other.start))


class Cache:
    """Starts empty, and keeps the buffers that were touched last, by their addresses."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: dict[_Span, int] = {}

    def launch(self, plan: Plan, layout: Layout, launch: PlannedLaunch) -> tuple[Argument, ...]:
        """Its buffers and then its workspaces. If they do not all fit, it leaves nothing of use."""
        spans = list(_spans(plan, layout, launch))
        found = tuple(
            Argument(span.nbytes, sum(map(span.overlap, self._meeting(span))) / (span.nbytes or 1))
            for span in spans
        )
        for span in spans:
            self._touch(span)
        if sum(span.nbytes for span in spans) > self._capacity:
            self._held.clear()
        excess = sum(self._held.values()) - self._capacity
        while excess > 0:
            excess -= self._held.pop(next(iter(self._held)))
        return found

    def _meeting(self, span: _Span) -> list[_Span]:
        return [x for x in self._held if x.allocation == span.allocation and x.overlap(span)]

    def _touch(self, span: _Span) -> None:
        for old in self._meeting(span):
            del self._held[old]
            ends = old._replace(stop=span.start), old._replace(start=span.stop)
            self._held |= {end: end.nbytes for end in ends if end.nbytes > 0}
        self._held[span] = span.nbytes


def _spans(plan: Plan, layout: Layout, launch: PlannedLaunch) -> Iterator[_Span]:
    kernel = plan.kernels[launch.kernel]
    bounds = iter(layout.values.each(kernel.reads))
    for buffer in launch.buffers:
        whole, start = layout.nbytes[buffer], layout.offsets.get(buffer, 0)
        allocation = _ARENA if buffer in layout.offsets else buffer
        yield _Span(allocation, start, start + min(whole, next(bounds, whole)))
    start = 0
    for nbytes in kernel.properties.get("workspaces", ()):
        yield _Span(_WORKSPACES, start, start + nbytes)
        start += nbytes
