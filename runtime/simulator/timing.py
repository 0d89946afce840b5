"""An estimate of a kernel's time from its overlapping pipes. docs/ascend.md describes the model."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npucc.dialects.ascend.chip import BLOCK, FRACTAL, REPEAT, Space
from npucc.dialects.ascend.instructions import runs_as_scalar_loop
from npucc.runtime.measurements import Event, Measurement
from npucc.runtime.simulator.storage import ELEMENTS, Storage, View
from npucc.runtime.simulator.units import Core

MEMORY_BYTES_PER_MICROSECOND = 1.6e6
DMA_BYTES_PER_CYCLE = 32
DMA_LATENCY = 500
VECTOR_STARTUP = 16
GATHER_LANES = 8
SCALAR_CYCLES = 8

_DMA_PIPES = {
    "ascend.load": "load",
    "ascend.load_matrix": "load",
    "ascend.store": "store",
    "ascend.fixpipe": "store",
}
_ELEMENT_NAMES = {dtype: name for name, dtype in ELEMENTS.items()}


def _rounded_rows(view: View, unit: int) -> int:
    """How many units of bytes cover the view, when each row starts a new one."""
    *outer, length = view.sizes
    return math.prod(outer) * -(-length * view.dtype.itemsize // unit)


def _cube_cycles(lhs: View, m: int, k: int, n: int) -> int:
    depth = BLOCK // lhs.dtype.itemsize
    return -(-m // FRACTAL) * -(-k // depth) * -(-n // FRACTAL)


def cost(op: str, function: str, operands: Sequence[Any]) -> tuple[str, float]:
    """The pipe that an instruction runs on, and the cycles for which it holds it."""
    views = [operand for operand in operands if isinstance(operand, View)]
    first, last = views[0], views[-1]
    if op in _DMA_PIPES:
        return _DMA_PIPES[op], _rounded_rows(first, BLOCK) * BLOCK / DMA_BYTES_PER_CYCLE
    if op == "ascend.matmul":
        return "cube", _cube_cycles(first, *operands[3:6])
    if op.startswith("memref."):
        return "scalar", SCALAR_CYCLES + DMA_LATENCY * (first.storage.space is Space.GLOBAL)
    if op == "ascend.gather":
        return "vector", VECTOR_STARTUP + last.sizes[0] / GATHER_LANES
    if op in ("ascend.binary", "ascend.reduce", "ascend.scan"):
        along_rows = op == "ascend.scan" and operands[-1] == len(first.sizes) - 1
        element = _ELEMENT_NAMES[first.dtype]
        if along_rows or runs_as_scalar_loop(function, element, len(views) == 2):
            return "scalar", SCALAR_CYCLES * max(math.prod(view.sizes) for view in views)
    return "vector", VECTOR_STARTUP + max(_rounded_rows(view, REPEAT) for view in views)


@dataclass
class _Hazards:
    """The cycles at which a buffer's last write and last use end."""

    written: float = 0
    used: float = 0


class Clock:
    """Each pipe runs its instructions in order, and waits only for the buffers that they touch."""

    def __init__(self, megahertz: int, core_type: str) -> None:
        self._megahertz, self._core_type = megahertz, core_type
        self._events: list[Event] = []
        self._busy: Counter[str] = Counter()
        self.start_core(0)

    def start_core(self, number: int) -> None:
        self._core = f"{self._core_type} {number}"
        self._free: dict[str, float] = defaultdict(float)
        self._hazards: dict[Storage, _Hazards] = defaultdict(_Hazards)
        self._other_copy: dict[Storage, _Hazards] = defaultdict(_Hazards)

    def alternate(self, buffer: Storage) -> None:
        """Turn to the other copy of a double buffer."""
        self._hazards[buffer], self._other_copy[buffer] = (
            self._other_copy[buffer],
            self._hazards[buffer],
        )

    def issue(self, op: str, function: str, operands: Sequence[Any]) -> None:
        pipe, cycles = cost(op, function, operands)
        views = [operand for operand in operands if isinstance(operand, View)]
        touched = [self._hazards[v.storage] for v in views if v.storage.space is not Space.GLOBAL]
        writes = op != "memref.load" and views[-1].storage.space is not Space.GLOBAL
        start = max([self._free[pipe], *(buffer.written for buffer in touched)])
        if writes:
            start = max(start, touched[-1].used)
        self._free[pipe] = start + cycles
        done = start + cycles + DMA_LATENCY * (pipe in ("load", "store"))
        for buffer in touched:
            buffer.used = max(buffer.used, done)
        if writes:
            touched[-1].written = done
        self._record(
            pipe, "element access" if op.startswith("memref.") else function, start, cycles
        )

    def _record(self, pipe: str, name: str, start: float, cycles: float) -> None:
        start, duration = start / self._megahertz, cycles / self._megahertz
        self._busy[pipe] += math.ceil(cycles)
        if pipe == "scalar" and self._events:
            last = self._events[-1]
            if (last.core, last.pipe, last.name) == (self._core, pipe, name):
                self._events.pop()
                start, duration = last.start, start + duration - last.start
        self._events.append(Event(self._core, pipe, name, start, duration))

    def measurement(self, traffic: Core) -> Measurement:
        """The slowest core's time, or that of global memory, which all the cores share."""
        cores = max((event.start + event.duration for event in self._events), default=0.0)
        memory = (traffic.bytes_read + traffic.bytes_written) / MEMORY_BYTES_PER_MICROSECOND
        busiest = max(self._busy, key=self._busy.__getitem__, default="none")
        return Measurement(
            microseconds=max(cores, memory) + DMA_LATENCY / self._megahertz,
            bytes_read=traffic.bytes_read,
            bytes_written=traffic.bytes_written,
            limit="memory" if memory > cores else busiest,
            estimated=True,
            events=self._events,
        )
