"""Runs a plan's native kernels on this machine."""

import functools
import operator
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
from npucc.runtime.executors import Executor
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
_STACK_BYTES = 64 << 10

_BASE, _OFFSET = range(2)  # the columns of `places`, which says where each buffer starts


class CpuExecutor(Executor):
    """Each kernel has an object file, and the properties tiles, work, scratch_bytes, messages."""

    def __init__(self, plan: Plan, constants: Mapping[int, np.ndarray]) -> None:
        super().__init__(plan, constants)
        assert plan.machine is not None
        host.require(plan.machine)
        self._code = _linked([kernel.files[OBJECT_FILE] for kernel in plan.kernels])
        self.entries = [code.entry for code in self._code]
        launches = [(launch.kernel, launch.buffers) for launch in plan.launches]
        self._rows = Rows(launches, plan.steps, plan.first_write)
        self._places = np.zeros((len(plan.buffers), 2), np.int64)
        self._places[:, _BASE] = Base.ARENA
        for base, buffer in enumerate(plan.inputs + plan.outputs, start=len(Base)):
            self._places[buffer, _BASE] = base
        for buffer, data in constants.items():
            self._places[buffer] = Base.ABSOLUTE, data.ctypes.data

    def bind(self, layout: Layout, address_of: Callable[[Any], int]) -> Callable[..., object]:
        places = self._places.copy()
        places[_integers(layout.offsets), _OFFSET] = _integers(layout.offsets.values())
        parts = _integers(layout.parts)
        wholes, offsets = _integers(chain(*layout.parts.values())).reshape(-1, 2).T
        places[parts] = places[wholes]
        places[parts, _OFFSET] += offsets
        return _Table(self, self._rows, places, layout.values, layout.arena_bytes).bind(address_of)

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


_loaded: WeakValueDictionary[bytes, _Code] = WeakValueDictionary()


def _linked(files: Sequence[bytes]) -> list[_Code]:
    """The plans of a program have most of their kernels in common, and link them once."""
    linker = functools.cache(Linker)
    found = []
    for file in files:
        if (code := _loaded.get(file)) is None:
            code = _loaded[file] = _Code(linker(), *linker().link(file, "npucc_kernel"))
        found.append(code)
    return found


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
        self._arena_bytes = arena_bytes
        self._scratch_bytes = aligned(max(each("scratch_bytes"), default=0))
        least = _CYCLES_PER_AWAKE_THREAD if self._cycles > _LONG_CALL else _CYCLES_PER_THREAD
        shares = [_shared_out(*pair, least) for pair in zip(each("tiles"), work)]
        self.words = rows.table(
            [(executor.entries[kernel], *share) for kernel, share in zip(rows.kernels, shares)],
            places,
        )
        self.words[Header.MOST_THREADS] = max((share[1] for share in shares), default=1)
        self.words[Header.SIZES] = self._sizes.ctypes.data
        self.words[Header.ARENA_BYTES] = arena_bytes
        self.words[Header.SCRATCH_BYTES] = self._scratch_bytes

    def bind(self, address_of: Callable[[Any], int]) -> Callable[..., object]:
        native = driver()
        run = functools.partial(native.run, self.words.ctypes.data, address_of, self._fail)
        is_brief = not self._rows.loops and self._cycles < 2 * _CYCLES_PER_THREAD
        if is_brief and self._arena_bytes + self._scratch_bytes <= _STACK_BYTES:
            return functools.partial(run, 0, 1, 0)

        def run_on_team(*arguments: Any) -> None:
            team, threads = teams.current(native.worker)
            nbytes = self._arena_bytes + threads * self._scratch_bytes
            if nbytes <= _STACK_BYTES:
                run(team, threads, 0, *arguments)
            else:
                _owner, workspace = borrow(ArrayBlock, _size_class(nbytes), _held_address)
                run(team, threads, workspace, *arguments)

        return run_on_team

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


def _size_class(nbytes: int) -> int:
    """Round up by at most a quarter, so that programs and shapes share workspaces."""
    step = 1 << (nbytes.bit_length() - 3)
    return -(-nbytes // step) * step


def _held_address(block: ArrayBlock) -> tuple[np.ndarray, int]:
    return block.owner, block.address
