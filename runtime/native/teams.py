"""Teams of threads: torch's OpenMP pool where it is loaded and usable, else threads of our own.

`fork_join(team, threads, job)` has up to `threads` members call `work(job, member)`. Members that
are busy or slow to wake may never come, so those that do must finish the job between them.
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
_SPINS_BEFORE_YIELD = 2_000
_MAILBOX_WORDS = 16  # two cache lines, which also hold a sem_t
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC

_TeamField = IntEnum("_TeamField", "SIZE MAIN_THREAD OMP_PARALLEL OMP_THREAD_NUMBER TAKEN", start=0)
_Mailbox = IntEnum("_Mailbox", "STATE JOB MEMBER ASLEEP SEMAPHORE", start=0)
_State = IntEnum("_State", "IDLE OFFERED WORKING", start=0)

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


def is_main_thread(f: Emitter, team: ir.Value) -> ir.Value:
    return f.compare(f.call("pthread_self"), "==", f.load(team, _TeamField.MAIN_THREAD))


def emit(module: ir.Module) -> None:
    """Define `fork_join` and `worker`."""
    _emit_fork_join(Emitter(module, "fork_join", 3))
    _emit_openmp_member(Emitter(module, "openmp_member", 1))
    _emit_worker(Emitter(module, "worker", 1))


def _emit_fork_join(f: Emitter) -> None:
    team, threads, job = f.arguments
    omp_parallel = f.load(team, _TeamField.OMP_PARALLEL)
    with f.when(f.compare(omp_parallel, "!=", 0)):
        order = f.stack(2)
        f.store(job, order, 0)
        f.store(f.load(team, _TeamField.OMP_THREAD_NUMBER), order, 1)
        # Always the whole team: OpenMP ends the threads that a smaller region leaves out.
        size = f.load(team, _TeamField.SIZE)
        f.call(omp_parallel, f.function("openmp_member", 1), order, size, 0)
        f.ret()

    def mailbox_of(helper: ir.Value) -> ir.Value:
        return f.at(team, f.mul(f.add(helper, 1), _MAILBOX_WORDS))

    taken = f.replace(0, 1, team, _TeamField.TAKEN)
    helpers = f.select(taken, f.sub(threads, 1), 0)
    with f.each(helpers) as helper:
        mailbox = mailbox_of(helper)
        f.store(job, mailbox, _Mailbox.JOB)
        f.update("xchg", _State.OFFERED, mailbox, _Mailbox.STATE)
        with f.when(f.replace(1, 0, mailbox, _Mailbox.ASLEEP)):
            f.call("sem_post", f.at(mailbox, _Mailbox.SEMAPHORE))
    f.call("work", job, 0)
    with f.each(helpers) as helper:
        mailbox = mailbox_of(helper)
        f.replace(_State.OFFERED, _State.IDLE, mailbox, _Mailbox.STATE)
        with f.loop() as (spins, leave_if):
            leave_if(f.compare(f.load(mailbox, _Mailbox.STATE), "==", _State.IDLE))
            f.pause()
            with f.when(f.compare(spins, ">", _SPINS_BEFORE_YIELD)):
                f.call("sched_yield")
    with f.when(taken):
        f.update("xchg", 0, team, _TeamField.TAKEN)
    f.ret()


def _emit_openmp_member(f: Emitter) -> None:
    (order,) = f.arguments
    f.call("work", f.load(order, 0), f.c_int(f.call(f.load(order, 1))))
    f.ret()


def _emit_worker(f: Emitter) -> None:
    (mailbox,) = f.arguments
    with f.loop():
        with f.loop() as (spins, leave_if):
            leave_if(f.compare(f.load(mailbox, _Mailbox.STATE), "==", _State.OFFERED))
            with f.when(f.compare(spins, "==", _SPINS_BEFORE_SLEEP)):
                f.update("xchg", 1, mailbox, _Mailbox.ASLEEP)
                # An offer made before that flag was up comes with no post.
                with f.when(f.replace(_State.IDLE, _State.IDLE, mailbox, _Mailbox.STATE)):
                    f.call("sem_wait", f.at(mailbox, _Mailbox.SEMAPHORE))
            leave_if(f.compare(spins, "==", _SPINS_BEFORE_SLEEP))
            f.pause()
        with f.when(f.replace(_State.OFFERED, _State.WORKING, mailbox, _Mailbox.STATE)):
            f.call("work", f.load(mailbox, _Mailbox.JOB), f.load(mailbox, _Mailbox.MEMBER))
            f.update("xchg", _State.IDLE, mailbox, _Mailbox.STATE)
    f.ret()
