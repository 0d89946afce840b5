"""What is particular to native code: rounding, long sums and the choice of instructions."""

import platform

import pytest
import torch

import npucc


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
