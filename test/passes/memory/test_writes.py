"""Writes to inputs and buffers happen in place, cost what they write, and are all or nothing."""

import signal
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest
import torch
import vendor

import npucc
from npucc.dynamo import regions
from npucc.runtime.errors import InputError, KernelError
from npucc.runtime.simulator.executor import Simulator
from npucc.tools.call_memory import CallMemory
from npucc.tools.profiling import profile

ROWS, WIDTH = 40, 19


def data_positions(x, y, at, v):
    x.index_copy_(1, at, v)
    x.index_add_(1, at % 2, v)
    y[:, at] += v
    y.scatter_(1, at[None, :, None].expand(1, 3, 5), v)
    return x[:, :8] + y[:, :8]


def slices(x, y, at, v):
    before = x[:, 5].clone()
    x[:, 4:7] = v
    x[1, 6:12:2, 3:] += v[0, :, 3:]
    y[:, -1] = y[:, 0]
    y[:, 1:4] = y[:, :3] * 2
    return before + x[:, 5], y[:, 2] - x[:, 6]


def views(x, y, at, v):
    x[1].index_copy_(0, at, v[0])
    x[0, 2:30].index_fill_(0, at, 7)
    y.transpose(0, 1)[3] = v[:, 0]
    y.view(-1)[5:9] = 1


def swap(x, y, at, v):
    kept = x[0, 1].clone()
    x[0, 1] = y[1, 2]
    y[1, 2] = kept


def whole(x, y, at, v):
    old = x * 3
    x.mul_(0.5).add_(y)
    y.sub_(y.amax(-1, keepdim=True))
    v.copy_(v.flip(1))
    return old + x, y.amin(1)


def around_a_product(x, y, at, v):
    before = v @ x.mT
    x.index_copy_(1, at, v)
    y += y @ x[:, :WIDTH]
    return before + v @ x.mT


def from_a_product(x, y, at, v):
    v.copy_(x[:, :3] @ y[:, :WIDTH] + 1)
    x[:, 2:5] = y[:, :3] @ y[:, :WIDTH]


def checked_afterwards(x, y, at, v):
    x[0, 0, :3] = at
    y[:, 3] = 0
    return v[0, x[0, 0, 2:3].long()]


PARTIAL = [data_positions, slices, views, swap]
ALL = [*PARTIAL, whole, around_a_product, from_a_product, checked_afterwards]


