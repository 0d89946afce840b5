"""`npucc.ops` against plain definitions, and that each compiles to one kernel."""

import pytest
import torch
import torch.nn.functional as F
from agreement import TARGETS, assert_gradients_agree, assert_same, noise

import npucc
from npucc import ops
from npucc.runtime.errors import InputError


def normalize_batch(x, lengths, dims):
    def one(item, length):
        std, mean = torch.std_mean(item[:, :length], dims, keepdim=True)
        return (item - mean) / (std + 1e-5)

    return torch.stack([one(item, length) for item, length in zip(x, lengths)])


def rms_norm(x, gamma):
    return F.rms_norm(x, (24,), gamma, 1e-6), (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def group_norm_silu(x, weight, bias):
    y, mean, rstd = torch.native_group_norm(x, weight, bias, 3, 4, 24, 2, 1e-5)
    return F.silu(y), mean, rstd


def rotated_neighbours(x, cos, sin):
    return x * cos + x @ torch.block_diag(*[torch.tensor([[0.0, 1], [-1, 0]])] * 12) * sin


def arguments(kinds):
    makers = {
        "x": lambda: noise(3, 4, 24),
        "row": lambda: noise(24),
        "channels": lambda: noise(4),
        "lengths": lambda: torch.tensor([3, 24, 11], dtype=torch.int32),
        "mask": lambda: noise(3, 1, 24) > 0,
    }
    return tuple(makers[kind]() for kind in kinds.split())


# Each entry is the op, what it means, and the kinds of its arguments.
CASES = {
    "normalize_batch_0": (ops.normalize_batch, lambda *a: normalize_batch(*a, 1), "x lengths"),
    "normalize_batch_1": (
        lambda *a: ops.normalize_batch(*a, 1),
        lambda *a: normalize_batch(*a, (0, 1)),
        "x lengths",
    ),
    "rms_norm": (ops.rms_norm, rms_norm, "x row"),
    "add_rms_norm": (ops.add_rms_norm, lambda x, y, w: (*rms_norm(x + y, w), x + y), "x x row"),
    "add_layer_norm": (
        ops.add_layer_norm,
        lambda x, y, w, b: (*torch.native_layer_norm(x + y, (24,), w, b, 1e-5), x + y),
        "x x row row",
    ),
    "group_norm_silu": (
        lambda *a: ops.group_norm_silu(*a, 2),
        group_norm_silu,
        "x channels channels",
    ),
    "scaled_masked_softmax": (
        lambda *a: ops.scaled_masked_softmax(*a, 0.5),
        lambda x, mask: torch.where(mask, -10000, x * 0.5).softmax(-1),
        "x mask",
    ),
    "fast_gelu": (ops.fast_gelu, lambda x: x / (1 + (-1.702 * x).exp()), "x"),
    "swiglu": (lambda x: ops.swiglu(x, 1), lambda x: F.silu(x[:, :2]) * x[:, 2:], "x"),
    "geglu": (ops.geglu, lambda x: (x[..., :12] * F.gelu(x[..., 12:]), F.gelu(x[..., 12:])), "x"),
    "rotary_mul_0": (
        ops.rotary_mul,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin,
        "x row row",
    ),
    "rotary_mul_1": (lambda *a: ops.rotary_mul(*a, "interleave"), rotated_neighbours, "x row row"),
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.mark.parametrize("name", CASES)
def test_eager_and_gradients(name):
    op, meaning, kinds = CASES[name]
    args = arguments(kinds)
    assert_same(op(*args), meaning(*args))
    assert_gradients_agree(lambda *args: op(*args), *args)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_exports_and_compiles_to_one_kernel(name, target):
    op, meaning, kinds = CASES[name]
    args = arguments(kinds)
    exported = torch.export.export(Calling(op), args)
    assert f"npucc.{name.rstrip('_01')}" in str(exported.graph)
    program = npucc.compile(exported, target=target)
    assert len(program.plan.launches) == 1
    assert_same(program(*args), meaning(*args))


def test_what_lies_beyond_a_length_does_not_enter_the_statistics():
    x = noise(1, 2, 6)
    x[..., 4:] = torch.nan
    assert ops.normalize_batch(x, torch.tensor([4]))[..., :4].isfinite().all()


def test_statistics_of_half_precision_input_are_single_precision():
    x = (noise(2, 24) * 1000).half()
    y, rstd = ops.rms_norm(x, torch.ones(24).half())
    assert (y.dtype, rstd.dtype) == (torch.float16, torch.float32)
    assert_same(y, F.rms_norm(x.float(), (24,)).half())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.normalize_batch(*arguments("x lengths"), 2), "kind is 0"),
        (lambda: ops.normalize_batch(noise(2, 4, 24), *arguments("lengths")), "one entry"),
        (lambda: ops.rms_norm(*arguments("x channels")), "shape of gamma"),
        (lambda: ops.rms_norm(*arguments("lengths lengths")), "floating-point"),
        (lambda: ops.swiglu(*arguments("x"), 0), "even size"),
        (lambda: ops.rotary_mul(*arguments("x row row"), "quarter"), "not 'quarter'"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
