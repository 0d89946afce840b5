"""Products of dequantized operands, however they are spelled, are exact integer products."""

import pytest
import torch
import torch.nn.functional as F
from agreement import TARGETS

import npucc
from npucc.dialects.dtypes import DType
from npucc.dialects.stage import Kind
from npucc.passes.graph.factor_scales import FactorScales

I8, U8 = torch.int8, torch.uint8


@pytest.fixture
def sums(monkeypatch):
    """The dtype of each contraction that the pass leaves."""
    found, transform = [], FactorScales.transform

    def recorded(self, graph):
        graph = transform(self, graph)
        found.extend(x.result.dtype for x in graph.stages if x.kind is Kind.CONTRACT)
        return graph

    monkeypatch.setattr(FactorScales, "transform", recorded)
    torch.manual_seed(0)
    return found


def levels(dtype, *shape):
    info = torch.iinfo(dtype)
    return torch.randint(info.min, info.max + 1, shape).to(dtype)


def assert_exact(function, *args, target="cpu", **options):
    """`function(dtype, *args)` dequantizes to that dtype, so float64 gives the true result."""
    program = npucc.compile(lambda *x: function(torch.float32, *x), args, target=target, **options)
    expected = function(torch.float64, *args)
    bound = 1e-6 * expected.abs().max().item()
    torch.testing.assert_close(program(*args).double(), expected, rtol=0, atol=bound)
    return program


SPELLINGS = {
    "symmetric": lambda q, z, s, t: q.to(t) * s,
    "integer zero": lambda q, z, s, t: (q.int() - z).to(t) * s,
    "wide zero": lambda q, z, s, t: (q.long() - 3 * z.long()).to(t) * s,
    "float zero": lambda q, z, s, t: (q.to(t) - (z.to(t) + 0.5)) / (1 / s.to(t)),
    "offset": lambda q, z, s, t: s * q.to(t) + z.to(t).expand_as(q).contiguous(),
    "nibbles": lambda q, z, s, t: (((q >> 4) & 15).to(t) - 8) * s,
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_matmul(spelling, target, sums):
    dtype = U8 if len(spelling) % 2 else I8
    weight = levels(I8, 20, 70), levels(I8, 20, 1), torch.rand(20, 1) + 0.1
    rows = levels(dtype, 9, 70), levels(dtype, 9, 1), torch.rand(9, 1) + 0.1
    spell = SPELLINGS[spelling]
    assert_exact(lambda t, *x: spell(*x, t) @ spell(*weight, t).T, *rows, target=target)
    assert sums == [DType.I32]


CONVOLUTIONS = {
    "padded": (lambda x, w: F.conv2d(x, w, padding=1), (16, 8, 3, 3)),
    "strided": (lambda x, w: F.conv2d(x, w, stride=2, padding=(3, 1), dilation=2), (16, 8, 3, 2)),
    "padded first": (lambda x, w: F.conv2d(F.pad(x, (0, 1, 2, 0)), w), (16, 8, 3, 3)),
    "grouped": (lambda x, w: F.conv2d(x, w, padding=1, groups=2), (16, 4, 3, 3)),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=8), (8, 1, 3, 3)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w.transpose(0, 1), None, 2, 1), (8, 8, 3, 3)),
}


@pytest.mark.parametrize(("target", "weight_zero"), [("cpu", 0), ("cpu", 5), ("ascend910b", 0)])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, target, weight_zero, sums):
    convolve, shape = CONVOLUTIONS[name]
    w, scale = levels(I8, *shape), torch.rand(shape[0], 1, 1, 1)

    def function(t, x):
        return convolve((x.to(t) - 131) * 0.25, (w.to(t) - weight_zero) * scale)

    assert_exact(function, levels(U8, 2, 8, 7, 6), target=target)
    assert sums == [DType.I32]


def test_padding_with_a_zero_point_that_no_byte_holds(sums):
    w = levels(I8, 16, 4, 3)

    def function(t, x, zero):
        return F.conv1d((x.to(t) - zero) * 0.5, w.to(t), padding=2)

    assert_exact(function, levels(U8, 2, 4, 9), torch.tensor([-300, 7]).view(2, 1, 1))
    assert sums == [DType.I32]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_depth_does_not_overflow(dynamic, sums):
    a, b = torch.full((2, 70001), 255, dtype=U8), torch.full((70001, 5), -128, dtype=I8)
    depth = torch.export.Dim("depth")
    shapes = (({1: depth}, {0: depth}),) if dynamic else None
    assert_exact(lambda t, a, b: a.to(t) @ (b.to(t) - 127), a, b, dynamic_shapes=shapes)
    assert sums == [DType.I32]


def test_a_difference_that_wraps_is_not_a_zero_point(sums):
    w = levels(I8, 40, 8)
    assert_exact(lambda t, x: (x - 100).to(t) @ w.to(t), levels(I8, 6, 40))
    assert sums == [DType.I32]


def test_a_scale_along_the_depth_stays_in_the_operand(sums):
    w, scale = levels(I8, 40, 8), torch.rand(40)
    assert_exact(lambda t, x: (x.to(t) * scale) @ w.to(t), levels(I8, 6, 40))
    assert sums == [DType.F32]


def test_a_block_that_ends_in_bytes(sums):
    """Powers of two make every step exact, whatever their order. Some factors are negative."""
    w = levels(I8, 16, 8, 1, 1) // 16
    gain, last = (
        2.0 ** torch.randint(-3, 1, (16, 1, 1)) * torch.randn(16, 1, 1).sign() for _ in "ab"
    )

    def block(x, skip):
        y = F.conv2d(x.float() / 4, w.float()) * gain + 3 * gain + skip.float() / 2
        return (y.relu() * last).clamp(0, 255).round().to(U8)

    args = levels(U8, 1, 8, 6, 6), levels(U8, 1, 16, 6, 6)
    assert torch.equal(npucc.compile(block, args)(*args), block(*args))
    assert sums == [DType.I32]
