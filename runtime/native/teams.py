"""Teams of threads: torch's OpenMP pool where it is loaded and usable, else threads of our own.

`gather(team, threads, job)` calls `walk(job, team)` with a team whose members wait at their
mailboxes. Ours always do; OpenMP's are borrowed for the whole call, in one parallel region.

`fork_join(team, threads, job, row)` then has up to `threads` members call `work(job, row, member)`.
Members that are busy or slow to wake may never come, so those that do must finish between them.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import ir

from npucc.runtime.memory import libc
from npucc.runtime.native.emitter import WORD_BYTES, Emitter

_SPINS_BEFORE_SLEEP = 50_000  # about a millisecond
_SPINS_BETWEEN_YIELDS = 2_000  # whoever is waited for may need this very core
_MAILBOX_WORDS = 16  # two cache lines, which also hold a sem_t
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC

_TeamField = IntEnum("_TeamField", "SIZE MAIN_THREAD OMP_PARALLEL OMP_THREAD_NUMBER TAKEN", start=0)
_Mailbox = IntEnum("_Mailbox", "STATE JOB ROW MEMBER ASLEEP SEMAPHORE", start=0)
_State = IntEnum("_State", "IDLE OFFERED WORKING DISMISSED", start=0)
_Region = IntEnum("_Region", "JOB TEAM THREADS OMP_THREAD_NUMBER", start=0)

libc.aligned_alloc.restype = ctypes.c_void_p


class Team(NamedTuple):
    """At `address` lie the team's fields, and then one mailbox for each member but the caller."""

    address: int
    size: int


def current(worker: int) -> Team:
    """The team for a call made now. `worker` is the address of the native function of that name."""
    torch = sys.modules.get("torch")
    if torch is None:
        return _team(_default_size(), worker, openmp=False)
    return _team(torch.get_num_threads(), worker, openmp=True)


@functools.cache
def finder(worker: int, has_torch: bool) -> Callable[[], int]:
    """A function that gives the address of the current team. With torch, it runs no Python."""
    if not has_torch:
        return lambda: current(worker).address
    address = functools.cache(lambda size: _team(size, worker, openmp=True).address)
    os.register_at_fork(after_in_child=address.cache_clear)
    return map(address, iter(sys.modules["torch"].get_num_threads, None)).__next__


@functools.cache
def _default_size() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(setting) if setting.isdecimal() else 0) or len(os.sched_getaffinity(0))


@functools.cache
def _team(size: int, worker: int, openmp: bool) -> Team:
    # Never freed, because the workers outlive the interpreter.
    line = _MAILBOX_WORDS * WORD_BYTES
    address = libc.aligned_alloc(line, size * line)
    ctypes.memset(address, 0, size * line)
    words = (ctypes.c_void_p * (size * _MAILBOX_WORDS)).from_address(address)
    words[_TeamField.SIZE] = size
    words[_TeamField.MAIN_THREAD] = threading.main_thread().ident
    if openmp and hasattr(libc, "GOMP_parallel") and not _is_forked():
        words[_TeamField.OMP_PARALLEL] = ctypes.cast(libc.GOMP_parallel, ctypes.c_void_p)
        words[_TeamField.OMP_THREAD_NUMBER] = ctypes.cast(libc.omp_get_thread_num, ctypes.c_void_p)
        return Team(address, size)
    for member in range(1, size):
        words[member * _MAILBOX_WORDS + _Mailbox.MEMBER] = member
        mailbox = address + member * line
        libc.sem_init(ctypes.c_void_p(mailbox + _Mailbox.SEMAPHORE * WORD_BYTES), 0, 0)
        # If the system refuses a thread, that member just never comes.
        thread = ctypes.byref(ctypes.c_void_p())
        libc.pthread_create(thread, None, ctypes.c_void_p(worker), ctypes.c_void_p(mailbox))
    return Team(address, size)


def avoiding_lost_threads(function: Callable[..., None], *arguments: Any) -> None:
    """Call a function that may use OpenMP. In a forked child, it runs on this thread alone."""
    if not (_is_forked() and hasattr(libc, "GOMP_parallel")):
        return function(*arguments)
    threads = libc.omp_get_max_threads()
    try:
        libc.omp_set_num_threads(1)
        function(*arguments)
    finally:
        libc.omp_set_num_threads(threads)


@functools.cache
def _is_forked() -> bool:
    """In a forked child, OpenMP waits for ever for its parent's threads.

    The kernel is asked because the fork may have come before npucc was imported.
    """
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


for _cached in (_default_size, _team, _is_forked):
    os.register_at_fork(after_in_child=_cached.cache_clear)


def size_of(f: Emitter, team: ir.Value) -> ir.Value:
    return f.load(team, _TeamField.SIZE)


def is_main_thread(f: Emitter, team: ir.Value) -> ir.Value:
    return f.compare(f.call("pthread_self"), "==", f.load(team, _TeamField.MAIN_THREAD))


def emit(module: ir.Module) -> None:
    """Define `gather`, `fork_join` and `worker`."""
    _emit_gather(Emitter(module, "gather", 3))
    _emit_openmp_member(Emitter(module, "openmp_member", 1))
    _emit_fork_join(Emitter(module, "fork_join", 4))
    _emit_post(Emitter(module, "post", 2))
    _emit_worker(Emitter(module, "worker", 1))


