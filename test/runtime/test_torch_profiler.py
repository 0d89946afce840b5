"""torch.profiler has a row for each launch that a call makes."""

import pytest
import torch
import torch.nn.functional as F
from agreement import TARGETS, assert_same, compiled, noise

import npucc
from npucc.runtime.errors import KernelError


def profiled(call):
    whole = torch.profiler.record_function("whole")
    with torch.profiler.profile(record_shapes=True) as profile, whole:
        result = call()
    events = sorted(profile.events(), key=lambda each: each.time_range.start)
    return result, [each for each in events if each.name.startswith("npucc::")]


def model(x):
    return F.max_pool2d(x @ x, 2).softmax(0)


@pytest.mark.parametrize("target", TARGETS)
def test_a_program_shows_its_launches_in_order(target):
    x = noise(3, 64, 64)
    program = npucc.compile(model, (x,), target=target)
    result, rows = profiled(lambda: program(x))
    assert torch.equal(result, program(x))
    plan = program.plan
    assert [row.kwinputs["kernel"] for row in rows] == [
        plan.kernels[launch.kernel].name for launch in plan.launches
    ]
    assert "bmm" in rows[0].name and "softmax" in rows[-1].name
    assert "test_torch_profiler.py:" in rows[0].kwinputs["sources"]
    assert {row.cpu_parent.name for row in rows} == {"whole"}


def test_torch_compile_shows_writes_and_both_passes():
    def step(x, count):
        count.add_(1)
        return x.sin().sum()

    x, count, fast = noise(5).requires_grad_(), torch.zeros(()), compiled(step)
    fast(x, count).backward()
    _, rows = profiled(lambda: fast(x, count).backward())
    assert {"sin", "add", "cos"} <= {op for row in rows for op in row.name[7:].split("+")}
    assert count == 2
    assert_same(x.grad, 2 * x.detach().cos())


def test_a_loop_has_rows_for_each_trip():
    def halved(x):
        return torch.while_loop(lambda x: x.sum() > 1, lambda x: (x / 2,), (x,))[0]

    program = npucc.compile(halved, (torch.ones(1),))
    _, rows = profiled(lambda: program(torch.tensor([8.0])))
    assert sum("div" in row.name for row in rows) == 3


def test_a_kernel_that_fails_ends_its_row():
    table, fine = noise(4, 3), torch.tensor([1])
    program = npucc.compile(F.embedding, (fine, table))

    def calls():
        with pytest.raises(KernelError):
            program(torch.tensor([9]), table)
        program(fine, table)

    assert [row.cpu_parent.name for row in profiled(calls)[1]] == ["whole"] * 2
