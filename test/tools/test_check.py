"""`npucc.check` passes what is right, and points at the kernel that is wrong."""

import contextlib
import copy
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import npucc
from npucc.runtime.errors import InputError, OptionError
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

    right, wrong = (npucc.compile(model, (x,)) for model in (Chain(), Corrupted()))
    changed = [a.files != b.files for a, b in zip(right.plan.kernels, wrong.plan.kernels)]
    corrupted = changed.index(True)
    kernels = list(right.plan.kernels)
    kernels[corrupted] = replace(kernels[corrupted], files=wrong.plan.kernels[corrupted].files)
    method = replace(right.artifact.method(), plan=replace(right.plan, kernels=tuple(kernels)))
    program = npucc.Program(replace(right.artifact, methods=(method,)))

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
        ([-1e9, 0.5], [-1e9, 0.0], False),
        ([1e-30, 0.0], [0.0, 0.0], False),
        ([2e-5, 2e-5], [1e-5, 3e-5], False),
        ([2**60], [2**60 + 1], False),
        ([[1.0]], [1.0], False),
        ([1], [1.0], False),
    ],
)
def test_what_counts_as_a_match(got, expected, passes):
    assert compare("", torch.tensor(got), torch.tensor(expected), None).passed == passes


def column(position, value, elsewhere=1.0):
    return torch.full((40,), elsewhere).index_fill(0, torch.tensor(position), value)


COLUMNS = torch.arange(40)
DISGUISES = {
    "plain": lambda y: y,
    "tiny": lambda y: y * 1e-20,
    "huge": lambda y: y * 1e30,
    "masked column": lambda y: y.masked_fill(COLUMNS == 0, -1e9),
    "nearly all masked": lambda y: y.masked_fill(COLUMNS != 7, -1e9),
    "infinite mask": lambda y: y.masked_fill(COLUMNS > 9, -math.inf),
    "mostly added mask": lambda y: y - 1e4 * (COLUMNS > 9),
    "huge column": lambda y: y * column(0, 1e8),
    "mostly huge columns": lambda y: y * torch.where(COLUMNS > 9, 1e6, 1.0),
    "relu": torch.relu,
    "dead columns": lambda y: (y * torch.where(COLUMNS > 35, 1e-30, 1.0)).relu(),
    "nan column": lambda y: y * column(0, math.nan),
}
NEED_ROWS = {
    "tiny column": lambda y: y * column(7, 1e-7),
    "graded columns": lambda y: y * 3.0**COLUMNS,
    "graded rows": lambda y: y * 10.0 ** torch.arange(len(y))[:, None],
}


@pytest.mark.parametrize(
    ("rows", "disguise"),
    [
        pytest.param(rows, f, id=f"{rows} {name}")
        for name, f in DISGUISES.items()
        for rows in (1, 12)
    ]
    + [pytest.param(12, f, id=name) for name, f in NEED_ROWS.items()],
)
def test_no_scale_hides_a_wrong_element_row_or_column(rows, disguise):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 256), torch.randn(256, 40) / 16
    exact, eager = x.double() @ weight.double(), x @ weight
    right = x[:, 100:] @ weight[100:] + x[:, :100] @ weight[:100]
    noise = (disguise(eager) - disguise(exact)).abs()
    assert compare("", disguise(right), disguise(eager), None, noise).passed
    for where in [(0, 7), (0,), (..., 7)]:
        wrong = right.clone()
        wrong[where] = wrong[where].clamp(min=0) + 0.02
        assert not compare("", disguise(wrong), disguise(eager), None, noise).passed


class Head(torch.nn.Module):
    def __init__(self, after):
        super().__init__()
        self.up, self.down, self.after = torch.nn.Linear(24, 96), torch.nn.Linear(96, 40), after

    def forward(self, x):
        return self.after(self.down(torch.nn.functional.gelu(self.up(x))))


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [
        (torch.float64, 1.000001),
        (torch.float32, 1.005),
        (torch.float16, 1.02),
        (torch.bfloat16, 1.1),
    ],
)
def test_each_dtype_tells_rounding_from_a_wrong_channel(dtype, factor):
    torch.manual_seed(0)
    model, x = Head(torch.nn.LayerNorm(40)).to(dtype), torch.randn(64, 24, dtype=dtype)
    program = npucc.compile(model, (x,))
    assert npucc.check(program, model, (x,)).passed
    model.after.weight.data[7] = factor
    assert not npucc.check(program, model, (x,)).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_that_are_mostly_rounding_pass_and_say_so(dtype):
    def after(y):
        return torch.nn.functional.layer_norm(y, (40,)).mean(1), torch.nn.functional.gelu(
            y - COLUMNS / 5
        )

    torch.manual_seed(0)
    model, x = Head(after).to(dtype), torch.randn(64, 24, dtype=dtype)
    program = npucc.compile(model, (x,))
    report = npucc.check(program, model, (x,))
    assert report.passed and "eager's own rounding" in str(report)
    assert not npucc.check(program, model, (x,), tolerance=0).passed
    model.after = lambda y: (after(y)[0] + 1e-5, after(y)[1])
    assert not npucc.check(program, model, (x,)).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_zero_that_is_exact_by_luck_allows_rounding_and_no_more(dtype):
    x, eps = torch.tensor([1.0, 2.0, -3.0], dtype=dtype), torch.finfo(dtype).eps
    for offset, passes in [(2 * eps, True), (1e4 * eps, False)]:
        program = npucc.compile((lambda by: lambda x: x.sum() + by)(offset), (x,))
        assert npucc.check(program, lambda x: x.sum(), (x,)).passed == passes
    program = npucc.compile(lambda x: x - x.floor() + 1e-3, (x,))
    assert not npucc.check(program, lambda x: x - x.floor(), (x,)).passed


