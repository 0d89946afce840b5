"""An estimate of a launch's time, with none of its arithmetic. See docs/ascend-timing.md."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from npucc.dialects.ascend.chip import (
    CHIPS,
    L2,
    VECTOR_CORES_PER_CUBE,
    Chip,
    MemorySpace,
    start_cycles,
)
from npucc.dialects.hardware import GLOBAL
from npucc.runtime.measurements import BusySpan, Measurement
from npucc.runtime.simulator.cache import Argument
from npucc.runtime.simulator.costs import Traffic
from npucc.runtime.simulator.pipes import schedule
from npucc.runtime.simulator.tracing import Step, Switch, TraceItem, Tracer

_DMA_START = {"load": 27, "store": 12, "scalar": 0}
_MATRIX_START = 210
"""Cycles to start a load from HBM to L1."""

_Work = tuple[TraceItem, ...]


class _Traffic:
    """A launch's transfers, and which of them reach HBM.

    The first touch of a byte does, unless L2 has it: a store too, since L2 must write something
    back to make room. Later touches hit L2, as far as the buffers that get them fit there.
    """

    def __init__(self, steps: Counter[Step], arguments: Sequence[Argument], chip: Chip) -> None:
        self._chip = chip
        self.moved: Counter[tuple[str, int]] = Counter()
        totals: Counter[int] = Counter()
        for step, count in steps.items():
            if transfer := step.cost.transfer:
                way = "written" if step.cost.pipe == "store" else "read"
                self.moved[way, transfer.argument] += transfer.nbytes * count
                totals[transfer.argument] += transfer.nbytes * count
        # The last argument may be the status, which is only a block for each core.
        found = defaultdict(lambda: Argument(0), enumerate(arguments))
        first = {n: min(total, found[n].needed) for n, total in totals.items()}
        reused = sum(first[n] for n, total in totals.items() if total > first[n])
        evicted = 1 - min(1, chip.l2.capacity / (reused or 1))
        cold = {n: first[n] * (1 - found[n].cached) for n in totals}
        misses = {n: cold[n] + (total - first[n]) * evicted for n, total in totals.items()}
        self._missing = {n: misses[n] / (total or 1) for n, total in totals.items()}
        self.hbm_cycles = sum(misses.values()) / chip.hbm_bytes_per_cycle
        ports = chip.kinds[0].count * chip.rate(L2, MemorySpace.UNIFIED)
        self.least_cycles = max(
            sum(cold.values()) / chip.hbm_bytes_per_cycle, sum(first.values()) / ports
        )

    def total(self, way: str) -> int:
        return sum(nbytes for (its, _), nbytes in self.moved.items() if its == way)

    def missed(self, transfer: Traffic) -> float:
        return transfer.nbytes * self._missing[transfer.argument]

    def alone(self, pipe: str, transfer: Traffic) -> float:
        """The cycles for which it holds its pipe, if the other cores leave it room."""
        near, nbytes, rate = transfer.near, transfer.padded_bytes, self._chip.rate
        if pipe == "store":
            return _DMA_START[pipe] + nbytes / rate(near, L2)
        miss = nbytes / rate(GLOBAL, near) + _MATRIX_START * (near is MemorySpace.L1)
        share = self._missing[transfer.argument]
        return _DMA_START[pipe] + share * miss + (1 - share) * nbytes / rate(L2, near)


@dataclass(frozen=True)
class _Events:
    """Worked out only if someone asks for a trace."""

    works: Sequence[_Work]
    cycles: Mapping[Step, float]
    kind: str
    start: float
    megahertz: int

    def __iter__(self) -> Iterator[BusySpan]:
        for number, work in enumerate(self.works):
            halves = (number * VECTOR_CORES_PER_CUBE + n for n in range(VECTOR_CORES_PER_CUBE))
            names = [f"{self.kind} {number}", *(f"vector {half}" for half in halves)]
            spans: list[tuple[tuple[str, str, str], float, float]] = []
            for core, step, start, _ in schedule(work, self.cycles):
                what, stop = (names[core], step.cost.pipe, step.name), start + self.cycles[step]
                if step.cost.pipe == "scalar" and spans and spans[-1][0] == what:
                    start = spans.pop()[1]
                spans.append((what, start, stop))
            for what, start, stop in spans:
                times = self.start + start, stop - start
                yield BusySpan(*what, *(cycles / self.megahertz for cycles in times))


def estimate(
    tracer: Tracer,
    properties: Mapping[str, Any],
    arguments: Sequence[Argument],
    sizes: Sequence[int],
) -> Measurement:
    """The launch's start, and then its slowest core or HBM, which all the cores share."""
    chip, megahertz = CHIPS[properties["chip"]], properties["megahertz"]
    distinct: dict[_Work, _Work] = {}
    traces = (tuple(tracer.trace(core, sizes)) for core in range(properties["cores"]))
    works = [distinct.setdefault(trace, trace) for trace in traces]
    steps: Counter[Step] = Counter()
    for work, cores in Counter(works).items():
        steps.update({x: n * cores for x, n in Counter(work).items() if isinstance(x, Step)})
    mixed = any(isinstance(step, Switch) for work in distinct for step in work)

    traffic = _Traffic(steps, arguments, chip)
    busy = sum(bool(work) for work in works)
    cycles, crowded = _cycles(steps, traffic, chip, busy, VECTOR_CORES_PER_CUBE if mixed else 1)
    slowest, limit = max(_core_time(work, cycles) for work in distinct)
    if traffic.hbm_cycles > slowest or limit in crowded:
        limit = "memory"
    cores = len(works) * (1 + VECTOR_CORES_PER_CUBE * mixed)
    start = start_cycles(cores, traffic.total("read") / cores)
    peak = sum(step.cost.peak_cycles * count for step, count in steps.items()) / chip.cube_cores
    kind = "vector" if properties["core_type"] == "vector" else "cube"
    return Measurement(
        microseconds=(start + max(slowest, traffic.hbm_cycles)) / megahertz,
        bytes_read=traffic.total("read"),
        bytes_written=traffic.total("written"),
        limit="launch" if start > max(slowest, traffic.hbm_cycles) else limit,
        estimated=True,
        events=_Events(works, cycles, kind, start, megahertz),
        roofline=max(traffic.least_cycles, peak) / megahertz,
        multiply_adds=sum(step.cost.multiply_adds * count for step, count in steps.items()),
    )


