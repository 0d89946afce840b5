"""The native code that walks a table of launches, callable from Python as a builtin.

A table is an array of words: a `Header`, then for each launch a `Row` and one (base, offset) pair
for each of its buffers. The bases are `Base` and, after those, the call's arguments.

The driver is generated once per process, so that artifacts depend neither on it nor on CPython.
"""

import ctypes
import functools
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from llvmlite import ir

from npucc.runtime.native import ndarrays, teams
from npucc.runtime.native.emitter import WORD_BYTES, Emitter, object_code
from npucc.runtime.native.jit import Linker

Header = IntEnum(
    "Header", "LAUNCHES FIRST_WRITE MOST_BUFFERS SIZES ARENA_BYTES SCRATCH_BYTES CLOCKS", start=0
)
Row = IntEnum("Row", "KERNEL TILES THREADS LEAST_BITE MOST_BITE BUFFERS", start=0)
Base = IntEnum("Base", "ABSOLUTE ARENA", start=0)

CLOCK_WORDS = 4
"""If `Header.CLOCKS` is an address, each thread leaves two timespecs there: its start and end."""

_Job = IntEnum("_Job", "TABLE ROW BUFFERS SCRATCH THREADS SHARES FAILURE FLOAT_MODES", start=0)
_Caller = IntEnum("_Caller", "TEAM THREAD_STATE LAST_LOOK", start=16)  # a job's own cache line
_Share = IntEnum("_Share", "NEXT END", start=0)
_Argument = IntEnum("_Argument", "TABLE ADDRESS_OF FAIL TEAM THREADS WORKSPACE", start=0)

_SHARE_WORDS = 16  # so that no two threads' shares lie in one pair of cache lines
_BITES_PER_SHARE = 4
_CLOCK_MONOTONIC, _CLOCK_MONOTONIC_COARSE = 1, 6
_NANOSECONDS_BETWEEN_LOOKS = 100_000_000
_INTERRUPTED = 1 << 32  # a failure above that of any check
_METH_O, _METH_FASTCALL = 0x08, 0x80


class Driver(NamedTuple):
    run: Callable[..., int]
    """run(table, address_of, fail, team, threads, workspace, *arguments)

    `table`, `team` and `workspace` are addresses. The workspace is the arena followed by each
    thread's scratch; 0 puts it on the stack. With no team, the GIL stays held. When a kernel's
    check fails, the result is that of `fail(launch, check)`. Signal handlers run during a long
    call until launch `Header.FIRST_WRITE`, and one that raises ends it.
    """
    array_address: Callable[[object], int]
    """The data pointer of what must be a NumPy array."""
    arrays_match: Callable[..., bool]
    """Takes `ndarrays.pattern_of(arrays)`, and then as many values as it has arrays."""
    worker: int


@functools.cache
def driver() -> Driver:
    module = ir.Module("npucc_driver")
    teams.emit(module)
    _emit_work(Emitter(module, "work", 2))
    _emit_look_for_signals(Emitter(module, "look_for_signals", 1))
    _emit_launch(Emitter(module, "launch", 3))
    _emit_walk(Emitter(module, "walk", 6))
    _emit_run(Emitter(module, "run", 3))
    ndarrays.emit(module)
    linker = Linker()
    symbols = "run", "array_address", "arrays_match", "worker"
    *functions, worker = linker.link(object_code(module), *symbols)
    linker.keep_forever()
    run, address, match = map(_builtin, functions, (_METH_FASTCALL, _METH_O, _METH_FASTCALL))
    return Driver(run, address, match, worker)


