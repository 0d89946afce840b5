"""The native code that walks a table of launches, callable from Python as a builtin.

A table is an array of words: a `Header`, then for each launch a `Row` and one (base, offset) pair
for each of its buffers. The bases are `Base` and, after those, the call's arguments.

A row with no kernel is a jump. If it has a buffer, it is taken only when the bool there is false.

The driver is generated once per process, so that artifacts depend neither on it nor on CPython.
"""

import functools
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from npucc.runtime.native import ndarrays, teams
from npucc.runtime.native.emitter import WORD_BYTES, Emitter
from npucc.runtime.native.objects import METH_FASTCALL, METH_O, builtin, linked_forever

Header = IntEnum(
    "Header",
    "END FIRST_WRITE MOST_BUFFERS MOST_THREADS SIZES ARENA_BYTES SCRATCH_BYTES CLOCKS MARKS",
    start=0,
)
"""`END` and `FIRST_WRITE` are places in the table, in words from its start.

If `MARKS` is an address, it has two Python functions at the place of each launch's row. They are
called before and after that launch, and must not raise.
"""
Row = IntEnum("Row", "KERNEL TILES THREADS LEAST_BITE MOST_BITE BUFFERS", start=0)
Base = IntEnum("Base", "ABSOLUTE ARENA", start=0)

JUMP_TO = Row.TILES
"""Where a jump keeps the place that it goes to."""
CLOCK_WORDS = 4
"""If `Header.CLOCKS` is an address, each thread leaves two timespecs there: its start and end."""

_Job = IntEnum("_Job", "TABLE BASES SCRATCH THREADS SHARES FAILURE FLOAT_MODES", start=0)
_Caller = IntEnum("_Caller", "TEAM THREAD_STATE LAST_LOOK PLACE", start=16)  # in its own cache line
_Share = IntEnum("_Share", "NEXT END", start=0)
_Argument = IntEnum("_Argument", "TABLE ADDRESS_OF FAIL TEAM WORKSPACE", start=0)

_STACK_BYTES = 64 << 10
_SHARE_WORDS = 16  # so that no two threads' shares lie in one pair of cache lines
_BITES_PER_SHARE = 2
_CLOCK_MONOTONIC, _CLOCK_MONOTONIC_COARSE = 1, 6
_NANOSECONDS_BETWEEN_LOOKS = 100_000_000
_INTERRUPTED = 1 << 32  # a failure above that of any check


class Driver(NamedTuple):
    run: Callable[..., int]
    """run(table, address_of, fail, team, workspace, *arguments)

    `table` is an address, and `team()` gives one. If `team` is None, the GIL stays held. Unless the
    arena and each thread's scratch fit the stack, `workspace(nbytes)` gives a pair: what owns
    their memory, and its address.

    When a kernel's check fails, the result is that of `fail(place of its row, check)`. Signal
    handlers run during a long call until the row at `Header.FIRST_WRITE`, and one that raises ends
    it.
    """
    array_address: Callable[[object], int]
    """The data pointer of what must be a NumPy array."""
    arrays_match: Callable[..., bool]
    """Takes `ndarrays.pattern_of(arrays, written)`, and then as many values as it has arrays."""
    worker: int


@functools.cache
def driver() -> Driver:
    module = ir.Module("npucc_driver")
    teams.emit(module)
    _emit_work(Emitter(module, "work", 3))
    _emit_locate(Emitter(module, "locate", 3))
    _emit_look_for_signals(Emitter(module, "look_for_signals", 1))
    _emit_launch(Emitter(module, "launch", 4))
    _emit_mark(Emitter(module, "mark", 2))
    _emit_walk(Emitter(module, "walk", 2))
    _emit_run(Emitter(module, "run", 3))
    ndarrays.emit(module)
    *functions, worker = linked_forever(module, "run", "array_address", "arrays_match", "worker")
    run, address, match = map(builtin, functions, (METH_FASTCALL, METH_O, METH_FASTCALL))
    return Driver(run, address, match, worker)


