"""Runs a plan's native kernels on this machine."""

import copy
import functools
import operator
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from npucc.runtime.cpu import host
from npucc.runtime.cpu.rows import Rows
from npucc.runtime.errors import KernelError
from npucc.runtime.executors import Executor, Span
from npucc.runtime.expressions import Evaluator
from npucc.runtime.measurements import BusySpan, Measurement
from npucc.runtime.memory import ArrayBlock, borrow
from npucc.runtime.native import teams
from npucc.runtime.native.driver import CLOCK_WORDS, Base, Header, driver
from npucc.runtime.native.jit import Linker
from npucc.runtime.plan import Layout, Plan, aligned

OBJECT_FILE = "kernel.o"

_CYCLES_PER_THREAD = 22_000  # less work than this does not repay waking a thread
_CYCLES_PER_AWAKE_THREAD = 8_000
_LONG_CALL = 1_000_000  # cycles, in which the team stays awake
_LEAST_CYCLES_PER_BITE = 6_000
_MOST_CYCLES_PER_BITE = 100_000_000  # Ctrl-C is noticed between bites
_SCRATCH_GAP = 4096  # bytes, or a core's prefetcher would run on into the next thread's lines

_BASE, _OFFSET = range(2)  # the columns of `places`, which says where each buffer starts