def _cycles(
    steps: Counter[Step], traffic: _Traffic, chip: Chip, blocks: int, vector_cores: int
) -> tuple[dict[Step, float], set[str]]:
    """How long each step holds its pipe, and the pipes that HBM slows down.

    The cores run in step, so the same pipe on all of them together cannot outrun HBM.
    """
    cycles = {step: step.cost.cycles for step in steps}
    routes: dict[tuple[str, MemorySpace], list[tuple[Step, Traffic]]] = defaultdict(list)
    for step in steps:
        if step.cost.transfer:
            routes[step.cost.pipe, step.cost.transfer.near].append((step, step.cost.transfer))
    crowded = set()
    for (pipe, near), moves in routes.items():
        alone = {step: traffic.alone(pipe, transfer) for step, transfer in moves}
        cores = blocks * (vector_cores if near is MemorySpace.UNIFIED else 1)
        missed = sum(traffic.missed(transfer) * steps[step] for step, transfer in moves)
        busy = sum(each * steps[step] for step, each in alone.items()) / cores
        if (stretch := missed / chip.hbm_bytes_per_cycle / (busy or 1)) > 1:
            crowded.add(pipe)
        for step, each in alone.items():
            cycles[step] += each * max(1, stretch)
    return cycles, crowded


def _core_time(work: _Work, cycles: Mapping[Step, float]) -> tuple[float, str]:
    """Its cycles and its busiest pipe, or "latency" if even that mostly waits."""
    end, busy = 0.0, defaultdict[tuple[int, str], float](float)
    for core, step, _, done in schedule(work, cycles):
        end = max(end, done)
        busy[core, step.cost.pipe] += cycles[step]
    (_, pipe), most = max(busy.items(), key=lambda item: item[1], default=((0, ""), 0))
    return end, pipe if 3 * most > end else "latency"
