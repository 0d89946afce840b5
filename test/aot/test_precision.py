"""`precision=` keeps a model close to eager in fewer bytes, and makes no garbage of odd values."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import npucc
from npucc.dialects.cpus import host_level
from npucc.runtime.errors import InputError, OptionError

ERRORS = {"bf16": 6e-3, "f16": 1e-3, "int8": 2e-2, "int4": 0.16}
BYTES = {"bf16": 2.1, "f16": 2.1, "int8": 1.15, "int4": 0.7}

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


def bytes_a_weight(program, model):
    return program.artifact.weight_bytes / sum(each.numel() for each in model.parameters())


def mlp(width=128):
    return nn.Sequential(nn.Linear(width, 256), nn.GELU(), nn.Linear(256, 192))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(512, 96), nn.Linear(96, 512, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).tanh())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Conv2d(32, 32, 3, padding=1, groups=2)
        self.last = nn.Conv2d(32, 16, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.last((x + self.block(x)).relu())


def images():
    return torch.randn(3, 3, 12, 12)


@pytest.mark.parametrize("precision", ERRORS)
def test_each_precision_is_close_and_small_at_any_size(precision, tmp_path):
    model, rows = mlp(), ({0: torch.export.Dim("rows")},)
    program = npucc.compile(model, torch.randn(9, 128), dynamic_shapes=rows, precision=precision)
    program.save(tmp_path / "m.npu")
    loaded = npucc.load(tmp_path / "m.npu")
    for x in torch.randn(1, 128), torch.randn(37, 128):
        assert 1e-5 < error(loaded(x), model(x)) < ERRORS[precision]
    assert bytes_a_weight(loaded, model) < BYTES[precision]
    assert loaded.artifact.method().precision == precision


@pytest.mark.parametrize("precision", ["f16", "int8"])
def test_the_simulator_is_as_close(precision):
    model, x = nn.Linear(64, 32), torch.randn(5, 64)
    program = npucc.compile(model, x, target="ascend910b", precision=precision)
    assert 1e-5 < error(program(x), model(x)) < ERRORS[precision]


def test_a_cpu_without_bf16_rounds_only_the_weights():
    model, x = nn.Linear(128, 256), torch.randn(9, 128)
    oldest = "x86-64-v3" if npucc.compile(torch.neg, x).plan.machine.features else "armv8-a"
    program = npucc.compile(model, x, cpu=oldest, precision="bf16")
    expected = x @ model.weight.bfloat16().float().T + model.bias
    assert error(program(x), expected) < 1e-5
    assert bytes_a_weight(program, model) < BYTES["bf16"]


@pytest.mark.parametrize(("precision", "like"), [("bf16", "bf16"), ("int4", "int8")])
def test_a_tied_table_is_stored_once(precision, like):
    model, ids = Tied(), torch.randint(512, (2, 7))
    program = npucc.compile(model, ids, precision=precision)
    assert error(program(ids), model(ids)) < ERRORS[like]
    assert bytes_a_weight(program, model) < BYTES[like]


@pytest.mark.parametrize("depth", [17, 90, 576])
def test_a_few_huge_channels_do_not_drown_the_others(depth):
    model, x = nn.Linear(depth, 32, bias=False), torch.randn(20, depth)
    x[:, 5] *= 40
    model.weight[:, 5] = 0
    step = x.abs().amax(1, keepdim=True) / 127
    by_row = error(model((x / step).round() * step), model(x))
    limit = {17: 1.2, 90: 0.75, 576: 0.55}[depth]  # a prime depth cannot be rotated
    assert error(npucc.compile(model, x, precision="int8")(x), model(x)) < limit * by_row


def test_calibration_shortens_weights_only_where_that_is_faster():
    model, x = mlp(), torch.randn(40, 128)

    def largest(target, **options):
        target = f"{host_level()[0]},plain_units=1,{target}=1"
        program = npucc.compile(model, x, target=target, precision="int8", **options)
        assert error(program(x), model(x)) < 1.5 * ERRORS["int8"]
        stored = max(program.artifact.constants.values(), key=lambda each: each.nbytes)
        return int(stored.view(np.int8).max())

    assert largest("pmaddubsw_pmaddwd", calibration=[x, -x]) == 64
    assert largest("pmaddubsw_pmaddwd") == largest("vpdpbusd", calibration=[x, -x]) == 127


def test_windows_that_hardly_overlap_have_scales_of_their_own():
    model, x = nn.Conv1d(32, 32, 3, stride=2, bias=False), torch.randn(1, 32, 41)
    program = npucc.compile(model, x, precision="int8", calibration=[x])
    x[..., :20] *= 1000  # far beyond what calibration saw, and beside quiet pixels
    for part in slice(None, 9), slice(11, None):
        assert error(program(x)[..., part], model(x)[..., part]) < 1.5 * ERRORS["int8"]


def test_calibration_removes_the_offsets_of_channels():
    model, offsets = nn.Linear(64, 32), torch.randn(64) * 30
    model.bias.copy_(-model.weight @ offsets)
    x, *samples = torch.randn(4, 40, 64) + offsets
    program = npucc.compile(model, x, precision="int8", calibration=samples)
    assert error(program(x), model(x)) < ERRORS["int8"]


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_odd_rows_spoil_neither_themselves_nor_others(precision):
    model, x = nn.Linear(64, 32, bias=False), torch.randn(8, 64)
    model.weight[0], model.weight[1, :32] = 0, 1e-41
    x[0], x[1], x[2], x[3] = 0, x[1] * 1e-42, x[2] * 1e30, x[3] * 1e-30
    x[4, 9], x[5, 1], x[6, 63] = math.nan, math.inf, -math.inf
    got, expected = npucc.compile(model, x, precision=precision)(x), model(x)
    assert not got[0].any() and got[1].abs().max() < 1e-36 and not got[[2, 3, 7], 0].any()
    assert not got[4:7].isfinite().any()
    for row in 2, 3, 7:
        assert error(got[row].double(), expected[row].double()) < 1.5 * ERRORS[precision]


@pytest.mark.parametrize("calibrated", [False, True])
def test_convolutions_keep_a_sample_that_is_not_finite_apart(calibrated):
    model, x = Residual(), images()
    samples = [(images(),) for _ in range(8)] if calibrated else None
    program = npucc.compile(model, x, precision="int8", calibration=samples)
    assert error(program(x), model(x)) < ERRORS["int8"]
    assert npucc.check(program, model, x)
    x[0, 1, 5, 5], x[2, 0, 0, 0] = math.nan, math.inf
    got = program(x)
    assert got[[0, 2]].isnan().all() and error(got[1], model(x)[1]) < ERRORS["int8"]
    if calibrated:
        plan = program.plan
        between = (plan.buffers[slot.buffer] for slot in plan.arena)
        assert {each.dtype for each in between if each.shape[-2:] == (6, 6)} == {"uint8"}


def test_methods_share_weights_though_their_samples_differ():
    model = mlp()
    methods = {
        name: torch.export.export(model, (torch.randn(n, 128),))
        for name, n in [("a", 40), ("b", 2)]
    }
    samples = {"a": [torch.randn(40, 128)], "b": [{"input": np.ones((2, 128), np.float32)}]}
    program = npucc.compile(methods, precision="int8", calibration=samples)
    assert bytes_a_weight(program, model) < BYTES["int8"]
    assert error(program["b"](x := torch.randn(2, 128)), model(x)) < ERRORS["int8"]


def test_branches_are_reduced_and_calibrated():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.taken, self.other = nn.Linear(128, 256), nn.Linear(128, 256)

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.taken(x), lambda x: self.other(x), (x,))

    model, x = Branching(), torch.rand(40, 128)
    program = npucc.compile(model, x, precision="int8", calibration=[x])
    assert bytes_a_weight(program, model) < BYTES["int8"]
    assert error(program(x), model.taken(x)) < ERRORS["int8"]
    assert error(program(-x), model.other(-x)) < ERRORS["int8"]
    assert npucc.check(program, model, x)


def test_kept_modules_stay_exact_and_so_do_their_weights_elsewhere():
    model, ids = Tied(), torch.randint(512, (2, 7))
    program = npucc.compile(model, ids, precision="int8", keep_float32=["he*"])
    assert error(program(ids), model(ids)) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, "one of bf16, f16, int8, int4, not 'fp8'"),
        ({"precision": torch.int8}, "one of bf16"),
        ({"precision": "bf16", "calibration": []}, "only for the precisions int8 and int4"),
        ({"keep_float32": ["0"]}, "without a precision"),
        ({"precision": "int8", "keep_float32": [nn.ReLU()]}, "names of modules, not a ReLU"),
        ({"precision": "int8", "keep_float32": "stem.9"}, "no module called 'stem.9'; the nearest"),
        ({"precision": "int8", "calibration": []}, "no samples"),
        ({"precision": "int8", "calibration": images()}, "must be a list .* not a Tensor"),
        ({"precision": "int8", "calibration": {"encode": []}}, "names 'encode'"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(OptionError, match=message):
        npucc.compile(Residual(), images(), **options)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((images(), images()), r"takes \(x\), but it has 2 arguments"),
        ({"y": images()}, r"takes \(x\), but it has \['y'\]"),
        (images().double(), "x must be torch.float32, but is torch.float64"),
        (images()[0], r"x must have the shape \[3, 3, 12, 12\], but has \[3, 12, 12\]"),
        (("text",), "x must be a tensor or an array, not a str"),
        (images() * math.nan, "x holds a NaN"),
        (images() * math.inf, "gives stem.0 an input that is not finite"),
    ],
)
def test_a_sample_that_does_not_fit_is_named(sample, message):
    with pytest.raises(InputError, match=f"calibration sample 2 does not fit: .*{message}"):
        npucc.compile(Residual(), images(), precision="int8", calibration=[images(), sample])
