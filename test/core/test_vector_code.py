"""Every vector width gives eager's result, and no load strays outside its tensor.

Inputs lie right against pages that cannot be read, so a stray load kills the test run.
`NPUCC_TEST_CHAINS=2000` runs more cases, and `NPUCC_TEST_SEED` chooses where they start.
"""

import ctypes
import math
import mmap
import os
import platform
import random

import pytest
import torch
import torch.nn.functional as F

import npucc

FIRST = int(os.environ.get("NPUCC_TEST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("NPUCC_TEST_CHAINS", 40)))
MACHINES = ["cpu", "cpu", "cpu,vector_bytes=16", "cpu,vector_bytes=64,registers=32"]
SIDES = [1, 2, 3, 5, 7, 8, 9, 13, 16, 20, 33, 70, 150]


def fenced(x, at_end):
    """A copy of the dense tensor `x` that begins or ends where readable memory does."""
    page = mmap.PAGESIZE
    length = math.ceil(x.nbytes / page) * page
    memory = mmap.mmap(-1, length + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + length):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), page, 0) == 0
    offset = page + (length - x.nbytes) * at_end
    flat = torch.frombuffer(memory, dtype=x.dtype, count=x.numel(), offset=offset)
    return flat.as_strided(x.shape, x.stride()).copy_(x)


def draw_function(draw, rank):
    dim, size, stride = draw.randrange(rank), draw.randint(2, 6), draw.randint(1, 4)
    dims = draw.sample(range(rank), draw.randint(1, rank))
    window = size, stride, draw.randint(0, size // 2)
    functions = {
        "affine": lambda x, row: x * row + x[..., :1],
        "transpose": lambda x, row: (x + row).transpose(dim, -1).contiguous(),
        "strided": lambda x, row: x[..., ::stride].flip(dim) * 2,
        "interleave": lambda x, row: torch.stack([x, -x, x * row][: 2 + size % 2], -1),
        "pad": lambda x, row: F.pad(x * row, (size, stride, 1, 2), value=3),
        "cat": lambda x, row: torch.cat([x, x[..., :1].expand_as(x)], dim),
        "sum": lambda x, row: (x.float() * row).sum(dims),
        "extremes": lambda x, row: (x.amax(dims), x.argmin(dim)),
        "variance": lambda x, row: x.float().var(dims, correction=0),
        "cumsum": lambda x, row: x.float().cumsum(dim),
        "softmax": lambda x, row: x.softmax(dim),
        "layer_norm": lambda x, row: F.layer_norm(x, row.shape, row, row, 0.1),
        "max_pool": lambda x, row: F.max_pool2d(x, *window, ceil_mode=True, return_indices=True),
        "avg_pool": lambda x, row: F.avg_pool2d(x, *window, count_include_pad=False),
        "long_pool": lambda x, row: F.max_pool2d(x, (1, 31), (1, stride), (0, 15)),
        "adaptive": lambda x, row: F.adaptive_avg_pool2d(x.float(), (stride, size)),
        "lookup": lambda x, row: x.gather(dim, (x > 0).long() * (x.shape[dim] - 1)),
    }
    return draw.choice(list(functions.items()))


def draw_case(draw):
    while True:
        shape = [draw.choice(SIDES) for _ in range(draw.randint(3, 4))]
        order = list(range(len(shape)))
        order = draw.sample(order, len(shape)) if draw.random() < 0.4 else order
        dtype = draw.choice([torch.float32] * 3 + [torch.float16, torch.bfloat16, torch.float64])
        name, function = draw_function(draw, len(shape))
        if math.prod(shape) < 200_000 and ("pool" not in name or min(shape[-2:]) > 5):
            x = torch.empty_permuted(shape, order, dtype=dtype).normal_()
            return name, function, (x, torch.randn(shape[-1], dtype=dtype))


@pytest.mark.parametrize("seed", SEEDS)
def test_vector_code_agrees_with_eager_and_stays_in_bounds(seed):
    torch.manual_seed(seed)
    torch._dynamo.reset()
    draw = random.Random(seed)
    name, function, args = draw_case(draw)
    machine, dynamic = draw.choice(MACHINES), draw.random() < 0.3
    print(name, args[0].shape, args[0].stride(), args[0].dtype, machine, f"{dynamic=}")
    options = {"target": machine, "fallback": False}
    ours = torch.compile(function, backend="npucc", fullgraph=True, options=options)
    bound = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2}.get(args[0].dtype, 1e-4)
    for at_end in (False, True):
        placed = [fenced(x, at_end) for x in args]
        for x in placed * dynamic:
            torch._dynamo.maybe_mark_dynamic(x, list(range(x.dim())))
        torch.testing.assert_close(ours(*placed), function(*args), rtol=bound, atol=bound)


def test_a_product_is_rounded_before_its_maximum_is_subtracted():
    """A fused multiply-add would leave the product's rounding error, whose exp overflows."""
    x = torch.randn(4, 100, generator=torch.Generator().manual_seed(0)) * 1e20
    function = lambda x: (x * 0.3).softmax(-1)  # noqa: E731
    torch.testing.assert_close(torch.compile(function, backend="npucc")(x), function(x))


@pytest.mark.parametrize("shape, dim", [((3_000_001,), 0), ((200_000, 3), 0), ((3, 500_000), 1)])
def test_a_long_sum_keeps_its_accuracy(shape, dim):
    torch._dynamo.reset()
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 1000
    function = lambda x: (x.sum(dim), x.var(dim))  # noqa: E731
    total, variance = torch.compile(function, backend="npucc")(x)
    torch.testing.assert_close(total.double(), x.double().sum(dim), rtol=3e-7, atol=0)
    torch.testing.assert_close(variance.double(), x.double().var(dim), rtol=2e-5, atol=0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM builds only for its own host")
def test_code_keeps_to_the_named_cpu_and_not_to_this_one():
    def opcodes(cpu):
        program = npucc.compile(torch.exp, (torch.randn(64),), cpu=cpu)
        return program.plan.kernels[0].files["kernel.o"]

    clears_upper_halves = bytes.fromhex("c5f877")  # vzeroupper, which ends any AVX function
    assert clears_upper_halves not in opcodes("x86-64-v2")
    assert clears_upper_halves in opcodes("x86-64-v3")
