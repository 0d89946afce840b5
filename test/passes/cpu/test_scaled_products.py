"""Products with scales by group, with 4-bit weights, and with weights alone quantized."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import npucc
from npucc.dialects.targets import TARGETS, host

LEVEL = next(name for name, target in TARGETS.items() if target.chip == host().chip)
SMALL = "cores=7,launch_cycles=1,scratchpad_bytes=8192"
UNITS = {
    "host": "cpu",
    "baseline": f"{LEVEL},vector_bytes=16,registers=16,{SMALL}",
    "pmaddubsw": f"{LEVEL},pmaddubsw=1,pmaddwd=1,plain_units=1,vector_bytes=32,registers=16",
    "vpdpbusd": f"{LEVEL},vpdpbusd=1,plain_units=1,vector_bytes=32,registers=16,{SMALL}",
    "sdot": f"{LEVEL},sdot=1,plain_units=1,vector_bytes=16,registers=32",
}
LIMITS = {"int8": (-128, 127), "uint8": (0, 255), "int4": (0, 255)}


class Levels(torch.nn.Module):
    """A matrix as levels, with a scale and perhaps a zero point for each group of a row."""

    def __init__(self, rows, depth, kind, group, zero=0, fill=None):
        super().__init__()
        (low, high), groups = LIMITS[kind], (rows, -(-depth // group))
        levels = torch.randint(low, high + 1, (rows, depth // 2 if kind == "int4" else depth))
        if fill is not None:
            levels.view(-1)[1:] = fill  # a weight of one value would be imported as a number
        self.kind, self.group, self.depth = kind, group, depth
        self.register_buffer("levels", levels.to(torch.int8 if low else torch.uint8))
        self.register_buffer("scale", (torch.rand(groups) + 0.5).half())
        zeros = {"integers": torch.randint(16, groups).byte(), "floats": torch.rand(groups) * 16}
        self.register_buffer("zeros", zeros.get(zero))
        self.zero = zero

    def forward(self, levels=None):
        levels = self.levels if levels is None else levels
        if self.kind == "int4":
            levels = torch.stack([levels & 15, levels >> 4], -1).flatten(-2)
        zero = self.zero if self.zeros is None else self.spread(self.zeros)
        return (levels.float() - zero) * self.spread(self.scale)

    def spread(self, factors):
        return factors.float().repeat_interleave(self.group, -1)[:, : self.depth]


class Linear(torch.nn.Module):
    def __init__(self, weight, activations=None):
        super().__init__()
        self.weight, self.activations = weight, activations

    def operands(self, x):
        return self.activations(x) if self.activations else x, self.weight()

    def forward(self, x):
        return F.linear(*self.operands(x))


def assert_right(result, module, x):
    """To within a few roundings of float32, each of a term's size."""
    a, b = (each.double() for each in module.operands(x))
    assert ((result - a @ b.T).abs() <= 1e-6 * (a.abs() @ b.abs().T)).all()


def stored_bytes(program):
    layout = program.plan.layout()
    return sum(layout.nbytes[buffer] for buffer in program.plan.constants)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("unit", UNITS)
def test_groups_of_both_operands(unit, kind):
    rng = random.Random(unit + kind)
    rows, columns, depth = rng.choice([2, 7, 12]), rng.choice([16, 37, 64]), rng.choice([96, 1920])
    zero = rng.choice([8 * (kind == "int4"), "integers"])
    weight = Levels(columns, depth, kind, rng.choice([24, 32, 96]), zero)
    kind, zero = rng.choice([("int8", 0), ("int8", 0), ("uint8", 131), ("int8", "integers")])
    module = Linear(weight, Levels(rows, depth, kind, rng.choice([48, depth]), zero))
    x = module.activations.levels.clone()
    assert_right(npucc.compile(module, (x,), target=UNITS[unit])(x), module, x)


@pytest.mark.parametrize("level", [-128, 127])
def test_nibbles_never_saturate(level):
    module = Linear(Levels(16, 256, "int4", 128, fill=255), Levels(6, 256, "int8", 128, fill=level))
    x = module.activations.levels.clone()
    assert_right(npucc.compile(module, (x,), target=LEVEL)(x), module, x)


@pytest.mark.parametrize(
    ("rows", "depth", "kind", "group", "zero"),
    [(1, 128, "int4", 32, 8), (7, 150, "int4", 64, "floats"), (13, 96, "int8", 96, 0)],
)
def test_weights_alone_stay_narrow(rows, depth, kind, group, zero):
    module, x = Linear(Levels(120, depth, kind, group, zero)), torch.randn(rows, depth)
    program = npucc.compile(module, (x,))
    assert_right(program(x), module, x)
    assert len(program.plan.launches) == 1
    assert stored_bytes(program) < 1.1 * sum(each.nbytes for each in module.buffers())