def _emit_run(f: Emitter) -> None:
    _, objects, count = f.arguments

    def checked(result: ir.Value) -> ir.Value:
        with f.when(f.compare(result, "==", 0)):
            f.ret(0)
        return result

    def taken(number: ir.Value) -> ir.Value:
        value = f.call("PyLong_AsVoidPtr", checked(number))
        f.call("Py_DecRef", number)
        return value

    table = f.call("PyLong_AsVoidPtr", f.load(objects, _Argument.TABLE))
    arguments = f.sub(count, len(_Argument))
    bases = f.stack(f.add(arguments, len(Base)))
    with f.each(arguments) as position:
        argument = f.load(objects, f.add(position, len(_Argument)))
        address = f.call("PyObject_CallOneArg", f.load(objects, _Argument.ADDRESS_OF), argument)
        f.store(taken(address), bases, f.add(position, len(Base)))

    job, lease = f.stack(max(_Caller) + 1), f.stack(1)
    f.store(0, job, _Caller.TEAM)
    f.store(1, job, _Job.THREADS)
    with f.when(f.compare(f.load(objects, _Argument.TEAM), "!=", id(None))):
        team = taken(f.call("PyObject_CallNoArgs", f.load(objects, _Argument.TEAM)))
        f.store(team, job, _Caller.TEAM)
        f.store(
            f.min(teams.size_of(f, team), f.load(table, Header.MOST_THREADS)), job, _Job.THREADS
        )
    team, threads = f.load(job, _Caller.TEAM), f.load(job, _Job.THREADS)

    scratch_bytes = f.mul(threads, f.load(table, Header.SCRATCH_BYTES))
    nbytes = f.add(f.load(table, Header.ARENA_BYTES), scratch_bytes)
    is_large = f.compare(nbytes, ">", _STACK_BYTES)
    f.store(0, bases, Base.ABSOLUTE)
    f.store(f.stack(f.select(is_large, 0, f.div(nbytes, WORD_BYTES))), bases, Base.ARENA)
    f.store(0, lease)
    with f.when(is_large):
        wanted = f.call("PyLong_FromLong", nbytes)
        f.store(f.call("PyObject_CallOneArg", f.load(objects, _Argument.WORKSPACE), wanted), lease)
        f.call("Py_DecRef", wanted)
        address = f.call("PyTuple_GetItem", checked(f.load(lease)), 1)
        f.store(f.call("PyLong_AsVoidPtr", address), bases, Base.ARENA)

    scratch = f.add(f.load(bases, Base.ARENA), f.load(table, Header.ARENA_BYTES))
    shares = f.stack(f.mul(threads, _SHARE_WORDS))
    for field, value in zip(_Job, (table, bases, scratch, threads, shares, 0)):
        f.store(value, job, field)
    f.store(0, job, _Caller.LAST_LOOK)
    with f.when(f.compare(team, "!=", 0)):
        f.store(f.call("PyEval_SaveThread"), job, _Caller.THREAD_STATE)
    with f.when(f.compare(threads, "==", 1)):
        f.call("walk", job, 0)
    with f.when(f.compare(threads, "!=", 1)):
        f.call("fegetmode", f.at(job, _Job.FLOAT_MODES))
        f.call("gather", team, threads, job)
    with f.when(f.compare(team, "!=", 0)):
        f.call("PyEval_RestoreThread", f.load(job, _Caller.THREAD_STATE))
    f.call("Py_DecRef", f.load(lease))

    with f.when(f.compare(f.load(job, _Job.FAILURE), "==", 0)):
        f.ret(f.call("PyLong_FromLong", 0))
    with f.when(f.compare(f.load(job, _Job.FAILURE), "==", _INTERRUPTED)):
        f.ret(0)  # with the handler's exception
    failure = f.stack(2)
    for position, word in enumerate((_Caller.PLACE, _Job.FAILURE)):
        f.store(f.call("PyLong_FromLong", f.load(job, word)), failure, position)
    outcome = f.call("PyObject_Vectorcall", f.load(objects, _Argument.FAIL), failure, 2, 0)
    for position in range(2):
        f.call("Py_DecRef", f.load(failure, position))
    f.ret(outcome)


