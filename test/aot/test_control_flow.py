"""Branches and loops ahead of time."""

import contextlib
import copy
import signal
import threading

import pytest
import torch
from agreement import TARGETS
from torch import cond, nn, tensor, while_loop
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

import npucc
from npucc.runtime.errors import KernelError, UnsupportedError
from npucc.tools import inspection
from npucc.tools.profiling import profile

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


def assert_calls_match(function, expected, calls, **options):
    """`expected` is plain Python, which takes no time to trace."""
    program = npucc.compile(function, calls[0], **options)
    for call in calls:
        torch.testing.assert_close(program(*call), expected(*call))
    return program


def collatz(n):
    def step(count, n):
        return count + 1, cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,))

    return while_loop(lambda _, n: n != 1, step, (torch.zeros_like(n), n))[0]


@pytest.fixture(scope="module", params=TARGETS)
def collatz_program(request):
    return npucc.compile(collatz, (tensor(6),), target=request.param)


def test_a_branch_in_a_loop_survives_a_file(collatz_program, tmp_path):
    collatz_program.save(tmp_path / "collatz.npu")
    loaded = npucc.load(tmp_path / "collatz.npu")
    assert [loaded(tensor(n)).item() for n in (6, 1, 2, 7)] == [8, 0, 1, 16]


@contextlib.contextmanager
def interrupted_by_a_thread():
    """Which runs only if the call lets go of the GIL."""
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        yield


def test_ctrl_c_ends_an_endless_loop(collatz_program):
    with interrupted_by_a_thread():
        collatz_program(tensor(0))
    assert collatz_program(tensor(4)) == 2


class Spinner(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", tensor(0))

    def forward(self, x):
        self.calls += 1
        return while_loop(lambda x: x.amax() > 0, lambda x: (x.sin().abs() + x,), (x,))[0]


def test_an_interrupted_loop_on_several_threads_has_written_no_state():
    x = torch.ones(1 << 18)
    program = npucc.compile(Spinner(), (x,))
    with interrupted_by_a_thread():
        program(x)
    assert program.buffers["calls"] == 0
    assert program(-x).equal(-x) and program.buffers["calls"] == 1


def test_inspect_and_profile_show_the_control_flow(collatz_program):
    lines = inspection.as_text(collatz_program.artifact).splitlines()
    words = [line for line in lines if line.strip() in ("while", "do", "if", "else")]
    assert words == ["while", "do", "    if", "    else"]
    runs = {each.runs for each in profile(collatz_program, (tensor(6),)).launches}
    assert runs == {1, 9, 8, 6, 2}  # outside, the test, the body, and each side


def test_check_blames_the_loop_that_differs():
    def halved(limit):
        return lambda x: while_loop(lambda x: x.norm() > limit, lambda x: (x / 2,), (x + 1,))[0] + 1

    program = npucc.compile(halved(1), (X,))
    assert npucc.check(program, halved(1), (X,)).passed
    kernels = npucc.check(program, halved(0.1), (X,)).kernels
    assert next(x for x in kernels if x.comparison and not x.comparison.passed).kernel == "while"


@pytest.mark.parametrize("target", TARGETS)
def test_a_counter_indexes_and_a_size_decides(target):
    def running_sums(x):
        def step(i, total, rows):
            rows = rows.clone()
            rows[i] = total + i // 2
            return i + 1, total + x[i], rows

        start = 0, torch.zeros(4), torch.zeros_like(x)
        count, total, rows = while_loop(lambda i, *_: i < x.shape[0], step, start)
        sides = lambda _: tensor([1.0, 2, 3, 4]), lambda total: total.clone()
        return cond(x.shape[0] > 4, *sides, (total,)) * count, rows

    def expected(x):
        total = tensor([1.0, 2, 3, 4]) if len(x) > 4 else x.sum(0)
        return total * len(x), x.cumsum(0) - x + torch.arange(len(x))[:, None] // 2

    calls, shapes = [(X,), (X[:2],), (X.repeat(2, 1),)], ({0: Dim.DYNAMIC},)
    assert_calls_match(running_sums, expected, calls, target=target, dynamic_shapes=shapes)


def test_nested_loops_swap_what_they_carry_and_keep_what_they_close_over():
    def fibonacci(x, trips):
        scale = x.sin()

        def outer(left, a, b):
            inner = while_loop(lambda j, _: j < 2, lambda j, c: (j + 1, c * scale + j), (0, a / 2))
            return left - 1, b.clone(), inner[1] + b.flip(0)

        return while_loop(lambda left, *_: left > 0, outer, (trips, x, x + 1))[1:]

    def expected(x, trips):
        a, b = x, x + 1
        for _ in range(trips):
            a, b = b, a / 2 * x.sin() ** 2 + 1 + b.flip(0)
        return a, b

    assert_calls_match(fibonacci, expected, [(X, tensor(trips)) for trips in (3, 0, 1, 4)])


def test_scan_and_map():
    def function(x):
        total, before = scan(lambda total, row: (total + row, total.clone()), torch.zeros(4), x)
        return before, map_rows(lambda row, total: row / total, x, total)

    def expected(x):
        return x.cumsum(0) - x, x / x.sum(0)

    assert_calls_match(function, expected, [(X,), (X[:3],)], dynamic_shapes=({0: Dim.DYNAMIC},))


class Walker(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        self.register_buffer("state", torch.zeros(8, 64))

    def forward(self, path):
        self.state += 1
        doubled = self.linear.weight * 2

        def step(i, x):
            torch._assert_async(path[i] != 3, "three is forbidden")
            return i + 1, (x @ doubled.t() + self.state.index_select(0, path[i])).tanh()

        return while_loop(lambda i, _: i < len(path), step, (0, self.state.clone()))[1]


@pytest.mark.parametrize("target", TARGETS)
def test_weights_are_folded_once_and_a_failure_in_a_body_writes_no_state(target):
    model, path = Walker().requires_grad_(False), tensor([1, 7, 0])
    program, x = npucc.compile(copy.deepcopy(model), (path,), target=target), torch.ones(8, 64)
    assert program.artifact.weight_bytes == model.linear.weight.nbytes
    for bad, message in ((8, "index out of range"), (3, "three is forbidden")):
        with pytest.raises(KernelError, match=message):
            program(tensor([1, 2, bad]))
    assert not program.buffers["state"].any()
    for _ in path:
        x = (x @ model.linear.weight.t() * 2 + 1).tanh()
    torch.testing.assert_close(program(path), x)
    assert (program.buffers["state"] == 1).all()


def test_refusals_name_their_causes():
    def function(x):
        rows = cond(x.sum() > 0, lambda x: x[:2].clone(), lambda x: x * 2, (x,))
        waves = cond(x.sum() > 1, lambda x: torch.fft.fft(x).abs(), torch.sin, (x,))
        return rows, waves, while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x + 1), (0, x))

    with pytest.raises(UnsupportedError) as refusal:
        npucc.compile(function, (X,))
    for cause in ("shape or layout of its result", "in its body, aten._fft_r2c", "Python number"):
        assert cause in str(refusal.value)
    assert "test_control_flow.py" in str(refusal.value)
