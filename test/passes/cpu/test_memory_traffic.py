"""Kernels whose code depends on how memory is laid out and how much of it the caches hold."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import npucc
from npucc.dialects.targets import TARGETS, host
from npucc.runtime.errors import KernelError

WIDTHS = ["cpu,vector_bytes=16", "cpu,vector_bytes=32", "cpu,vector_bytes=64"]
UNCACHED = "cpu,farthest_bytes=1024,scratchpad_bytes=65536"


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def check(function, *args, target="cpu", exact=False):
    program = npucc.compile(function, args, target=target)
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(program(*args), function(*args), equal_nan=True, **tolerance)
    return program


def unpool(x, indices):
    return F.max_unpool2d(x, indices, 2)


@pytest.mark.parametrize(
    "function, args",
    [
        (lambda x: x.log_softmax(-1), [rand(5, 9001)]),
        (lambda x: F.layer_norm(x, (333,)), [rand(203, 333, dtype=torch.bfloat16)]),
        (lambda x: x[:, 1:] > 0, [rand(31, 3000)]),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), [rand(2, 9, 42, 70)]),
        (lambda x: F.batch_norm(x, None, None, training=True), [rand(5, 24, 13, 13)]),
        (unpool, F.max_pool2d(rand(1, 13, 42, 70), 2, return_indices=True)),
    ],
)
def test_an_output_of_odd_rows_bypasses_the_caches(function, args):
    program = check(function, *args, target=UNCACHED)
    assert any(b"memcpy" in kernel.files["kernel.o"] for kernel in program.plan.kernels)


@pytest.mark.parametrize("shape, dims", [((70_001,), 0), ((3, 41, 40, 33), (1, 2)), ((900, 50), 0)])
def test_an_uncached_sum_takes_each_point_of_its_two_halves_once(shape, dims):
    check(lambda x: x.square().sum(dims), rand(*shape).round(), target=UNCACHED, exact=True)


def test_an_uncached_output_may_have_any_dynamic_size():
    function = lambda x: x.softmax(-1)  # noqa: E731
    sizes = [{0: torch.export.Dim("rows"), 1: torch.export.Dim("columns")}]
    program = npucc.compile(function, (rand(40, 3001),), target=UNCACHED, dynamic_shapes=sizes)
    for shape in [(40, 3001), (3, 5), (7, 20_011)]:
        torch.testing.assert_close(program(rand(*shape)), function(rand(*shape)))


@pytest.mark.parametrize("target, side", [*zip(WIDTHS * 2, [5, 9, 20, 3, 6, 35])])
def test_vectors_run_on_through_the_rows_of_a_padded_window(target, side):
    x = rand(2, 5, side + 1, side)
    x[0, 1, 2, 0] = x[1, 4, 0, side - 1] = math.nan
    check(lambda x: (F.max_pool2d(x, 5, 1, 2), F.avg_pool2d(x, 3, 1, 1)), x, target=target)


@pytest.mark.parametrize("target", WIDTHS)
def test_a_scatter_keeps_the_order_of_its_updates(target):
    index = torch.randint(5, (3, 77), generator=torch.Generator().manual_seed(0))
    function = lambda x, at, y: (x.scatter(1, at, y), x.scatter_add(1, at, y))  # noqa: E731
    program = check(function, rand(3, 5), index, rand(3, 77), target=target, exact=True)
    index[2, 76] = 5
    with pytest.raises(KernelError, match="out of range"):
        program(rand(3, 5), index, rand(3, 77))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_the_search_of_one_chunk_finds_the_first_extreme(dtype):
    x = (rand(8, 5001) * 3).to(dtype)
    x[0, [511, 512, 5000]], x[1, 5000], x[2, [4600, 4700]], x[3] = 99, 99, -99, 0
    if dtype.is_floating_point:
        x[4, [7, 3000, 4000]] = torch.tensor([math.inf, math.nan, math.nan], dtype=dtype)
        x[5] = -math.inf
    check(lambda x: (*x.max(1), x.argmin(1)), x, exact=True)


@pytest.fixture(params=[False, True], ids=["plain", "masks"])
def selecting(request, monkeypatch):
    """This machine, planned as if its selects were free or were not. Either code runs anywhere."""
    native = host().native_math - {"select"} | ({"select"} if request.param else set())
    monkeypatch.setitem(TARGETS, "selecting", replace(host(), native_math=native, name="selecting"))
    return "selecting"


def test_a_nan_anywhere_wins_a_maximum(selecting):
    x = torch.where(torch.eye(150, 149, dtype=torch.bool), math.nan, rand(150, 149))
    function = lambda x: (x.amax(1), x.amin(0), F.max_pool1d(x, 4, 1), x.maximum(-x.flip(0)))  # noqa: E731
    check(function, x, target=selecting, exact=True)


def test_every_kind_of_float_rounds_to_bfloat16_as_in_eager(selecting):
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    x = (high + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(
        torch.float32
    )
    narrow = x[:, 0].bfloat16()
    function = lambda x, a, b: (x.bfloat16(), a + b, a * b)  # noqa: E731
    check(function, x, narrow, narrow.roll(129), target=selecting, exact=True)
