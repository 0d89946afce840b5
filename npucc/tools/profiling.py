"""Where a program's time and memory traffic go, launch by launch."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from npucc.program import Program
from npucc.runtime.measurements import Measurement
from npucc.runtime.plan import Launch
from npucc.runtime.progress import Progress, silently
from npucc.tools.call_memory import CallMemory
from npucc.tools.inspection import op_names, op_summary
from npucc.tools.tables import byte_count, table

_SECONDS = 0.5
_FEWEST_RUNS, _MOST_RUNS = 3, 51


@dataclass(frozen=True)
class ProfiledLaunch:
    name: str
    launch: Launch
    measurement: Measurement
    least_bytes: int
    """What it needs of its operands read once, and its results written once."""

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

    def __str__(self) -> str:
        header = ["kernel", "us", "share", "moved", "of least", "limit", "ops"]
        rows = [
            [
                each.name,
                f"{each.measurement.microseconds:.1f}",
                f"{each.measurement.microseconds / (self.microseconds or 1):.1%}",
                byte_count(each.moved_bytes),
                f"{each.moved_bytes / each.least_bytes:.2f}x" if each.least_bytes else "",
                each.measurement.limit,
                op_summary(each.launch),
            ]
            for each in self.launches
        ]
        source = "estimated by the simulator" if self.estimated else "measured"
        total = f"{self.microseconds:.1f} us in {len(rows)} launches on {self.target}, {source}"
        return f"{table(header, rows, numeric=header[1:5])}\n{total}"

    def as_json(self) -> dict[str, Any]:
        kernels = [
            {
                "name": each.name,
                "ops": op_names(each.launch),
                "microseconds": float(each.measurement.microseconds),
                "bytes_read": int(each.measurement.bytes_read),
                "bytes_written": int(each.measurement.bytes_written),
                "least_bytes": each.least_bytes,
                "limit": each.measurement.limit,
            }
            for each in self.launches
        ]
        totals = {"microseconds": float(self.microseconds), "estimated": self.estimated}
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


def profile(
    program: Program,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    progress: Progress = silently,
) -> Profile:
    """Measure each launch in its place in the graph: the median over runs, or one simulation."""
    plan, memory = program.plan, CallMemory(program, args, kwargs or {})

    def run(launches: Any) -> list[Measurement]:
        sizes, measure = memory.layout.sizes, program.executor.measure
        return [measure(launch.kernel, memory.buffers(launch), sizes) for launch in launches]

    runs = [run(progress(plan.launches, "profiling"))]
    if not any(measurement.estimated for measurement in runs[0]):
        deadline = time.monotonic() + _SECONDS
        while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.monotonic() < deadline):
            runs.append(run(plan.launches))
    launches = []
    for launch, samples in zip(plan.launches, zip(*runs)):
        median = sorted(samples, key=lambda sample: sample.microseconds)[len(samples) // 2]
        kernel, layout = plan.kernels[launch.kernel], memory.layout
        least = kernel.least_traffic(
            [layout.nbytes[each] for each in launch.buffers], layout.values
        )
        launches.append(ProfiledLaunch(kernel.name, launch, median, sum(least)))
    return Profile(plan.target, launches)