class _MethodDefinition(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


def _builtin(address: int, flags: int) -> Callable[..., Any]:
    definition = _MethodDefinition(b"npucc_driver", address, flags, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # it must outlive the builtin
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_function(ctypes.addressof(definition), None, None)


def _emit_run(f: Emitter) -> None:
    _, objects, count = f.arguments

    def number(position: int) -> ir.Value:
        return f.call("PyLong_AsVoidPtr", f.load(objects, position))

    table, team, threads = map(number, (_Argument.TABLE, _Argument.TEAM, _Argument.THREADS))
    arguments = f.sub(count, len(_Argument))
    bases = f.stack(f.add(arguments, len(Base)))
    with f.each(arguments) as position:
        argument = f.load(objects, f.add(position, len(_Argument)))
        address = f.call("PyObject_CallOneArg", f.load(objects, _Argument.ADDRESS_OF), argument)
        with f.when(f.compare(address, "==", 0)):
            f.ret(0)
        f.store(f.call("PyLong_AsVoidPtr", address), bases, f.add(position, len(Base)))
        f.call("Py_DecRef", address)

    given = number(_Argument.WORKSPACE)
    on_stack = f.compare(given, "==", 0)
    scratch_bytes = f.mul(threads, f.load(table, Header.SCRATCH_BYTES))
    words = f.div(f.add(f.load(table, Header.ARENA_BYTES), scratch_bytes), WORD_BYTES)
    f.store(0, bases, Base.ABSOLUTE)
    f.store(f.select(on_stack, f.stack(f.select(on_stack, words, 0)), given), bases, Base.ARENA)

    thread_state, failure = f.stack(1), f.stack(2)
    f.store(0, thread_state)
    with f.when(f.compare(team, "!=", 0)):
        f.store(f.call("PyEval_SaveThread"), thread_state)
    failed = f.call("walk", table, bases, team, threads, f.load(thread_state), failure)
    with f.when(f.compare(team, "!=", 0)):
        f.call("PyEval_RestoreThread", f.load(thread_state))

    with f.when(f.compare(failed, "==", 0)):
        f.ret(f.call("PyLong_FromLong", 0))
    with f.when(f.compare(f.load(failure, 1), "==", _INTERRUPTED)):
        f.ret(0)  # with the handler's exception
    for position in range(2):
        f.store(f.call("PyLong_FromLong", f.load(failure, position)), failure, position)
    outcome = f.call("PyObject_Vectorcall", f.load(objects, _Argument.FAIL), failure, 2, 0)
    for position in range(2):
        f.call("Py_DecRef", f.load(failure, position))
    f.ret(outcome)


def _emit_walk(f: Emitter) -> None:
    """Run each launch. On a failure, leave (launch, check) at `failure` and return 1."""
    table, bases, team, team_size, thread_state, failure = f.arguments
    job, buffers = f.stack(max(_Caller) + 1), f.stack(f.load(table, Header.MOST_BUFFERS))
    f.store(table, job, _Job.TABLE)
    f.store(f.at(table, len(Header)), job, _Job.ROW)
    f.store(buffers, job, _Job.BUFFERS)
    f.store(f.add(f.load(bases, Base.ARENA), f.load(table, Header.ARENA_BYTES)), job, _Job.SCRATCH)
    f.store(f.stack(f.mul(team_size, _SHARE_WORDS)), job, _Job.SHARES)
    f.store(0, job, _Job.FAILURE)
    f.store(team, job, _Caller.TEAM)
    f.store(thread_state, job, _Caller.THREAD_STATE)
    f.store(0, job, _Caller.LAST_LOOK)
    f.call("fegetmode", f.at(job, _Job.FLOAT_MODES))
    with f.each(f.load(table, Header.LAUNCHES)) as launch:
        with f.when(f.compare(launch, "==", f.load(table, Header.FIRST_WRITE))):
            f.store(0, job, _Caller.TEAM)  # so it looks for no more signals
        row = f.load(job, _Job.ROW)
        count, pairs = f.load(row, Row.BUFFERS), f.at(row, len(Row))
        with f.each(count) as position:
            pair = f.at(pairs, f.mul(position, 2))
            f.store(f.add(f.load(bases, f.load(pair, 0)), f.load(pair, 1)), buffers, position)
        f.call("launch", job, team, f.min(team_size, f.load(row, Row.THREADS)))
        with f.when(f.compare(f.load(job, _Job.FAILURE), "!=", 0)):
            f.store(launch, failure, 0)
            f.store(f.load(job, _Job.FAILURE), failure, 1)
            f.ret(1)
        f.store(f.at(pairs, f.mul(count, 2)), job, _Job.ROW)
    f.ret(0)


def _emit_launch(f: Emitter) -> None:
    """Give each thread an even share of the tiles: the same part of the data in every launch."""
    job, team, threads = f.arguments
    tiles = f.load(f.load(job, _Job.ROW), Row.TILES)
    f.store(threads, job, _Job.THREADS)
    with f.each(threads) as member:
        share = f.at(f.load(job, _Job.SHARES), f.mul(member, _SHARE_WORDS))
        f.store(f.div(f.mul(tiles, member), threads), share, _Share.NEXT)
        f.store(f.div(f.mul(tiles, f.add(member, 1)), threads), share, _Share.END)
    with f.when(f.compare(threads, "==", 1)):
        f.ret(f.call("work", job, 0))
    f.ret(f.call("fork_join", team, threads, job))


def _emit_work(f: Emitter) -> None:
    """Eat one's own share in shrinking bites, and then what is left of the others'.

    Helpers round and flush denormals as the caller does, or results would vary with who ate what.
    """
    job, member = f.arguments
    table, row, threads = (f.load(job, field) for field in (_Job.TABLE, _Job.ROW, _Job.THREADS))
    with f.when(f.compare(member, ">=", threads)):
        f.ret()
    scratch = f.add(f.load(job, _Job.SCRATCH), f.mul(member, f.load(table, Header.SCRATCH_BYTES)))
    kernel, buffers = f.load(row, Row.KERNEL), f.load(job, _Job.BUFFERS)
    bites = f.select(f.compare(threads, "==", 1), 1, _BITES_PER_SHARE)

    def read_clock(offset: int) -> None:
        clocks = f.load(table, Header.CLOCKS)
        with f.when(f.compare(clocks, "!=", 0)):
            timespec = f.at(clocks, f.add(f.mul(member, CLOCK_WORDS), offset))
            f.call("clock_gettime", _CLOCK_MONOTONIC, timespec)

    own_modes, is_helper = f.stack(1), f.compare(member, "!=", 0)
    with f.when(is_helper):
        f.call("fegetmode", own_modes)
        f.call("fesetmode", f.at(job, _Job.FLOAT_MODES))
    read_clock(0)
    with f.each(threads) as step, f.loop() as (_, leave_if):
        owner = f.rem(f.add(member, step), threads)
        share = f.at(f.load(job, _Job.SHARES), f.mul(owner, _SHARE_WORDS))
        last = f.load(share, _Share.END)
        left = f.sub(last, f.load(share, _Share.NEXT))
        leave_if(f.compare(left, "<=", 0))
        leave_if(f.compare(f.load(job, _Job.FAILURE), "==", _INTERRUPTED))
        bite = f.max(f.div(left, bites), f.load(row, Row.LEAST_BITE))
        bite = f.min(bite, f.load(row, Row.MOST_BITE))
        begin = f.update("add", bite, share, _Share.NEXT)
        leave_if(f.compare(begin, ">=", last))
        end = f.min(f.add(begin, bite), last)
        check = f.c_int(f.call(kernel, buffers, f.load(table, Header.SIZES), begin, end, scratch))
        with f.when(f.compare(check, "!=", 0)):
            f.update("max", check, job, _Job.FAILURE)
        with f.when(f.compare(member, "==", 0)):
            f.call("look_for_signals", job)
    read_clock(CLOCK_WORDS // 2)
    with f.when(is_helper):
        f.call("fesetmode", own_modes)
    f.ret()


def _emit_look_for_signals(f: Emitter) -> None:
    """Now and then, take the GIL and run Python's signal handlers, as only the main thread may."""
    (job,) = f.arguments
    team, timespec = f.load(job, _Caller.TEAM), f.stack(2)
    with f.when(f.compare(team, "==", 0)):
        f.ret()
    f.call("clock_gettime", _CLOCK_MONOTONIC_COARSE, timespec)
    now = f.add(f.mul(f.load(timespec, 0), 10**9), f.load(timespec, 1))
    with f.when(f.compare(f.load(job, _Caller.LAST_LOOK), "==", 0)):
        f.store(now, job, _Caller.LAST_LOOK)
    waited = f.sub(now, f.load(job, _Caller.LAST_LOOK))
    with f.when(f.compare(waited, "<", _NANOSECONDS_BETWEEN_LOOKS)):
        f.ret()
    f.store(0, job, _Caller.LAST_LOOK)
    with f.when(teams.is_main_thread(f, team)):
        f.call("PyEval_RestoreThread", f.load(job, _Caller.THREAD_STATE))
        with f.when(f.compare(f.c_int(f.call("PyErr_CheckSignals")), "!=", 0)):
            f.update("max", _INTERRUPTED, job, _Job.FAILURE)
        f.call("PyEval_SaveThread")
    f.ret()
