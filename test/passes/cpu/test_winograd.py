"""3x3 convolutions that take Winograd's transform, against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npucc
from npucc.dialects.cpus import host_level
from npucc.passes.cpu.products import winograd

PLAIN = f"{host_level()[0]},cores=1,vector_bytes=32,registers=16"
"""This CPU without its dot products, and with panels so narrow that padding them adds little."""


@pytest.fixture(autouse=True)
def transformed(monkeypatch):
    """Fails a test in which no convolution was transformed."""
    torch.manual_seed(0)
    calls, stages = [], winograd._Convolution.stages
    monkeypatch.setattr(
        winograd._Convolution, "stages", lambda *args: calls.append(1) or stages(*args)
    )
    with torch.no_grad():
        yield
    assert calls


def assert_as_accurate_as_eager(result, eager, exact):
    assert result.stride() == eager.stride()
    assert (result - exact).abs().max() <= 2 * (eager - exact).abs().max()


class Residual(nn.Module):
    def __init__(self, padding):
        super().__init__()
        self.first, self.second = nn.Conv2d(64, 72, 3, 1, padding), nn.Conv2d(72, 72, 3, 1, 1)

    def forward(self, x):
        y = self.first(x).relu()
        return self.second(y) + y


@pytest.mark.parametrize(
    "shape, padding, layout, target",
    [
        ((2, 64, 16, 20), 1, torch.channels_last, "cpu,cores=1"),
        ((1, 64, 19, 22), 0, torch.contiguous_format, "cpu,vector_bytes=32,registers=16"),
        ((1, 64, 14, 13), 2, torch.channels_last, "cpu,cores=7,scratchpad_bytes=16384"),
    ],
)
def test_a_residual_block(shape, padding, layout, target):
    model, x = Residual(padding), torch.randn(shape).contiguous(memory_format=layout)
    result = npucc.compile(model, (x,), target=target)(x)
    assert_as_accurate_as_eager(result, model(x), model.double()(x.double()))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_filters_of_16_bits_keep_their_size(precision, dtype):
    model, x = Residual(1).to(dtype).float(), torch.randn(2, 64, 30, 28)
    program = npucc.compile(model, (x,), precision=precision, target=PLAIN)
    assert program.artifact.weight_bytes < 2.5 * sum(each.numel() for each in model.parameters())
    assert_as_accurate_as_eager(program(x), model(x), model.double()(x.double()))


def test_a_gradient_with_groups_and_filters_that_change():
    def gradient(x, w):
        return F.conv_transpose2d(x, w, padding=1, groups=2)

    x, w = torch.randn(2, 128, 18, 17), torch.randn(128, 64, 3, 3)
    result = npucc.compile(gradient, (x, w))(x, w)
    assert_as_accurate_as_eager(result, gradient(x, w), gradient(x.double(), w.double()))


def test_one_program_serves_every_size():
    layer, sides = nn.Conv2d(64, 64, 3, padding=1), torch.export.dims("height", "width")
    example, shapes = torch.randn(1, 64, 24, 24), ({2: sides[0], 3: sides[1]},)
    program = npucc.compile(layer, (example,), dynamic_shapes=shapes)
    for x in (torch.randn(1, 64, *size) for size in [(2, 3), (9, 30), (27, 5)]):
        torch.testing.assert_close(program(x), layer(x))


def test_odd_values_reach_only_their_own_windows():
    layer, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 20, 20)
    x[0, 3, 4, 5], x[0, 9, 13, 10], x[0, 0, 19, 0] = torch.nan, 1e30, torch.inf
    result, expected = npucc.compile(layer, (x,))(x), layer(x)
    assert torch.equal(result.isfinite(), expected.isfinite())
    ordinary = expected.abs() < 100
    torch.testing.assert_close(result[ordinary], expected[ordinary])
