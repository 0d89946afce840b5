"""Models that are already quantized give eager's results, and their weights do not grow."""

import pytest
import torch
from agreement import TARGETS, assert_agrees, compiled
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import npucc

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
BYTE = -128, 127, torch.int8


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_near(got, expected, bound=1e-5):
    assert got.dtype == expected.dtype
    assert (got - expected).norm() <= bound * expected.norm()


GROUPS = ao.PerGroup(32)
CONFIGS = {  # and the most bytes for a weight, with its share of the scales
    "int8": (ao.Int8WeightOnlyConfig(), 1.1),
    "int8 by group": (ao.Int8WeightOnlyConfig(granularity=GROUPS), 1.2),
    "dynamic int8": (ao.Int8DynamicActivationInt8WeightConfig(), 1.1),
    "unpacked int4": (ao.IntxWeightOnlyConfig(torch.int4, GROUPS), 1.2),
    "dynamic int4": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS), 1.3),
    "packed int4": (PrototypeInt4WeightOnlyConfig(group_size=32), 0.8),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CONFIGS)
def test_torchao(name, target):
    model, x = nn.Sequential(nn.Linear(256, 128)).eval(), torch.randn(3, 256)
    config, most = CONFIGS[name]
    ao.quantize_(model, config)
    program = npucc.compile(model, (x,), target=target)
    assert_near(program(x), model(x))
    assert program.artifact.weight_bytes <= most * 256 * 128
    if target == "cpu":
        assert_near(compiled(model)(x), model(x))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_pt2e(dynamic, target):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.Flatten(), nn.Linear(288, 128)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 6, 6)
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=dynamic)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    quantized = convert_pt2e(prepared)
    program = npucc.compile(torch.export.export(quantized, (x,)), target=target)
    assert_near(program(x), quantized(x), 2e-3)  # a near tie may round the other way
    assert program.artifact.weight_bytes <= 1.2 * 288 * 128


def round_trips(x):
    results = []
    for choose in decomposed.choose_qparams, decomposed.choose_qparams_symmetric:
        factors = choose.tensor(x, 0, 255, 1e-7, torch.uint8)
        levels = decomposed.quantize_per_tensor.tensor(x, *factors, 0, 255, torch.uint8)
        values = decomposed.dequantize_per_tensor.tensor(levels, *factors, 0, 255, torch.uint8)
        results += [*factors, levels, values]
    for kind in "", "_asymmetric":
        factors = getattr(decomposed, f"choose_qparams_per_token{kind}")(x, torch.int8)
        levels = decomposed.quantize_per_token(x, *factors, *BYTE)
        results += [levels, decomposed.dequantize_per_token(levels, *factors, *BYTE, torch.float32)]
    scales, zeros = x[:, :2].abs() / 50 + 0.01, (x[:, 2:4] * 3).long()
    levels = decomposed.quantize_per_channel_group(x, scales, zeros, *BYTE, 8)
    values = decomposed.dequantize_per_channel_group(levels, scales, zeros, *BYTE, 8, torch.float32)
    factors = scales[:, 0].contiguous(), zeros[:, 0].contiguous()
    channels = decomposed.quantize_per_channel(x, *factors, 0, *BYTE)
    return *results, levels, values, decomposed.dequantize_per_channel(channels, *factors, 0, *BYTE)


def test_each_op_of_pt2e():
    assert_agrees(round_trips, torch.randn(5, 16) + 0.5)


@pytest.mark.parametrize("rows", [16, 112])
def test_torchs_own_packed_weights(rows):
    def products(x, levels, pairs):
        packed = aten._convert_weight_to_int4pack_for_cpu(levels, 1)
        wide = aten._weight_int8pack_mm(x, levels.to(torch.int8), pairs[0, :, 0].contiguous())
        return packed, aten._weight_int4pack_mm_for_cpu(x, packed, 32, pairs), wide

    levels = torch.randint(16, (rows, 64), dtype=torch.int32)
    assert_agrees(products, torch.randn(3, 64), levels, torch.rand(2, rows, 2) / 8)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("levels", torch.randint(-127, 128, (512, 64), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(512, 1))

    def forward(self, ids):
        return (self.levels.to(torch.float32) * self.scale)[ids]


@pytest.mark.parametrize("target", TARGETS)
def test_only_the_rows_that_are_looked_up_are_dequantized(target):
    model, ids = Table(), torch.tensor([3, -1, 200])
    program = npucc.compile(model, (ids,), target=target)
    assert_near(program(ids), model(ids))
    assert program.artifact.weight_bytes <= 1.1 * 512 * 64
    assert len(program.plan.launches) == 1


@pytest.mark.parametrize(
    ("dtype", "expand"),
    [
        (torch.bfloat16, lambda w: w.float() * 3),
        (torch.uint8, lambda w: torch.stack([w & 15, w >> 4], 2).flatten(1).float().sin()),
    ],
)
def test_folding_does_not_expand_a_weight(dtype, expand):
    weight, x = (torch.rand(64, 64) * 255).to(dtype), torch.randn(8, 64)
    program = npucc.compile(lambda x: x @ expand(weight), (x,))
    assert_near(program(x), x @ expand(weight))
    assert program.artifact.weight_bytes == weight.nbytes