def _mailbox(f: Emitter, team: ir.Value, member: ir.Value) -> ir.Value:
    return f.at(team, f.mul(member, _MAILBOX_WORDS))


def _emit_gather(f: Emitter) -> None:
    team, threads, job = f.arguments
    omp_parallel = f.load(team, _TeamField.OMP_PARALLEL)
    with f.when(f.compare(omp_parallel, "==", 0)):
        f.ret(f.call("walk", job, team))
    borrowed, region = f.stack(f.mul(threads, _MAILBOX_WORDS)), f.stack(len(_Region))
    f.call("memset", borrowed, 0, f.mul(threads, _MAILBOX_WORDS * WORD_BYTES))
    with f.each(threads, start=1) as member:
        mailbox = _mailbox(f, borrowed, member)
        f.store(member, mailbox, _Mailbox.MEMBER)
        f.call("sem_init", f.at(mailbox, _Mailbox.SEMAPHORE), 0, 0)
    fields = job, borrowed, threads, f.load(team, _TeamField.OMP_THREAD_NUMBER)
    for field, value in zip(_Region, fields):
        f.store(value, region, field)
    # Always the whole team: OpenMP ends the threads that a smaller region leaves out.
    f.call(omp_parallel, f.function("openmp_member", 1), region, size_of(f, team), 0)
    f.ret()


def _emit_openmp_member(f: Emitter) -> None:
    (region,) = f.arguments
    job, team, threads, thread_number = (f.load(region, field) for field in _Region)
    member = f.c_int(f.call(thread_number))
    with f.when(f.compare(member, ">=", threads)):
        f.ret()
    with f.when(f.compare(member, "!=", 0)):
        f.ret(f.call("worker", _mailbox(f, team, member)))
    f.call("walk", job, team)
    with f.each(threads, start=1) as helper:
        f.call("post", _mailbox(f, team, helper), _State.DISMISSED)
    f.ret()


def _emit_fork_join(f: Emitter) -> None:
    team, threads, job, row = f.arguments
    taken = f.replace(0, 1, team, _TeamField.TAKEN)
    members = f.select(taken, threads, 1)
    with f.each(members, start=1) as helper:
        mailbox = _mailbox(f, team, helper)
        f.store(job, mailbox, _Mailbox.JOB)
        f.store(row, mailbox, _Mailbox.ROW)
        f.call("post", mailbox, _State.OFFERED)
    f.call("work", job, row, 0)
    with f.each(members, start=1) as helper:
        mailbox = _mailbox(f, team, helper)
        with f.loop() as (spins, leave_if):
            state = f.load(mailbox, _Mailbox.STATE)
            leave_if(f.compare(state, "==", _State.IDLE))
            with f.when(f.compare(state, "==", _State.OFFERED)):
                leave_if(f.replace(_State.OFFERED, _State.IDLE, mailbox, _Mailbox.STATE))
            _spin(f, spins)
    with f.when(taken):
        f.update("xchg", 0, team, _TeamField.TAKEN)
    f.ret()


def _emit_post(f: Emitter) -> None:
    mailbox, state = f.arguments
    f.update("xchg", state, mailbox, _Mailbox.STATE)
    with f.when(f.compare(f.load(mailbox, _Mailbox.ASLEEP), "!=", 0)):
        f.update("xchg", 0, mailbox, _Mailbox.ASLEEP)
        f.call("sem_post", f.at(mailbox, _Mailbox.SEMAPHORE))
    f.ret()


def _emit_worker(f: Emitter) -> None:
    (mailbox,) = f.arguments
    with f.loop():
        with f.loop() as (spins, leave_if):
            leave_if(f.compare(f.load(mailbox, _Mailbox.STATE), "!=", _State.IDLE))
            with f.when(f.compare(spins, "==", _SPINS_BEFORE_SLEEP)):
                f.update("xchg", 1, mailbox, _Mailbox.ASLEEP)
                # A state that was posted before that flag was up wakes nobody.
                with f.when(f.compare(f.load(mailbox, _Mailbox.STATE), "==", _State.IDLE)):
                    f.call("sem_wait", f.at(mailbox, _Mailbox.SEMAPHORE))
            leave_if(f.compare(spins, "==", _SPINS_BEFORE_SLEEP))
            _spin(f, spins)
        with f.when(f.replace(_State.OFFERED, _State.WORKING, mailbox, _Mailbox.STATE)):
            fields = _Mailbox.JOB, _Mailbox.ROW, _Mailbox.MEMBER
            f.call("work", *(f.load(mailbox, field) for field in fields))
            f.update("xchg", _State.IDLE, mailbox, _Mailbox.STATE)
        with f.when(f.compare(f.load(mailbox, _Mailbox.STATE), "==", _State.DISMISSED)):
            f.ret()
    f.ret()


def _spin(f: Emitter, spins: ir.Value) -> None:
    f.pause()
    with f.when(f.compare(f.rem(f.add(spins, 1), _SPINS_BETWEEN_YIELDS), "==", 0)):
        f.call("sched_yield")
