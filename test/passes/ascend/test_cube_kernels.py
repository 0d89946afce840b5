"""Products on the cube: what fuses with them, and what they keep out of global memory."""

import itertools
import re
import statistics
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import vendor
from programs import assert_close, checked, compiled, noise

import npucc
from npucc.runtime.ascend.device_build import Toolchain
from npucc.tools.profiling import profile


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def half(*shape):
    return noise(*shape, dtype=torch.float16) / 4


def core_types(program):
    return [
        program.plan.kernels[each.kernel].properties["core_type"] for each in program.plan.launches
    ]


def written(program, *args):
    return [each.measurement.bytes_written for each in profile(program, args).launches]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_bias_relu_and_narrowing_stay_on_the_cube(dtype):
    w, b = (noise(300, 700) / 16).to(dtype), noise(300, dtype=dtype)
    x = noise(150, 700, dtype=dtype)
    program = compiled(lambda x: F.linear(x, w, b).relu(), x)
    assert core_types(program) == ["cube"]
    assert_close(program(x), lambda x: F.linear(x, w.to(x.dtype), b.to(x.dtype)).relu(), (x,))


EPILOGUES = {
    "gelu": lambda x, w, r: F.gelu(F.linear(x, w, r[0])),
    "residual": lambda x, w, r: F.linear(x, w) + r,
    "two products": lambda x, w, r: F.silu(F.linear(x, w)) * F.linear(x.flip(0).flip(0), w),
    "both results": lambda x, w, r: (y := F.linear(x, w), y.tanh() * r),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_shares_the_kernel_of_its_product(name):
    program, _ = checked(EPILOGUES[name], half(1001, 90), half(530, 90), half(1001, 530))
    assert core_types(program) == ["mix"]


@pytest.mark.parametrize(("causal", "heads", "tokens"), [(True, 2, 700), (False, 30, 100)])
def test_attention_is_one_kernel_with_a_small_workspace(causal, heads, tokens):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    program, _ = checked(attend, *half(3, 1, heads, tokens, 40))
    (kernel,) = program.plan.kernels
    assert kernel.properties["core_type"] == "mix"
    assert sum(kernel.properties["workspaces"]) <= 24 * 256 * 1024


MASKS = {
    "causal": lambda rows, keys: rows >= keys,
    "later keys": lambda rows, keys: rows <= keys,
    "a band that leaves the last tiles no keys": lambda rows, keys: (
        (rows >= keys) & (keys > rows - 40)
    ),
}


@pytest.mark.parametrize("mask", MASKS)
def test_the_turns_of_attention_run_on_from_tile_to_tile(mask):
    def attend(q, k, v):
        rows, keys = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        return F.scaled_dot_product_attention(q, k, v, MASKS[mask](rows, keys))

    program, _ = checked(attend, half(1, 5, 800, 16), *half(2, 1, 5, 530, 16))
    assert core_types(program) == ["mix"]


def test_the_blocks_of_causal_attention_end_together():
    args = tuple(half(3, 1, 8, 2048, 16))
    program = compiled(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *args)
    events = profile(program, args).launches[0].measurement.events
    products = Counter(each.core for each in events if each.name == "matmul")
    assert max(products.values()) < 1.1 * statistics.mean(products.values())


def test_huaweis_compiler_hands_each_part_of_the_scores_over_as_it_is_stored():
    (kernel,) = compiled(F.scaled_dot_product_attention, *half(3, 4, 8, 1024, 64)).plan.kernels
    text = Toolchain(vendor.fake_hivmc()).build(kernel).decode()
    cube = next(each for each in text.split("func.func ") if "_mix_aic(" in each[:60])
    steps = re.findall(r"call @(fixpipe)|sync_block_set", cube)
    assert steps.count("fixpipe") == len(kernel.properties["workspaces"]) - 1 == 3
    assert ("fixpipe", "fixpipe") not in itertools.pairwise(steps)


def test_causal_attention_does_about_half_the_work():
    def multiply_adds(causal):
        args = tuple(half(3, 1, 4, 2048, 64))
        program = compiled(
            lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=causal), *args
        )
        return profile(program, args).launches[0].measurement.multiply_adds

    assert multiply_adds(True) < 0.65 * multiply_adds(False)


def test_a_softmax_too_long_to_share_a_kernel_with_its_product_is_left_apart():
    program, _ = checked(lambda q, k: (q @ k.mT).softmax(-1), noise(20, 16), noise(9000, 16))
    assert "mix" not in core_types(program)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (5, 3, 2)])
