"""Programs across forks, threads, signals and floating-point modes."""

import contextlib
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import npucc
from npucc.runtime.arrays import NumpyArrays
from npucc.runtime.errors import InputError
from npucc.runtime.native import jit

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
SHAPE = 256, 512


class Counters(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.zeros(SHAPE))
        self.register_buffer("second", torch.zeros(SHAPE))

    def forward(self, x):
        self.first.add_(1)
        self.second.add_(1)
        return x.mul_(2).sum()


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def artifact():
    return npucc.compile(Counters(), (torch.ones(SHAPE),)).artifact


@pytest.fixture
def program(artifact):
    return npucc.Program(artifact)


def ones():
    return np.ones(SHAPE, np.float32)


def copied_to_fit():
    """An argument for which nothing is written in place, and the new values are copied back."""
    return np.asfortranarray(ones())


def calls_of(program):
    """Fails if a call has been applied only in part."""
    (calls,) = np.unique(list(program.buffers.values()))
    return calls


def succeeds_in_child(action):
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            action()
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


def after_the_first_write(monkeypatch, action):
    actions = [action]

    def assign(self, destination, source):
        np.copyto(destination, source)
        if actions and not destination.flags.c_contiguous:
            actions.pop()()

    monkeypatch.setattr(NumpyArrays, "assign", assign)


def test_a_child_copies_tensors_without_its_parents_threads(program):
    def work():
        for x in (ones(), np.asfortranarray(ones())):
            program(torch.from_numpy(x))
            assert (x == 2).all() and torch.get_num_threads() == 2

    work()
    assert succeeds_in_child(work)


def test_a_fork_in_the_middle_of_a_call_leaves_whole_buffers_and_no_lock(program, monkeypatch):
    paused, forked = threading.Event(), threading.Event()
    after_the_first_write(monkeypatch, lambda: (paused.set(), forked.wait()))

    def work():
        assert calls_of(program) == 1
        program(ones())
        assert calls_of(pickle.loads(pickle.dumps(program))) == 2

    with ThreadPoolExecutor(1) as pool:
        pool.submit(program, copied_to_fit())
        paused.wait()
        succeeded = succeeds_in_child(work)
        forked.set()
    assert succeeded and calls_of(program) == 1


def test_a_fork_waits_for_kernels_that_write_in_place(program):
    done = threading.Event()

    def call():
        while not done.is_set():
            program(ones())

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(call)
        succeeded = all(succeeds_in_child(lambda: calls_of(program)) for _ in range(5))
        done.set()
    assert succeeded and calling.result() is None


def test_a_child_links_code_while_its_parent_does(artifact):
    done = threading.Event()
    code = artifact.method().plans[0].kernels[0].files["kernel.o"]

    def link():
        while not done.is_set():
            jit.Linker().link(code, "npucc_kernel")

    with ThreadPoolExecutor(1) as pool:
        linking = pool.submit(link)
        succeeded = all(
            succeeds_in_child(lambda: npucc.Program(artifact)(ones())) for _ in range(5)
        )
        done.set()
    assert succeeded and linking.result() is None


def test_threads_take_turns_and_copies_are_whole(program):
    def work(_):
        program(ones())
        return calls_of(pickle.loads(pickle.dumps(program)))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, range(24))) == calls_of(program) == 24


def test_ctrl_c_between_two_writes_leaves_none_undone(program, monkeypatch):
    after_the_first_write(monkeypatch, lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        program(x := copied_to_fit())
    assert calls_of(program) == 1 and (x == 2).all()


def test_an_input_that_cannot_be_written_is_refused_before_anything_changes(program):
    with torch.inference_mode():
        program(frozen := torch.ones(SHAPE))
    for value in (frozen, np.float32(1), np.broadcast_to(np.float32(1), SHAPE)):
        with pytest.raises(InputError, match="read-only"):
            program(value)
    assert calls_of(program) == 1 and (frozen == 2).all()


class Distances(torch.nn.Module):
    """One kernel whose work is the square of its memory."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls.add_(1)
        return (x[:, None] - x).abs().sum(1)


@contextlib.contextmanager
def alarms(handler):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize(("target", "threads"), [("cpu", 1), ("cpu", 2), ("ascend910b", 1)])
def test_signals_are_handled_within_one_endless_kernel(target, threads, tmp_path):
    """The first handler returns, and the call goes on. The second ends it."""
    shapes = ({0: torch.export.Dim("length")},)
    program = npucc.compile(Distances(), (torch.ones(512),), target=target, dynamic_shapes=shapes)
    torch.set_num_threads(threads)
    small, path = torch.arange(40.0), tmp_path / "saved.npu"
    program(small)
    handlers = iter([lambda *_: program.save(path), signal.default_int_handler])
    x = torch.ones(1 << 22)
    with (
        pytest.raises(KeyboardInterrupt),
        alarms(lambda *args: next(handlers, lambda *_: None)(*args)),
    ):
        program(x)
    assert program.buffers["calls"] == npucc.load(path).buffers["calls"] == 1
    torch.testing.assert_close(program(small), Distances()(small))


class LateDistances(Distances):
    def forward(self, x):
        self.calls.add_(1)
        return (x[:, None] * self.calls - x).abs().sum(1)


def test_a_signal_after_the_first_write_waits_for_the_last():
    model = LateDistances()
    model.register_buffer("sums", torch.zeros(60_000))
    model.register_forward_hook(lambda module, _, sums: module.sums.copy_(sums)[0] * 1)
    program, seen = npucc.compile(model, (x := torch.arange(60_000.0),)), []
    with alarms(
        lambda *_: seen.append((program.buffers["calls"] + 0, program.buffers["sums"].all()))
    ):
        program(x)
    assert all(calls == is_whole for calls, is_whole in seen) and program.buffers["sums"].all()


def test_helpers_flush_denormals_as_the_caller_does_and_only_meanwhile():
    tiny = torch.full((1 << 21,), 1e-39)
    program, eager = npucc.compile(lambda x: x * 1.5, (tiny,)), (tiny * 1.5).view(torch.int32)
    program(tiny)
    try:
        assert torch.set_flush_denormal(True)
        assert not any(program(tiny).view(torch.int32).any() for _ in range(20))
    finally:
        torch.set_flush_denormal(False)
    for function in (program, lambda x: x * 1.5):
        assert torch.equal(function(tiny).view(torch.int32), eager)