@pytest.mark.parametrize("both", [False, True])
def test_weights_that_may_change_are_packed_in_each_call(both):
    activations = Levels(9, 64, "int8", 32) if both else None
    module = Linear(Levels(40, 64, "int4", 16, "integers"), activations)
    x = activations.levels.clone() if both else torch.randn(9, 64)
    compiled = torch.compile(module, backend="npucc")
    for _ in range(2):
        assert_right(compiled(x), module, x)
        module.weight.levels.random_()


def test_data_may_choose_the_weight():
    def expert(x, levels, scales, choice):
        weight = levels[choice].float() * scales[choice]
        return F.linear((x.float() * scales[0, :7]).flatten(-2), weight[0].flatten(-2))

    x, levels = (torch.randint(-128, 128, shape).char() for shape in [(7, 2, 32), (3, 20, 2, 32)])
    inputs = x, levels, 2.0 ** torch.randint(2, (3, 20, 2, 1)), torch.tensor([2])
    assert torch.equal(npucc.compile(expert, inputs)(*inputs), expert(*inputs))


@pytest.mark.parametrize("unit", ["pmaddubsw", "vpdpbusd"])
def test_the_longest_group_cannot_overflow(unit):
    weight = Levels(16, 2**15, "uint8", 2**14, -256, fill=255)
    module = Linear(weight, Levels(2, 2**15, "uint8", 2**14, -256, fill=255))
    x = module.activations.levels.clone()
    result = npucc.compile(module, (x,), target=UNITS[unit])(x)
    if unit == "vpdpbusd":
        assert_right(result, module, x)
    else:  # 16-bit operands make twice as many partial sums, each of which rounds the same way
        exact = F.linear(*(each.double() for each in module.operands(x)))
        assert (result - exact).norm() < 0.1 * (module(x) - exact).norm()


def test_a_convolution_pads_its_image_and_not_its_levels():
    class Convolution(Linear):
        def forward(self, x):
            return F.conv2d(x, self.weight().view(24, 6, 3, 3), padding=1)

    module, x = Convolution(Levels(24, 54, "uint8", 54, 131)), torch.randn(1, 6, 5, 5)
    torch.testing.assert_close(npucc.compile(module, (x,))(x), module(x), rtol=1e-5, atol=1e-2)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_tied_table_is_held_once(kind):
    class Tied(Linear):
        def forward(self, ids):
            table = self.weight()
            return F.linear(F.embedding(ids, table), table)

    module, ids = Tied(Levels(200, 64, kind, 32, 8)), torch.tensor([0, 199, 77])
    program = npucc.compile(module, (ids,))
    torch.testing.assert_close(program(ids), module(ids), rtol=1e-5, atol=0.1)
    assert stored_bytes(program) < 1.4 * sum(each.nbytes for each in module.buffers())


def test_a_target_that_cannot_scale_groups_multiplies_floats():
    module = Linear(Levels(32, 64, "int4", 32, 8), Levels(16, 64, "int8", 32))
    x = module.activations.levels.clone()
    assert_right(npucc.compile(module, (x,), target="ascend910b")(x), module, x)


@pytest.mark.skipif(host().architecture != "x86_64", reason="the instructions are x86-64's")
@pytest.mark.parametrize(
    ("target", "kind", "opcode", "features"),
    [
        ("x86-64-v3", "int4", rb"\xc4[\x02\x22\x42\x62\x82\xa2\xc2\xe2].\x04", ()),
        ("x86-64-v3,vpdpbusd=1", "int4", rb"\xc4..\x50", ("avxvnni",)),
        ("x86-64-v4,vpdpbusd=1", "int8", rb"\x62...\x50", ("avx512vnni",)),
    ],
    ids=["vpmaddubsw", "vex vpdpbusd", "evex vpdpbusd"],
)
def test_groups_run_on_the_dot_products(target, kind, opcode, features):
    module = Linear(Levels(32, 64, kind, 32), Levels(6, 64, "int8", 32))
    plan = npucc.compile(module, (module.activations.levels.clone(),), target=target).plan
    code = b"".join(kernel.files["kernel.o"] for kernel in plan.kernels)
    assert len(re.findall(opcode, code, re.DOTALL)) >= 12  # two steps of six rows
    assert plan.machine.features == (*TARGETS[target.split(",")[0]].features, *features)