def _emit_walk(f: Emitter) -> None:
    """Run each launch. A failure stops it, with `_Caller.PLACE` at that row."""
    job, team = f.arguments
    table = f.load(job, _Job.TABLE)
    buffers, following = f.stack(f.load(table, Header.MOST_BUFFERS)), f.stack(1)
    f.store(len(Header), job, _Caller.PLACE)
    with f.loop() as (_, leave_if):
        place = f.load(job, _Caller.PLACE)
        leave_if(f.compare(place, "==", f.load(table, Header.END)))
        with f.when(f.compare(place, "==", f.load(table, Header.FIRST_WRITE))):
            f.store(0, job, _Caller.TEAM)  # so it looks for no more signals
        row = f.at(table, place)
        count, is_jump = f.load(row, Row.BUFFERS), f.compare(f.load(row, Row.KERNEL), "==", 0)
        f.store(f.add(place, f.add(f.mul(count, 2), len(Row))), following)
        with f.when(is_jump):
            f.store(f.at(job, _Job.FAILURE), buffers)  # which is zero, as a false bool is
            f.call("locate", job, row, buffers)
            with f.when(f.compare(f.load_byte(f.load(buffers)), "==", 0)):
                f.store(f.load(row, JUMP_TO), following)
        with f.when(f.compare(f.load(row, Row.KERNEL), "!=", 0)):
            f.call("mark", table, place)
            f.call("launch", job, row, team, buffers)
            f.call("mark", table, f.add(place, 1))
        leave_if(f.compare(f.load(job, _Job.FAILURE), "!=", 0))
        f.store(f.load(following), job, _Caller.PLACE)
    f.ret()


def _emit_mark(f: Emitter) -> None:
    table, place = f.arguments
    marks = f.load(table, Header.MARKS)
    with f.when(f.compare(marks, "!=", 0)):
        state = f.call("PyGILState_Ensure")
        f.call("Py_DecRef", f.call("PyObject_CallNoArgs", f.load(marks, place)))
        f.call("PyGILState_Release", state)
    f.ret()


def _emit_locate(f: Emitter) -> None:
    """Leave the addresses of a row's buffers at `buffers`."""
    job, row, buffers = f.arguments
    bases, pairs = f.load(job, _Job.BASES), f.at(row, len(Row))
    with f.each(f.load(row, Row.BUFFERS)) as position:
        pair = f.at(pairs, f.mul(position, 2))
        f.store(f.add(f.load(bases, f.load(pair, 0)), f.load(pair, 1)), buffers, position)
    f.ret()


def _threads_of(f: Emitter, job: ir.Value, row: ir.Value) -> ir.Value:
    return f.min(f.load(job, _Job.THREADS), f.load(row, Row.THREADS))


def _emit_launch(f: Emitter) -> None:
    """Give each thread an even share of the tiles: the same part of the data in every launch."""
    job, row, team, buffers = f.arguments
    table, tiles, threads = (
        f.load(job, _Job.TABLE),
        f.load(row, Row.TILES),
        _threads_of(f, job, row),
    )
    is_one_bite = f.compare(tiles, "==", f.load(row, Row.LEAST_BITE))
    with f.when(is_one_bite), f.when(f.compare(f.load(table, Header.CLOCKS), "==", 0)):
        f.call("locate", job, row, buffers)
        sizes, scratch = f.load(table, Header.SIZES), f.load(job, _Job.SCRATCH)
        check = f.c_int(f.call(f.load(row, Row.KERNEL), buffers, sizes, 0, tiles, scratch))
        with f.when(f.compare(check, "!=", 0)):  # only then: the helpers share that cache line
            f.store(check, job, _Job.FAILURE)
        f.ret(f.call("look_for_signals", job))
    with f.each(threads) as member:
        share = f.at(f.load(job, _Job.SHARES), f.mul(member, _SHARE_WORDS))
        f.store(f.div(f.mul(tiles, member), threads), share, _Share.NEXT)
        f.store(f.div(f.mul(tiles, f.add(member, 1)), threads), share, _Share.END)
    with f.when(f.compare(threads, "==", 1)):
        f.ret(f.call("work", job, row, 0))
    f.ret(f.call("fork_join", team, threads, job, row))


def _emit_work(f: Emitter) -> None:
    """Eat one's own share in shrinking bites, and then what is left of the others'.

    Helpers round and flush denormals as the caller does, or results would vary with who ate what.
    """
    job, row, member = f.arguments
    table, threads = f.load(job, _Job.TABLE), _threads_of(f, job, row)
    scratch = f.add(f.load(job, _Job.SCRATCH), f.mul(member, f.load(table, Header.SCRATCH_BYTES)))
    kernel, buffers = f.load(row, Row.KERNEL), f.stack(f.load(row, Row.BUFFERS))
    f.call("locate", job, row, buffers)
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
