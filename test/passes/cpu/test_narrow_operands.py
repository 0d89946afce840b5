"""Products of narrow operands on each row of the CPUs' table, natively and by its definition."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import npucc
from npucc.dialects.targets import TARGETS, Target, host

LEVEL = next(name for name, target in TARGETS.items() if target.chip == host().chip)
SMALL = "cores=7,launch_cycles=1,scratchpad_bytes=8192"
INTEGER_TARGETS = [
    "cpu",
    f"cpu,{SMALL}",
    f"{LEVEL},vector_bytes=16,registers=16",
    f"{LEVEL},pmaddwd=1,plain_units=1,vector_bytes=32,registers=16,{SMALL}",
    f"{LEVEL},vpdpbusd=1,plain_units=1,vector_bytes=32,registers=16",
    f"{LEVEL},sdot=1,plain_units=1,vector_bytes=16,registers=32,{SMALL}",
]
BF16_TARGETS = ["cpu", f"{LEVEL},vdpbf16ps=1,plain_units=1,vector_bytes=32,registers=16,{SMALL}"]


class Product(torch.nn.Module):
    def __init__(self, function, weight=None):
        super().__init__()
        self.function = function
        self.register_buffer("weight", weight)

    def forward(self, x, w=None):
        return self.function(x, self.weight if w is None else w)


def drawn(dtype, *shape):
    """Half of the elements are at the ends of the range."""
    info = torch.iinfo(dtype)
    ends = torch.tensor([info.min, info.max], dtype=dtype)[torch.randint(2, shape)]
    return ends.where(torch.rand(shape) < 0.5, torch.randint(info.min, info.max, shape).to(dtype))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("target", INTEGER_TARGETS)
def test_int_mm_is_exact(target, seed):
    rng = random.Random(f"{INTEGER_TARGETS.index(target)} {seed}")
    torch.manual_seed(seed)
    rows, columns = rng.choice([2, 7, 12]), rng.choice([3, 16, 37, 64])
    depth = rng.choice([[2, 3, 5, 13], [64, 200], [1601, 1802, 3200]][seed])
    a = drawn(rng.choice([torch.int8, torch.int8, torch.uint8]), rows, depth)
    b = drawn(torch.int8, depth, columns)
    a, b = (x.T.contiguous().T if rng.random() < 0.4 else x for x in (a, b))
    module, inputs = (Product(torch._int_mm, b), (a,))
    if rng.random() < 0.6:
        module, inputs = Product(torch._int_mm), (a, b)
    assert torch.equal(npucc.compile(module, inputs, target=target)(*inputs), a.int() @ b.int())


@pytest.mark.parametrize("target", [INTEGER_TARGETS[1], INTEGER_TARGETS[3]])
def test_one_program_serves_every_depth(target):
    torch.manual_seed(0)
    depth = torch.export.Dim("depth")
    example = drawn(torch.int8, 6, 9), drawn(torch.int8, 9, 20)
    shapes = {"x": {1: depth}, "w": {0: depth}}
    program = npucc.compile(Product(torch._int_mm), example, dynamic_shapes=shapes, target=target)
    for k in (0, 1, 2, 3, 4, 7, 128, 129, 1030):
        a, b = drawn(torch.int8, 6, k), drawn(torch.int8, k, 20)
        assert torch.equal(program(a, b), a.int() @ b.int())


@pytest.mark.parametrize(
    ("target", "left", "right"),
    [
        ("cpu", torch.int8, torch.int8),
        (INTEGER_TARGETS[2], torch.int16, torch.int16),
        (INTEGER_TARGETS[4], torch.uint8, torch.int8),
        (INTEGER_TARGETS[4], torch.uint8, torch.uint8),
        (INTEGER_TARGETS[5], torch.uint8, torch.int8),
    ],
    ids=["host", "pmaddwd", "vpdpbusd", "vpdpbusd flipped", "sdot flipped"],
)
def test_a_matrix_times_a_vector_is_exact(target, left, right):
    torch.manual_seed(0)
    x, w = drawn(left, 1, 204), drawn(right, 37, 204)
    module = Product(lambda x, w: F.linear(x.int(), w.int()))
    assert torch.equal(npucc.compile(module, (x, w), target=target)(x, w), module(x, w))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integer_products_wrap_as_eager_does(dtype):
    torch.manual_seed(0)
    a, b = drawn(dtype, 2, 6, 35), drawn(dtype, 2, 35, 20)
    assert torch.equal(npucc.compile(Product(torch.matmul), (a, b))(a, b), a @ b)


@pytest.mark.parametrize("target", [INTEGER_TARGETS[0], INTEGER_TARGETS[4]])
def test_padding_counts_as_zero_when_signs_are_flipped(target):
    torch.manual_seed(0)
    x, w = drawn(torch.int8, 1, 6, 6, 6), drawn(torch.int8, 16, 6, 3, 3)
    module = Product(lambda x, w: F.conv2d(x.int(), w.int(), padding=1), w)
    assert torch.equal(npucc.compile(module, (x,), target=target)(x), module(x))


@pytest.mark.parametrize("units", ["", ",pmaddubsw_pmaddwd=1,plain_units=1"])
def test_weights_of_seven_bits_never_saturate(units):
    torch.manual_seed(0)
    x, w = drawn(torch.uint8, 1, 70, 5, 5), drawn(torch.int8, 19, 70, 3, 3)
    x[:, :8], w[:, :8] = 255, torch.tensor([127, -128]).repeat_interleave(4)[:, None, None]
    module = Product(
        lambda x, w: F.conv2d(x.int(), w.int().clamp(-64, 64).char().int(), padding=1), w
    )
    program = npucc.compile(module, (x,), target=f"{LEVEL},vector_bytes=32,registers=16{units}")
    assert torch.equal(program(x), module(x))
    if host().chip in ("x86-64-v3", "x86-64-v4") and not units:
        code = b"".join(kernel.files["kernel.o"] for kernel in program.plan.kernels)
        assert len(re.findall(rb"(\xc4..|\x62...)\x04", code, re.DOTALL)) >= 8  # vpmaddubsw


@pytest.mark.parametrize(("rows", "depth"), [(6, 31), (1, 30)])
@pytest.mark.parametrize("target", BF16_TARGETS)
def test_bf16_takes_nothing_from_beyond_the_depth(target, rows, depth):
    """Sums of a few small integers are exact in any order."""
    torch.manual_seed(0)
    x, w = (torch.randint(-2, 3, shape).bfloat16() for shape in [(rows, 32), (20, 32)])
    x[:, depth:] = w[:, depth:] = torch.nan
    module = Product(lambda x, w: F.linear(x[:, :depth], w[:, :depth]))
    assert torch.equal(npucc.compile(module, (x, w), target=target)(x, w), module(x, w))


def test_a_target_with_more_units_is_named_by_its_text():
    assert Target.parse(str(host())) == host()
    with pytest.raises(ValueError, match="instruction of a CPU"):
        Target.parse("ascend910b,sdot=1")


@pytest.mark.skipif(host().architecture != "x86_64", reason="the instructions are x86-64's")
@pytest.mark.parametrize(
    ("target", "dtype", "opcode", "features"),
    [
        ("x86-64-v3", torch.int8, rb"(\xc5.|\xc4[\x01\x21\x41\x61\x81\xa1\xc1\xe1].)\xf5", ()),
        ("x86-64-v3,vpdpbusd=1", torch.int8, rb"\xc4..\x50", ("avxvnni",)),
        ("x86-64-v4,vpdpbusd=1,vdpbf16ps=1", torch.int8, rb"\x62...\x50", ("avx512vnni",)),
        ("x86-64-v4,vpdpbusd=1,vdpbf16ps=1", torch.bfloat16, rb"\x62...\x52", ("avx512bf16",)),
        ("x86-64-v4,vpdpbusd=1,vdpbf16ps=1", torch.float32, rb"\x62...\xb8", ()),
    ],
    ids=["vpmaddwd", "vex vpdpbusd", "evex vpdpbusd", "vdpbf16ps", "vfmadd231ps"],
)
def test_the_code_has_the_instruction_and_the_plan_names_its_feature(
    target, dtype, opcode, features
):
    x, w = torch.ones(6, 64, dtype=dtype), torch.randint(-99, 99, (64, 16)).to(dtype)
    plan = npucc.compile(Product(torch.mm, w), (x,), target=target).plan
    code = b"".join(kernel.files["kernel.o"] for kernel in plan.kernels)
    assert len(re.findall(opcode, code, re.DOTALL)) >= 6  # once for each row
    assert plan.machine.features == (*Target.parse(target).features, *features)