def test_a_convolution_writes_no_windows_to_memory(taps, stride, dilation, layout):
    def convolve(x, w):
        return F.conv2d(x, w, None, stride, taps // 2, dilation)

    x, w = half(2, 32, 19, 22).to(memory_format=layout), half(24, 32, taps, taps) / 4
    program, _ = checked(convolve, x, w)
    copies = [n for n, kind in zip(written(program, x, w), core_types(program)) if kind == "vector"]
    assert sum(copies) < 1.6 * x.nbytes + w.nbytes


@pytest.mark.parametrize(
    ("channels", "taps", "stride", "padding", "dilation"),
    [(3, 7, 2, 3, 1), (1, 3, 1, 0, 2), (4, 4, 4, 0, 1), (3, 14, 14, 0, 1)],
)
def test_a_few_channels_are_multiplied_a_whole_window_deep(
    channels, taps, stride, padding, dilation
):
    def convolve(x, w, b):
        return F.conv2d(x, w, b, stride, padding, dilation)

    args = half(2, channels, 30, 141), half(32, channels, taps, taps) / 4, half(32)
    program, _ = checked(convolve, *args)
    depth = program.plan.kernels[-1].properties["tile_sizes"][-1]
    assert depth >= min(channels * taps * taps, 256)


def test_a_group_norm_takes_whole_rows_of_narrow_sums_from_a_convolution():
    def stem(x, w):
        return F.max_pool2d(F.group_norm(F.conv2d(x, w, None, 2, 1), 8).relu(), 3, 2, 1)

    args = half(2, 3, 66, 70), half(32, 3, 3, 3)
    program, _ = checked(stem, *args)
    sums = written(program, *args)[core_types(program).index("cube")]
    assert sums == 2 * 32 * 33 * 35 * torch.float16.itemsize
    assert 32 in program.plan.kernels[-1].properties["tile_sizes"]


@pytest.mark.parametrize("rows", [1, 2, 16])
def test_few_rows_read_the_weights_once(rows):
    args = half(rows, 1024), half(3072, 1024)
    launches = profile(compiled(F.linear, *args), args).launches
    assert sum(each.measurement.bytes_read for each in launches) < 1.2 * args[1].nbytes


@pytest.mark.parametrize("transposed", [False, True])
def test_the_cube_multiplies_int8_exactly(transposed):
    a = torch.randint(-128, 128, (70, 1300), dtype=torch.int8)
    b = torch.randint(-128, 128, (1300, 45), dtype=torch.int8)
    b = b.T.contiguous().T if transposed else b
    program = compiled(torch._int_mm, a, b)
    assert core_types(program) == ["cube"]
    assert torch.equal(program(a, b), a.int() @ b.int())


def test_the_gradient_of_a_strided_convolution_copies_only_what_there_is():
    def gradient(y, w):
        return torch.nn.grad.conv2d_input((1, 12, 15, 8), w, y, stride=2, padding=1)

    checked(gradient, half(1, 17, 8, 4), half(17, 12, 3, 3))


def test_fusion_counts_the_padding_of_short_rows():
    def chain(x, w, v, u):
        return u @ F.linear(1 - x, v).relu(), x @ w

    shapes = (2, 64, 9), (2, 9, 6), (2, 9), (33, 64)
    checked(chain, *(torch.randint(-9, 9, s, dtype=torch.int32) for s in shapes), scratchpad=16384)


def test_a_guarded_epilogue_loads_only_what_a_ragged_tile_wrote():
    def stacked(x, w, left):
        y = left @ F.conv2d(x, w, stride=2, padding=1)
        return torch.stack([y, y * 2], -1)

    args = noise(31, 2, 3, 1), noise(16, 2, 1, 1), noise(4, 3)
    checked(stacked, *args, scratchpad=16384, chip="ascend910b4")


def test_sums_with_a_dynamic_side_of_their_own_stay_out_of_a_workspace():
    def chain(a, b, v):
        scores = a @ b
        return (scores - scores.sum(-1, keepdim=True)) @ v

    rows, columns = torch.export.Dim("rows"), torch.export.Dim("columns")
    args = half(40, 16), half(16, 33), half(33, 24)
    shapes = {0: rows}, None, {1: columns}
    program = npucc.compile(chain, args, target="ascend910b", dynamic_shapes=shapes)
    args = half(7, 16), args[1], half(33, 150)
    assert_close(program(*args), chain, args)


def test_a_ragged_band_of_sums_is_stored_by_itself():
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2) * 2

    q, mask = half(1, 100, 9, 64).transpose(1, 2), torch.rand(100, 512) < 0.5
    checked(attend, q, *half(2, 1, 3, 512, 64), mask)
