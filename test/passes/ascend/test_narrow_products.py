"""Reduced precision on the simulator: as close to eager as on a CPU, in few bytes and launches."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npucc
from npucc.tools.inspection import as_text
from npucc.tools.profiling import profile

ERRORS = {"int8": 2e-2, "int4": 0.16}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(model, *args, **options):
    return npucc.compile(model, args, target="ascend910b", **options)


def error(got, expected):
    return float((got - expected).double().norm() / expected.double().norm())


def core_types(program):
    plan = program.plan
    return [plan.kernels[each.kernel].properties["core_type"] for each in plan.launches]


def between_launches(program):
    return [program.plan.buffers[slot.buffer] for slot in program.plan.arena]


@pytest.mark.parametrize("precision", ERRORS)
def test_odd_rows_spoil_neither_themselves_nor_others(precision):
    model, x = nn.Linear(288, 48, bias=False), torch.randn(9, 288)
    model.weight[0], model.weight[1, :32] = 0, 1e-41
    x[0], x[1], x[2], x[3] = 0, x[1] * 1e-42, x[2] * 1e30, x[3] * 1e-30
    x[4, 9], x[5, 1], x[6, 63], x[8, 5] = math.nan, math.inf, -math.inf, 1e6
    got, expected = compiled(model, x, precision=precision)(x), model(x)
    assert not got[0].any() and got[1].abs().max() < 1e-36 and not got[[2, 3, 7, 8], 0].any()
    assert not got[4:7].isfinite().any()
    for row in 2, 3, 7, 8:
        assert error(got[row], expected[row]) < 1.5 * ERRORS[precision]


def test_four_bit_weights_are_stored_once_and_unpacked_by_the_tile():
    model, rows = nn.Linear(320, 200, bias=False), ({0: torch.export.Dim("rows", min=1)},)
    program = compiled(model, torch.randn(9, 320), precision="int4", dynamic_shapes=rows)
    for x in torch.randn(1, 320), torch.randn(270, 320):
        assert error(program(x), model(x)) < ERRORS["int4"]
    assert program.artifact.weight_bytes < 0.62 * model.weight.numel()
    assert core_types(program) == ["vector", "mix"]
    assert npucc.check(program, model, (x,))
    assert "uint8" in as_text(program.artifact)


class Packed(nn.Module):
    def __init__(self, depth, group):
        super().__init__()
        self.register_buffer("pairs", torch.randint(256, (40, depth // 2), dtype=torch.uint8))
        self.register_buffer("scales", torch.rand(40, depth // group))
        self.group = group

    def forward(self, x):
        levels = torch.stack([self.pairs & 15, self.pairs >> 4], -1).flatten(-2)
        return F.linear(x, (levels.float() - 5) * self.scales.repeat_interleave(self.group, -1))


@pytest.mark.parametrize(("depth", "group"), [(192, 64), (90, 90)])
def test_weights_that_came_packed_keep_their_size_and_have_no_float_copy(depth, group):
    model, x = Packed(depth, group), torch.randn(7, depth)
    program = compiled(model, x)
    assert error(program(x), model(x)) < 1e-6
    assert program.artifact.weight_bytes <= model.pairs.nbytes + model.scales.nbytes
    assert core_types(program) == ["mix"]


def test_unsigned_bytes_are_multiplied_on_the_cube():
    x = torch.randint(256, (24, 64), dtype=torch.uint8)
    w = torch.randint(-128, 128, (64, 48), dtype=torch.int8)
    program = compiled(torch._int_mm, x, w)
    assert torch.equal(program(x, w), x.int() @ w.int())
    assert "mix" in core_types(program)


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        narrow = nn.Conv2d(64, 48, 1), nn.BatchNorm2d(48), nn.ReLU()
        self.block = nn.Sequential(*narrow, nn.Conv2d(48, 64, 3, padding=1))
        self.last = nn.Conv2d(64, 16, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.last((x + self.block(x)).relu())


def test_calibrated_convolutions_pass_bytes_and_keep_a_bad_sample_apart():
    model, (x, *samples) = Bottleneck().eval(), torch.randn(9, 3, 3, 12, 12)
    program = compiled(model, x, precision="int8", calibration=samples)
    assert error(program(x), model(x)) < ERRORS["int8"]
    images = {each.dtype for each in between_launches(program) if len(each.shape) == 4}
    assert images == {"int8", "int32"}
    x[0, 1, 5, 5], x[2, 0, 0, 0] = math.nan, math.inf
    got = program(x)
    assert got[[0, 2]].isnan().all() and error(got[1], model(x)[1]) < ERRORS["int8"]


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x):
        h = self.norm(x)
        return self.norm(x + self.down(F.silu(self.gate(h)) * self.up(h)))


def test_vector_kernels_rescale_what_the_cube_alone_has_multiplied():
    model, x = Gated(576, 384), torch.randn(10, 576)
    program = compiled(model, x, precision="int8")
    assert core_types(program) == ["vector", "cube", "vector", "cube", "vector"]
    assert npucc.check(program, model, (x,))
    assert not any(b"ascend.gather" in each.files["ascend.mlir"] for each in program.plan.kernels)


def test_a_wide_layer_is_estimated_to_be_faster_in_int8():
    model, x = Gated(1024, 4096), torch.randn(16, 1024)
    int8, f16 = (profile(compiled(model, x, precision=p), (x,)) for p in ("int8", "f16"))
    assert int8.microseconds < 0.9 * f16.microseconds


def test_bytes_round_clamp_and_wrap_as_in_eager():
    def convert(x, q):
        rounded = (x.round() + 3).clamp(-128, 127).to(torch.int8)
        nearly = x.half().round().clamp(0, 200).to(torch.uint8)
        return rounded, nearly, x.clamp(-5.5, 9.5).to(torch.int8), q + q, (q.int() - 7).float()

    x = torch.cat([torch.arange(-300, 300) / 2, torch.tensor([100.5001, -0.5001, 1e9, -math.inf])])
    q = torch.arange(len(x)).to(torch.int8)
    for got, expected in zip(compiled(convert, x, q)(x, q), convert(x, q), strict=True):
        assert torch.equal(got, expected)
