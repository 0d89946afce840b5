"""Where a program's time and memory traffic go, launch by launch."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from npucc import progress
from npucc.method import Method
from npucc.program import Program
from npucc.runtime.measurements import Estimator, Measurement
from npucc.runtime.plan import PlannedLaunch
from npucc.tools.call_memory import CallMemory
from npucc.tools.inspection import op_names, op_summary
from npucc.tools.tables import byte_count, table

_SECONDS = 0.5
_FEWEST_RUNS, _MOST_RUNS = 3, 51


@dataclass(frozen=True)
class ProfiledLaunch:
    name: str
    launch: PlannedLaunch
    measurement: Measurement
    least_bytes: int
    """What it needs of its operands read once, and its results written once."""
    runs: int = 1
    """How often a loop ran it. The other figures are totals."""

    @property
    def moved_bytes(self) -> int:
        return self.measurement.bytes_read + self.measurement.bytes_written


@dataclass(frozen=True)
class Profile:
    target: str
    launches: Sequence[ProfiledLaunch]

    @property
    def microseconds(self) -> float:
        return sum(each.measurement.microseconds for each in self.launches)

    @property
    def estimated(self) -> bool:
        return any(each.measurement.estimated for each in self.launches)

    @property
    def roofline(self) -> float | None:
        """The sum of the launches' own, if the target has a model of its limits."""
        known = [x for each in self.launches if (x := each.measurement.roofline) is not None]
        return sum(known) if known else None

    def __str__(self) -> str:
        def roofline(of: Profile | Measurement, form: str) -> list[str]:
            return [] if of.roofline is None else [form.format(of.roofline)]

        loops = any(each.runs > 1 for each in self.launches)
        numeric = [
            *["runs"] * loops,
            "us",
            *roofline(self, "roofline"),
            "share",
            "moved",
            "of least",
        ]
        rows = [
            [
                each.name,
                *[str(each.runs)] * loops,
                f"{each.measurement.microseconds:.1f}",
                *roofline(each.measurement, "{:.1f}"),
                f"{each.measurement.microseconds / (self.microseconds or 1):.1%}",
                byte_count(each.moved_bytes),
                f"{each.moved_bytes / each.least_bytes:.2f}x" if each.least_bytes else "",
                each.measurement.limit,
                op_summary(each.launch),
            ]
            for each in self.launches
        ]
        source = "estimated by the simulator" if self.estimated else "measured"
        count = sum(each.runs for each in self.launches)
        total = f"{self.microseconds:.1f} us in {count} launches on {self.target}, {source}"
        lines = table(["kernel", *numeric, "limit", "ops"], rows, numeric=numeric), total
        return "\n".join([*lines, *roofline(self, "{:.1f} us if each ran at its roofline")])

    def as_json(self) -> dict[str, Any]:
        kernels = [
            {
                "name": each.name,
                "ops": op_names(each.launch),
                "runs": each.runs,
                "microseconds": float(each.measurement.microseconds),
                "bytes_read": int(each.measurement.bytes_read),
                "bytes_written": int(each.measurement.bytes_written),
                "least_bytes": each.least_bytes,
                "roofline_microseconds": each.measurement.roofline,
                "multiply_adds": each.measurement.multiply_adds,
                "limit": each.measurement.limit,
            }
            for each in self.launches
        ]
        totals = {
            "microseconds": float(self.microseconds),
            "roofline_microseconds": self.roofline,
            "estimated": self.estimated,
        }
        return {"target": self.target, **totals, "kernels": kernels}

    def as_trace(self) -> dict[str, Any]:
        """Chrome's trace format, which Perfetto opens: a process per core, a thread per pipe."""
        events: list[dict[str, Any]] = []
        cores: dict[str, dict[str, int]] = {}

        def track(core: str, pipe: str) -> dict[str, int]:
            if core not in cores:
                cores[core] = {"pid": len(cores) + 1}
                events.append(_name_event("process_name", core, cores[core]))
            if (core, pipe) not in pipes:
                pipes[core, pipe] = {**cores[core], "tid": len(pipes) + 1}
                events.append(_name_event("thread_name", pipe, pipes[core, pipe]))
            return pipes[core, pipe]

        pipes: dict[tuple[str, str], dict[str, int]] = {}
        clock = 0.0
        for each in self.launches:
            microseconds = float(each.measurement.microseconds)
            whole = _span(each.name, clock, microseconds, track(self.target, "launches"))
            events.append({**whole, "args": {"ops": op_names(each.launch)}})
            for event in each.measurement.events:
                where = track(event.core, event.pipe)
                events.append(_span(event.name, clock + event.start, event.duration, where))
            clock += microseconds
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def _name_event(kind: str, name: str, track: Mapping[str, int]) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "args": {"name": name}, **track}


def _span(name: str, start: float, duration: float, track: Mapping[str, int]) -> dict[str, Any]:
    return {"ph": "X", "name": name, "ts": float(start), "dur": float(duration), **track}


@progress.working("profiling")
def profile(
    program: Program | Method,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Profile:
    """Measure each launch in its place in the graph: the median over runs, or an estimate.

    The launches are those of the plan that these arguments' sizes take, and of the branches that
    their values take.
    """
    memory = CallMemory(program, args, kwargs or {})
    plan, layout, launches = memory.plan, memory.layout, []
    measure = _estimates if isinstance(memory.executor, Estimator) else _medians
    measured = defaultdict(list)
    for number, measurement in measure(memory):
        measured[number].append(measurement)
    for number, runs in sorted(measured.items()):
        kernel = plan.kernels[(launch := plan.launches[number]).kernel]
        least = kernel.least_traffic(
            [layout.nbytes[each] for each in launch.buffers], layout.values
        )
        total = sum(least) * len(runs)
        launches.append(ProfiledLaunch(kernel.name, launch, _total(runs), total, len(runs)))
    return Profile(plan.target, launches)


def _total(runs: Sequence[Measurement]) -> Measurement:
    """With the events of the first."""
    names = ["microseconds", "bytes_read", "bytes_written", "multiply_adds"]
    names += [] if runs[0].roofline is None else ["roofline"]
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in runs) for name in names}
    return replace(runs[0], **sums)


def _estimates(memory: CallMemory) -> Iterator[tuple[int, Measurement]]:
    """Only the launches before the last decision need to be run."""
    assert isinstance(memory.executor, Estimator)
    estimate = memory.executor.estimator(memory.layout)
    decided = max((control.end for control in memory.plan.controls), default=0)
    for number in memory.launches("profiling"):
        if number < decided:
            memory.run(number)
        yield number, estimate(memory.plan.launches[number])


def _medians(memory: CallMemory) -> Iterator[tuple[int, Measurement]]:
    numbers: list[int] = []

    def run() -> list[Measurement]:
        memory.rewind()
        numbers.clear()
        sizes, measure, found = memory.layout.sizes, memory.executor.measure, []
        for number in memory.launches("profiling"):
            launch = memory.plan.launches[number]
            numbers.append(number)
            found.append(measure(launch.kernel, memory.buffers(launch), sizes))
        return found

    runs = [run()]
    if not any(measurement.estimated for measurement in runs[0]):
        deadline = time.monotonic() + _SECONDS
        while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.monotonic() < deadline):
            runs.append(run())
    by_time = (sorted(samples, key=lambda each: each.microseconds) for samples in zip(*runs))
    return zip(numbers, (samples[len(samples) // 2] for samples in by_time))