def arguments(rows=ROWS, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    x, y, v = (
        torch.randint(-3, 4, (2, n, WIDTH), generator=generator).to(dtype) for n in (rows, rows, 3)
    )
    return [x, y, torch.tensor([7, 3, 1]), v]


def assert_as_eager(compiled, function, **options):
    ours, theirs = arguments(**options), arguments(**options)
    torch.testing.assert_close(compiled(*ours), function(*theirs), rtol=0, atol=0)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert [x._version > 0 for x in ours] == [x._version > 0 for x in theirs]


@pytest.mark.parametrize("function", ALL)
def test_under_torch_compile(function):
    assert_as_eager(torch.compile(function, backend="npucc", options={"fallback": False}), function)


@pytest.mark.parametrize("function", ALL)
def test_on_the_simulator(function):
    program = npucc.compile(function, tuple(arguments()), target="ascend910b")
    assert_as_eager(program, function)
    if function is data_positions:
        for launch in (each for each in program.plan.launches if each.ties):
            vendor.accepted(program.plan.kernels[launch.kernel])


@pytest.mark.parametrize(("target", "dtype"), [("cpu", torch.bfloat16), ("ascend910b", torch.half)])
@pytest.mark.parametrize("function", PARTIAL[1:3])
def test_the_bytes_moved_do_not_grow_with_the_tensor(function, target, dtype):
    rows = {1: torch.export.Dim("rows", min=32)}
    example, shapes = tuple(arguments(dtype=dtype)), (rows, rows, None, None)
    program = npucc.compile(function, example, target=target, dynamic_shapes=shapes)
    assert_as_eager(program, function, rows=33, dtype=dtype)
    short, long = (profile(program, arguments(n, dtype)).launches for n in (64, 4096))
    assert [each.moved_bytes for each in short] == [each.moved_bytes for each in long]


class Cache(torch.nn.Module):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("keys", torch.zeros(2, length, WIDTH))

    def forward(self, at, v, pick):
        self.calls += 1
        self.keys.index_copy_(1, at, v)
        return self.keys[:, :8].index_select(2, pick)


def test_a_cache_costs_the_simulator_the_same_at_any_length():
    args = *arguments()[2:], torch.tensor([2])
    programs = [npucc.compile(Cache(length), args, target="ascend910b") for length in (64, 8192)]
    short, long = (sum(each.moved_bytes for each in profile(p, args).launches) for p in programs)
    assert short == long < 4 * args[1].nbytes + 2000
    report = npucc.check(programs[0], Cache(64), args)
    assert report.passed and "index_copy" in str(report)


@pytest.fixture(scope="module", params=["cpu", "ascend910b"])
def cache(request):
    args = *arguments()[2:], torch.tensor([2])
    return npucc.compile(Cache(ROWS), args, target=request.param).artifact


@pytest.mark.parametrize(("at", "pick"), [([1, 2, ROWS], [0]), ([1, 2, 3], [WIDTH])])
def test_a_call_that_fails_has_written_nothing(cache, at, pick):
    program = npucc.Program(cache)
    with pytest.raises(KernelError, match="out of range"):
        program(torch.tensor(at), arguments()[3], torch.tensor(pick))
    assert not any(buffer.any() for buffer in program.buffers.values())


def picks_from_its_updates(x, y, at, v):
    x.index_copy_(1, at, v)
    x[:, 2:4] += x[:, 7:8]
    y.index_add_(1, at[[0, 0, 1]], x[:, :3])
    picked = v[0, y[0, 7, :1].long() - 100].sum()
    at += 1
    return v[1, (picked * 0).long().view(1)]


@pytest.mark.parametrize("target", ["cpu", "ascend910b"])
def test_an_update_that_a_check_needs_is_made_in_place_and_undone_if_that_fails(target):
    def given(pick):
        x, y, at, v = arguments(rows=2048)
        x[0, 0, 0], x[0, 1, 0], v[0, 2, 0], y[0, 7, 0] = 0, 0, 0, 100 + pick
        return [x, y, at, v]

    program = npucc.compile(picks_from_its_updates, tuple(given(1)), target=target)
    assert program.plan.layout().arena_bytes < given(1)[0].nbytes / 8
    ours, theirs = given(1), given(1)
    torch.testing.assert_close((program(*ours), ours), (picks_from_its_updates(*theirs), theirs))
    with pytest.raises(KernelError, match="out of range"):
        program(*(ours := given(5)))
    torch.testing.assert_close(ours, given(5), rtol=0, atol=0)


def test_a_graph_that_fails_in_eager_code_has_written_nothing():
    def function(x, y, at, v):
        x[:, 3] = 1
        return torch.linalg.cholesky(x[0, :4, :4] * 0)

    ours = arguments()
    with pytest.warns(match="cholesky"), pytest.raises(torch.linalg.LinAlgError):
        torch.compile(function, backend="npucc")(*ours)
    torch.testing.assert_close(ours, arguments())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_after_the_first_write_waits_for_the_last(monkeypatch, request, number):
    request.addfinalizer(partial(signal.signal, number, signal.getsignal(number)))
    signal.signal(number, signal.default_int_handler)
    program, launch = npucc.compile(swap, tuple(arguments()), target="ascend910b"), Simulator.launch

    def interrupted(executor, kernel, *rest):
        launch(executor, kernel, *rest)
        if kernel == program.plan.launches[program.plan.first_write].kernel:
            signal.raise_signal(number)

    monkeypatch.setattr(Simulator, "launch", interrupted)
    ours, theirs = arguments(), arguments()
    with pytest.raises(KeyboardInterrupt):
        program(*ours)
    swap(*theirs)
    torch.testing.assert_close(ours, theirs)


def test_an_argument_in_another_layout_is_written_too():
    program, ours, theirs = npucc.compile(swap, tuple(arguments())), arguments(), arguments()
    ours[1] = ours[1].mT.contiguous().mT
    program(*ours)
    swap(*theirs)
    torch.testing.assert_close(ours, theirs)


def test_a_large_input_at_an_odd_address_is_overwritten():
    memory, source = torch.zeros(1 + (1 << 22)), torch.ones(1 << 22)
    torch.compile(lambda x, y: x.copy_(y * 2), backend="npucc")(memory[1:], source)
    assert memory[0] == 0 and (memory[1:] == 2).all()


def test_autograd_sees_a_write():
    weight, x = torch.ones(5, requires_grad=True), torch.ones(5)
    loss = (weight * x).sum()
    torch.compile(lambda x: x.add_(1).sum(), backend="npucc")(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_returning_the_input_or_a_view_of_it_copies_nothing(monkeypatch):
    def function(x, y, at, v):
        return x.index_copy_(1, at, v), x[:, 2:5]

    plans, build = [], regions.executor_for
    monkeypatch.setattr(
        regions, "executor_for", lambda plan, _: plans.append(plan) or build(plan, {})
    )
    assert_as_eager(compiled := torch.compile(function, backend="npucc"), function)
    ours = arguments()
    assert compiled(*ours)[1].data_ptr() == ours[0][:, 2:5].data_ptr()
    program = npucc.compile(lambda *args: function(*args)[0], tuple(ours))
    assert program(*ours) is ours[0]
    assert [plan.outputs for plan in (*plans, program.plan)] == [(0,), (0,)]


def test_an_argument_that_is_one_of_the_buffers_is_refused():
    program = npucc.compile(Cache(3), (at := torch.arange(3), arguments()[3], at))
    with pytest.raises(InputError, match="writes to keys, which overlaps v"):
        program(at.numpy(), program.buffers["keys"], at.numpy())


def test_a_nested_tensor_is_refused_after_a_good_call():
    program = npucc.compile(lambda a: a + 1, (x := torch.ones(2, 3),))
    program(x)
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError):
        program(torch.nested.nested_tensor([x[0], x[0, :2]]))


def test_a_profile_waits_for_a_call_in_another_thread_and_borrows_no_buffer(cache):
    program, args = npucc.Program(cache), (*arguments()[2:], torch.tensor([2]))
    with ThreadPoolExecutor(1) as pool:
        with program._state._lock:
            memory = pool.submit(CallMemory, program, args, {})
            assert not wait([memory], timeout=0.1).done
        memory.result()
    assert not program._state._lent


def test_a_value_that_is_copied_into_a_buffer_keeps_a_place_of_its_own():
    class Distances(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sums", torch.zeros(2000))

        def forward(self, x):
            return self.sums.copy_((x[:, None] - x).abs().sum(1))[0] * 1

    model, x = Distances(), torch.arange(2000.0)
    program = npucc.compile(model, (x,))
    assert all(len(set(each.results)) == len(each.results) for each in program.plan.launches)
    torch.testing.assert_close(program(x), model(x))
    torch.testing.assert_close(torch.from_numpy(program.buffers["sums"]), model.sums)