class CpuExecutor(Executor):
    """Each kernel has an object file, and the properties tiles, work, scratch_bytes, messages.

    Any other file is a kernel that it calls by that file's name.
    """

    def __init__(self, plan: Plan, constants: Mapping[int, np.ndarray]) -> None:
        super().__init__(plan, constants)
        assert plan.machine is not None
        host.require(plan.machine)
        linker = functools.cache(Linker)
        self._code = [_linked(kernel.files, linker) for kernel in plan.kernels]
        self.entries = [code.entry for code in self._code]
        launches = [(launch.kernel, launch.buffers) for launch in plan.launches]
        self._rows = Rows(launches, plan.steps, plan.first_write)
        self._places = np.zeros((len(plan.buffers), 2), np.int64)
        self._places[:, _BASE] = Base.ARENA
        for base, buffer in enumerate(plan.inputs + plan.outputs, start=len(Base)):
            self._places[buffer, _BASE] = base
        for buffer, data in constants.items():
            self._places[buffer] = Base.ABSOLUTE, data.ctypes.data

    def bind(
        self, layout: Layout, address_of: Callable[[Any], int], span: Span | None = None
    ) -> Callable[..., object]:
        places = self._places.copy()
        places[_integers(layout.offsets), _OFFSET] = _integers(layout.offsets.values())
        parts = _integers(layout.parts)
        wholes, offsets = _integers(chain(*layout.parts.values())).reshape(-1, 2).T
        places[parts] = places[wholes]
        places[parts, _OFFSET] += offsets
        table = _Table(self, self._rows, places, layout.values, layout.arena_bytes)
        if span is None:
            return table.bind(address_of)
        return functools.partial(table.run_in_spans, address_of, span)

    def launch(self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> None:
        self._single(kernel, buffers, sizes).bind(driver().array_address)()

    def measure(
        self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]
    ) -> Measurement:
        table = self._single(kernel, buffers, sizes)
        clocks = np.zeros((teams.current(driver().worker).size, CLOCK_WORDS), np.int64)
        table.words[Header.CLOCKS] = clocks.ctypes.data
        table.bind(driver().array_address)()
        spans = clocks[:, ::2] * 10**9 + clocks[:, 1::2]
        threads = np.flatnonzero(spans[:, 0])
        spans = (spans - spans[threads, 0].min()) / 1e3
        name = self.plan.kernels[kernel].name
        events = [
            BusySpan(f"thread {thread}", "cpu", name, float(start), float(end - start))
            for thread, (start, end) in zip(threads, spans[threads])
        ]
        microseconds = float(spans[threads, 1].max())
        nbytes = [buffer.nbytes for buffer in buffers]
        read, written = self.plan.kernels[kernel].least_traffic(nbytes, Evaluator(sizes))
        streaming = (read + written) / _bytes_per_microsecond()
        limit = "memory" if microseconds < 2 * streaming else "compute"
        return Measurement(microseconds, read, written, limit, False, events)

    def _single(self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> "_Table":
        places = np.array([(Base.ABSOLUTE, buffer.ctypes.data) for buffer in buffers], np.int64)
        rows = Rows([(kernel, range(len(buffers)))], steps=[0], first_write=1)
        return _Table(self, rows, places, Evaluator(sizes), arena_bytes=0)


@dataclass(frozen=True)
class _Code:
    owner: Linker
    entry: int
    called: tuple["_Code", ...]


_loaded: WeakValueDictionary[tuple[tuple[str, bytes], ...], _Code] = WeakValueDictionary()


def _linked(files: Mapping[str, bytes], linker: Callable[[], Linker]) -> _Code:
    """The plans of a program have most of their kernels in common, and link them once."""
    if (code := _loaded.get(key := tuple(files.items()))) is None:
        called = {
            name.removesuffix(".o"): _linked({OBJECT_FILE: data}, linker)
            for name, data in files.items()
            if name != OBJECT_FILE
        }
        imports = {name: each.entry for name, each in called.items()}
        (entry,) = linker().link(files[OBJECT_FILE], "npucc_kernel", **imports)
        code = _loaded[key] = _Code(linker(), entry, tuple(called.values()))
    return code


def _integers(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int64)


@functools.cache
def _bytes_per_microsecond() -> float:
    """The speed of one thread's copy, counting what it reads and what it writes."""
    source, destination = np.ones((2, 32 << 20), np.uint8)
    start = time.perf_counter()
    np.copyto(destination, source)
    return 2 * source.nbytes / (time.perf_counter() - start) / 1e6


class _Table:
    """Launches at concrete sizes, in the form that the driver walks."""

    def __init__(
        self,
        executor: CpuExecutor,
        rows: Rows,
        places: np.ndarray,
        values: Evaluator,
        arena_bytes: int,
    ) -> None:
        self._executor = executor  # keeps the code and the constants alive
        self._rows, self._sizes = rows, np.array(values.sizes, np.int64)

        def each(name: str) -> list[int]:
            return [values[executor.plan.kernels[n].properties[name]] for n in rows.kernels]

        work = each("work")
        self._cycles = sum(map(operator.mul, work, rows.kernels.values()))
        least = _CYCLES_PER_AWAKE_THREAD if self._cycles > _LONG_CALL else _CYCLES_PER_THREAD
        shares = [_shared_out(*pair, least) for pair in zip(each("tiles"), work)]
        self.words = rows.table(
            [(executor.entries[kernel], *share) for kernel, share in zip(rows.kernels, shares)],
            places,
        )
        self.words[Header.MOST_THREADS] = max((share[1] for share in shares), default=1)
        self.words[Header.SIZES] = self._sizes.ctypes.data
        self.words[Header.ARENA_BYTES] = arena_bytes
        scratch_bytes = aligned(max(each("scratch_bytes"), default=0))
        self.words[Header.SCRATCH_BYTES] = scratch_bytes + _SCRATCH_GAP

    def bind(self, address_of: Callable[[Any], int]) -> Callable[..., object]:
        native = driver()
        is_brief = not self._rows.loops and self._cycles < 2 * _CYCLES_PER_THREAD
        team = None if is_brief else teams.finder(native.worker, bool(sys.modules.get("torch")))
        table = self.words.ctypes.data
        return functools.partial(native.run, table, address_of, self._fail, team, _workspace)

    def run_in_spans(self, address_of: Callable[[Any], int], span: Span, *arguments: Any) -> None:
        """It is the same native call as ever. Threads may share no span, so each has a table."""
        table, marks = copy.copy(self), np.zeros(len(self.words), object)
        for place, label in zip(self._rows.kernel_at, self._executor.labels, strict=True):
            context = span(*label)
            marks[place] = context.__enter__
            marks[place + 1] = functools.partial(context.__exit__, None, None, None)
        table.words = self.words.copy()
        table.words[Header.MARKS] = marks.ctypes.data
        table.bind(address_of)(*arguments)

    def _fail(self, place: int, check: int) -> NoReturn:
        kernel = self._executor.plan.kernels[self._rows.kernel_at[place]]
        raise KernelError(kernel.properties["messages"][check - 1])


def _shared_out(tiles: int, cycles: int, for_a_thread: int) -> tuple[int, int, int, int]:
    """A row's tiles, threads, least bite and most bite."""
    threads = max(1, min(tiles, cycles // for_a_thread))
    least, most = (
        max(1, min(tiles, tiles * bound // max(1, cycles)))
        for bound in (_LEAST_CYCLES_PER_BITE, _MOST_CYCLES_PER_BITE)
    )
    return tiles, threads, most if threads == 1 else least, most


def _workspace(nbytes: int) -> tuple[np.ndarray, int]:
    """Round up by at most a quarter, so that programs and shapes share workspaces."""
    step = 1 << (nbytes.bit_length() - 3)
    return borrow(ArrayBlock, -(-nbytes // step) * step, _held_address)


def _held_address(block: ArrayBlock) -> tuple[np.ndarray, int]:
    return block.owner, block.address