def test_results_are_matched_by_name_and_structure():
    x = torch.arange(3.0)
    program = npucc.compile(lambda x: {"a": x + 1, "b": x + 2}, (x,))
    assert npucc.check(program, lambda x: {"b": x + 2, "a": x + 1}, (x,)).passed
    for wrong in [
        lambda x: {"b": x + 1, "a": x + 2},
        lambda x: (x + 1, x + 2),
        lambda x: {"a": x + 1, "b": (x + 2).double()},
        lambda x: {"a": x + 1, "b": x.add_(2)},
    ]:
        assert not npucc.check(program, wrong, (x,)).passed


class Tally(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        if self.step:
            self.total = self.total + self.step * x
        return x * 2


def test_wrong_buffers_are_found():
    x = torch.ones(3)
    programs = {step: npucc.compile(Tally(step), (x,)) for step in (0, 1)}
    for ours, program in programs.items():
        for theirs in (0, 1, 2):
            model = Tally(theirs)
            total = model.total
            assert npucc.check(program, model, (x,)).passed == (ours == theirs)
            assert model.total is total and not total.any()
    programs[1](x)
    report = npucc.check(programs[1], Tally(1), (x,))
    assert [each.name for each in report.outputs if not each.passed] == ["total before the call"]
    (model := Tally(1))(x)
    assert npucc.check(programs[1], model, (x,)).passed
    assert (programs[1].buffers["total"] == 1).all()
    with pytest.raises(InputError, match="buffer total, but the model has none"):
        npucc.check(programs[1], lambda x: x * 2, (x,))


class Restless(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.seen = torch.nn.BatchNorm1d(3), 0, []

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.seen.append(random.random() + np.random.rand())
            self.norm.bias.add_(1)
            self.cache = x = torch.dropout(x.mul_(2), 0.5, True)
        return self.norm(x)


@pytest.mark.filterwarnings("ignore:.*assigned during export")
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_a_model_that_changes_everything_is_left_as_it_was(wrap):
    def observed():
        generators = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]
        return copy.deepcopy((x, model.state_dict(), model.calls, model.seen, generators))

    model, x = Restless(), torch.arange(12.0).view(4, 3)
    program = npucc.compile(model.eval(), (x,))
    model.train()
    before = observed()
    with contextlib.suppress(npucc.NpuccError):
        assert not npucc.check(program, wrap(model), (x,)).passed
    torch.testing.assert_close(observed(), before, rtol=0, atol=0)
    assert model.training and not hasattr(model, "cache")


def test_any_array_that_the_program_takes_is_checked_and_any_misuse_is_named():
    model, x = torch.nn.Linear(3, 2), np.arange(12, dtype=np.float32).reshape(4, 3)
    program = npucc.compile(model, (x,))
    for form in (x.astype(">f4"), x[::-1], np.asfortranarray(x), np.broadcast_to(x[0], x.shape)):
        assert npucc.check(program, model, form).passed
    for arguments, message in [
        ((model, program, (x,)), "first argument is a Linear"),
        ((program, program, (x,)), "not a Program"),
        ((program, "model.pt2", (x,)), "not a str"),
        ((program, model), "takes .input."),
        ((program, model, (x,), "cpu"), "kwargs"),
        ((program, model, (x.astype(str),)), "dtype"),
        ((program, model, (x.tolist(),)), "must be a NumPy array"),
        ((program, model, (x[1:],)), "shape"),
        ((program, torch.nn.Linear(5, 2), (x,)), "the model failed"),
    ]:
        with pytest.raises(InputError, match=message):
            npucc.check(*arguments)
    for tolerance in (math.nan, math.inf, -1, "loose"):
        with pytest.raises(OptionError, match="tolerance"):
            npucc.check(program, model, (x,), tolerance=tolerance)
