"""`npucc.check` passes what is right, and points at the kernel that is wrong."""

import copy
import math
from dataclasses import replace

import pytest
import torch

import npucc
from npucc.tools.comparison import compare


class Chain(torch.nn.Module):
    """Three norms across alternating axes, which cannot share a kernel."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Softmax(1)
        self.second = torch.nn.LogSoftmax(0)
        self.third = torch.nn.LayerNorm(200)

    def forward(self, x):
        return self.third(self.second(self.first(x) * 100))


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(300, 200)


@pytest.mark.parametrize("target", ["cpu", "ascend910b"])
def test_a_right_program_passes_at_any_size(x, target):
    shapes = ({0: torch.export.Dim("rows")},)
    program = npucc.compile(Chain(), (x,), target=target, dynamic_shapes=shapes)
    report = npucc.check(program, Chain(), (x[:40].numpy(),))
    assert report.passed and report.first_failure is None
    assert "third" in {row.origin.module for row in report.kernels if row.comparison}
    assert "PASSED" in str(report)


def test_a_corrupted_kernel_is_the_first_to_be_marked(x):
    class Corrupted(Chain):
        def forward(self, x):
            return self.third(self.second(self.first(x) * 90))

    right, wrong = (npucc.compile(model, (x,)).artifact for model in (Chain(), Corrupted()))
    changed = [a.files != b.files for a, b in zip(right.plan.kernels, wrong.plan.kernels)]
    corrupted = changed.index(True)
    kernels = list(right.plan.kernels)
    kernels[corrupted] = replace(kernels[corrupted], files=wrong.plan.kernels[corrupted].files)
    program = npucc.Program(replace(right, plan=replace(right.plan, kernels=tuple(kernels))))

    report = npucc.check(program, Chain(), (x,))
    assert not report.passed
    assert report.first_failure.kernel == kernels[corrupted].name
    (line,) = [line for line in str(report).splitlines() if "first out of tolerance" in line]
    assert kernels[corrupted].name in line and ".py:" in line


def test_a_changed_weight_is_traced_to_its_module(x):
    model = Chain()
    program = npucc.compile(model, (x,))
    model.third.bias.data[7] = 0.01
    report = npucc.check(program, model, (x,))
    assert not report.passed and report.first_failure.origin.module == "third"
    assert npucc.check(program, model, (x,), tolerance=0.1).passed


def test_checking_changes_nothing(x):
    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(200)).train()
    program = npucc.compile(model, (x,))
    before = copy.deepcopy((x, model.state_dict(), dict(program.buffers)))
    report = npucc.check(program, model, (x,))
    assert report.passed
    assert {"input", "1.running_var"} <= {each.name for each in report.outputs}
    torch.testing.assert_close((x, model.state_dict(), dict(program.buffers)), before)


@pytest.mark.parametrize(
    ("got", "expected", "passes"),
    [
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 1.0001], True),
        ([math.nan, 1.0], [1.0, 1.0], False),
        ([1.0, 1.0], [math.nan, 1.0], False),
        ([-math.inf], [math.inf], False),
        ([-3e38, 1.0], [-3e38, 2.0], False),
        ([2e-5, 2e-5], [1e-5, 3e-5], False),
        ([2**60], [2**60 + 1], False),
        ([[1.0]], [1.0], False),
        ([1], [1.0], False),
    ],
)
def test_what_counts_as_a_match(got, expected, passes):
    assert compare("", torch.tensor(got), torch.tensor(expected), None).passed == passes
