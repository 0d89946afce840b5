"""The shortcuts of the vector cores give eager's results, and are taken where they should be."""

import math
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import vendor
from programs import assert_close, checked, compiled, noise

import npucc
from npucc.tools.profiling import profile


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def count(program, text):
    return sum(kernel.files["ascend.mlir"].decode().count(text) for kernel in program.plan.kernels)


def test_float16_arithmetic_needs_no_casts_and_rounds_as_eager_does():
    def function(x, y):
        return torch.maximum((x * y + x).abs() - y, -x).relu()

    x, y = torch.randint(-(2**15), 2**15, (2, 50, 333), dtype=torch.int16).view(torch.float16)
    program = compiled(function, x, y)
    vendor.accepted(*program.plan.kernels)
    torch.testing.assert_close(program(x, y), function(x, y), rtol=0, atol=0, equal_nan=True)
    assert not count(program, "ascend.cast")


def test_a_product_that_is_also_used_unrounded_stays_in_float32():
    def function(x):
        product = x.float() * x.flip(0).float()
        return product.half().float() - product + (x * 0.1).float()

    x = noise(40, 64).half()
    torch.testing.assert_close(compiled(function, x)(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "options", "channels_last", "gathers"),
    [
        (3, {"padding": 1}, False, False),
        (3, {"padding": 1}, True, True),
        (5, {"padding": (1, 4), "dilation": 2}, False, False),
        (7, {"padding": 3}, False, False),
        (3, {"padding": 1, "stride": 2}, False, True),
    ],
)
def test_depthwise_convolutions(size, options, channels_last, gathers):
    x, w = noise(2, 16, 21, 45).half(), noise(16, 1, size, size).half()
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    program, verdicts = checked(lambda x, w: F.conv2d(x, w, groups=16, **options), x, w)
    assert not any(verdict.has_scalar_loop for verdict in verdicts)
    text = "".join(kernel.files["ascend.mlir"].decode() for kernel in program.plan.kernels)
    lanes = re.findall(r'"ascend.gather".*memref<(\d+)x', text)
    assert gathers or all(int(n) < x.shape[-1] for n in lanes)  # weights, but no row of the image


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(2, 32, 9, 30), (3, 21, 100)])
def test_a_change_of_layout_is_transposed(shape, dtype):
    x = noise(*shape).to(dtype)
    program, _ = checked(lambda x: x.movedim(1, -1).contiguous(), x)
    assert count(program, "ascend.transpose")


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((3, 12, 20), (2, 2, 0)),
        ((3, 13, 21), (2, 2, 0)),
        ((2, 9, 15), (3, 3, 0)),
        ((3, 12, 20), (3, 2, 1)),  # the windows overlap, so the guess is wrong
    ],
)
def test_unpooling(shape, window):
    values, indices = F.max_pool2d(noise(*shape), *window, return_indices=True)

    def function(x, indices):
        return F.max_unpool2d(x, indices, *window, output_size=shape[1:])

    program, _ = checked(function, values, indices)
    assert count(program, "unlikely")
    for each in (values, indices):  # in one plane of several, no update is in its own window
        each[1] = each[1].flip(0, 1)
    assert torch.equal(program(values, indices), function(values, indices))


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_a_long_softmax_reads_its_rows_twice(function):
    x = noise(5, 70_001) * 20
    x[1, :30_000], x[2], x[3, 9], x[4, 69_000] = -math.inf, -math.inf, math.nan, math.inf
    program, _ = checked(lambda x: function(x, 1), x)
    launches = profile(program, (x,)).launches
    assert sum(launch.moved_bytes for launch in launches) < 3.1 * x.nbytes


def test_gelu_is_as_exact_with_an_exp_as_with_erf():
    x = torch.cat([torch.linspace(-9, 9, 20_001), torch.tensor([-1e30, -1e5, 1e5, 1e30, math.nan])])
    program, _ = checked(F.gelu, x)
    expected = F.gelu(x.double())
    torch.testing.assert_close(program(x).double(), expected, rtol=3e-7, atol=3e-7, equal_nan=True)
    assert count(program, '"exp"') == 1


def test_integers_are_compared_with_constants_exactly():
    def function(x):
        return x < 2**24 - 1, x >= 1 - 2**24, x == 2**24 - 1, x <= 2**24 + 1, x == 2**24 + 1

    near = torch.arange(-4, 5)
    x = torch.cat([near + 2**24, near - 2**24, near + 2**62, near - 2**62, near])
    _, verdicts = checked(lambda x: function(x)[:3], x)
    assert not any(verdict.has_scalar_loop for verdict in verdicts)
    checked(function, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_mask_is_applied_only_on_the_tiles_that_it_cuts(dtype):
    def function(x):
        return F.pad(x * 3, (0, 0, 5, 9), value=2.5)

    x = noise(1500, 320, dtype=dtype)
    program, _ = checked(function, x)
    (launch,) = profile(program, (x,)).launches
    names = Counter(event.name for event in launch.measurement.events)
    assert 0 < names["select"] < names["mul"] / 10

    x = x[:700, :300].contiguous()
    checked(lambda x: ((x * 3).tril(40) + (x * 3).triu(-7), x.triu(3) - x), x)


def test_a_large_rms_norm_is_one_kernel():
    x = torch.empty(4096, 4096, dtype=torch.bfloat16)
    program = compiled(lambda x, w: F.rms_norm(x, (4096,), w), x, x[0].clone(), chip="ascend910b4")
    assert len(program.plan.launches) == 1


@pytest.mark.parametrize("function", [torch.argmax, torch.argmin])
def test_the_extreme_of_a_long_row_is_found_in_one_read(function):
    x = noise(5, 200_003).round()
    x[1, 150_000:150_002], x[2] = torch.nan, -torch.inf
    program, _ = checked(lambda x: function(x, -1), x)
    launches = profile(program, (x,)).launches
    assert sum(each.measurement.bytes_read for each in launches) < 1.01 * x.nbytes


def test_rows_that_are_read_twice_come_from_l2_the_second_time():
    x = noise(16, 50_257)
    first, *_, last = profile(compiled(lambda x: x.log_softmax(-1), x), (x,)).launches
    assert last.moved_bytes > 1.98 * first.moved_bytes
    assert last.measurement.roofline < 1.01 * first.measurement.roofline


def test_weighted_sums_of_a_dynamic_width_are_not_taken_in_chunks():
    def attend(q, k, v):
        scores = k @ q
        weights = (scores - scores.amax(-1, True)).exp()
        return weights @ k, weights @ v

    width, args = torch.export.Dim("width"), (noise(5) / 4, *noise(2, 257, 5))
    shapes = {0: width}, {1: width}, {1: width}
    program = npucc.compile(attend, args, target="ascend910b", dynamic_shapes=shapes)
    args = noise(40) / 4, *noise(2, 257, 40)
    assert_close(program(*args), attend, args)
