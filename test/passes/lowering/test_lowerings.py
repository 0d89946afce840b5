"""Each family of lowerings against eager, at the options and values where it can go wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, assert_gradients_agree, compiled, noise

from npucc.runtime.errors import FallbackWarning

INF, NAN = math.inf, math.nan
SPECIAL = [0.0, -0.0, 0.5, -0.75, 1.0, -1.0, 2.5, -3.5, 8.0, 1e-20, 1e4, INF, -INF, NAN]

# Each entry is a function and the shapes of its arguments. Its gradients are checked too.
DIFFERENTIABLE = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (3, 5), w, b), (2, 3, 5), (3, 5), (3, 5)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 6, 3, 2), (6,), (6,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (4, 3, 5), (3,), (3,)),
    "frozen_batch_norm": (
        lambda x, w: F.batch_norm(x, torch.full((3,), 0.5), torch.full((3,), 2.0), w),
        (4, 3),
        (3,),
    ),
    "composite_norms": (
        lambda x: (F.instance_norm(x), F.rms_norm(x, (5,)), F.local_response_norm(x, 2)),
        (2, 3, 5),
    ),
    "vector_norms": (lambda x: [x.norm(p, 1) for p in (1, 2, 3, 0.5, -INF, INF)], (3, 5)),
    "distances": (lambda x, y: (F.pdist(x), F.pdist(x, 1), torch.cdist(x, y, 3)), (6, 3), (2, 3)),
    "avg_pool": (
        lambda x: [F.avg_pool2d(x, 3, 2, 1, True, padding) for padding in (False, True)],
        (1, 2, 6, 8),
    ),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 2, 1, divisor_override=3), (1, 3, 4, 3)),
    "max_pool": (lambda x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), True, True), (2, 7, 8)),
    "adaptive_pools": (
        lambda x: (F.adaptive_avg_pool2d(x, (4, 5)), F.adaptive_max_pool2d(x, (3, 1), True)),
        (1, 2, 7, 3),
    ),
    "unpool": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), (2, 4, 6)),
    "statistics": (lambda x: (*torch.var_mean(x, (0, 2)), x.std(), x.logsumexp(1)), (3, 4, 5)),
    "extremes": (lambda x: (*x.max(1), x.amin((0, 1)), x.argmin()), (3, 4, 5)),
    "scans": (lambda x: (x.cumsum(0), x.cumprod(1)), (3, 5)),
    "softmax": (lambda x: (x.softmax(0), x.log_softmax(1)), (3, 9)),
    "activations": (
        lambda x: (
            [f(x) for f in (F.relu, F.gelu, F.silu, F.softplus, F.tanh, F.sigmoid, F.elu)]
            + [F.gelu(x, approximate="tanh")]
        ),
        (11,),
    ),
    "views": (
        lambda x: x.flip(0).permute(2, 0, 1)[1::2, -1].repeat(2, 3).unfold(1, 3, 2) * 2,
        (2, 3, 5),
    ),
    "shuffles": (
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3), F.channel_shuffle(x, 2)),
        (2, 8, 3, 6),
    ),
    "diagonal": (lambda x: x.diagonal(1, 2, 0) * 2, (4, 2, 3)),
    "cat_and_pad": (
        lambda x, y: F.pad(torch.cat([x, y, x], 1), (2, -1, 1, 0), value=3),
        (2, 3),
        (2, 1),
    ),
    "split": (lambda x: math.prod(x.split(2, 1)) + sum(x.unbind(1))[:, None], (3, 6)),
    "linear": (F.linear, (2, 3, 5), (4, 5), (4,)),
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, 2, 3, 2, 2), (2, 4, 9), (6, 2, 3), (6,)),
    "depthwise": (lambda x, w: F.conv2d(x, w, None, 1, 1, 1, 3), (1, 3, 4, 5), (3, 1, 3, 3)),
    "conv_transpose": (
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1),
        (1, 2, 3, 4),
        (2, 3, 3, 2),
    ),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        (2, 4, 5, 8),
        (2, 2, 5, 8),
        (2, 2, 5, 8),
    ),
    "embedding": (lambda w: F.embedding(torch.arange(6).view(2, 3) % 4, w, padding_idx=1), (5, 3)),
    "advanced_index": (
        lambda x: x[torch.tensor([[1], [-2]]), :, torch.tensor([0, 3, 3])],
        (3, 2, 4),
    ),
    "gather": (lambda x: x.gather(1, torch.tensor([[3, 3], [0, 2]])), (3, 4)),
    "cross_entropy": (
        lambda x: F.cross_entropy(x, torch.tensor([2, -100, 0]), torch.arange(4.0) + 1),
        (3, 4),
    ),
    "interpolate": (lambda x: F.interpolate(x, (5, 7), mode="bilinear"), (1, 2, 3, 4)),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(name):
    function, *shapes = DIFFERENTIABLE[name]
    assert_gradients_agree(function, *(noise(*shape) for shape in shapes))


@pytest.mark.parametrize(
    "names",
    [
        "abs neg sign signbit floor ceil round trunc frac isnan isinf relu sigmoid reciprocal",
        "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf tanh",
        "sin cos tan asin acos atan sinh cosh asinh acosh atanh",
    ],
    ids=["rounding", "exponential", "trigonometric"],
)
def test_unary_ops_at_special_values(names):
    functions = [getattr(torch, name) for name in names.split()]
    assert_agrees(lambda x: [function(x) for function in functions], torch.tensor(SPECIAL))


def test_binary_ops_at_special_values():
    names = "maximum minimum fmax fmin copysign atan2 hypot pow eq ne lt ge logical_xor"
    functions = [getattr(torch, name) for name in names.split()]
    x = torch.tensor(SPECIAL)
    assert_agrees(lambda x, y: [function(x, y) for function in functions], x[:, None], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8])
def test_division_rounds_as_in_eager(dtype):
    def divide(x, y):
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y

    assert_agrees(
        divide, torch.arange(-9, 9)[:, None].to(dtype), torch.tensor([-4, -1, 3]).to(dtype)
    )


def test_logarithms_are_exact_at_powers_of_their_base():
    exponents = torch.arange(-30.0, 30.0)
    assert torch.equal(compiled(torch.log2)(2**exponents), exponents)


def test_integer_ops_wrap():
    def function(x, y):
        return x * y, x**3, x**y, x << y, x >> y, ~x ^ y, x.sum(), x.prod(), -x

    for dtype in (torch.uint8, torch.int16):
        assert_agrees(function, torch.arange(100, 120).to(dtype), torch.arange(20).to(dtype))


def test_promotion():
    def function(flags, small, half, wide):
        sums = flags + flags, flags + small, small * 0.5, half + wide, small + half
        return (
            sums,
            half == 0.1,
            small < 2.5,
            half > wide,
            flags.sum(),
            torch.where(flags, small, 0.5),
        )

    half = torch.tensor([0.1, 0.2, -3]).half()
    small = torch.tensor([1, 2, 3], dtype=torch.int8)
    assert_agrees(function, small > 1, small, half, torch.tensor(0.1, dtype=torch.float64))


def test_half_input_with_single_precision_weights_keeps_single_precision_statistics():
    def function(x, weight):
        return (
            F.layer_norm(x, (6,), weight),
            F.group_norm(x, 2, weight, weight),
            F.batch_norm(x, None, None, weight, training=True),
        )

    x, weight, seed = (noise(4, 6, 6) + 50).half(), noise(6).requires_grad_(), noise(4, 6, 6).half()
    got = torch.autograd.grad(compiled(function)(x, weight), weight, [seed] * 3)
    expected = torch.autograd.grad(function(x.float(), weight), weight, [seed.float()] * 3)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_each_op_rounds_to_its_dtype():
    x = noise(64, dtype=torch.bfloat16)
    assert torch.equal(compiled(lambda x: (x + 100) - 100)(x), (x + 100) - 100)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.half, torch.double])
def test_fills(dtype):
    def function():
        ramp = torch.arange(-3, 4, 0.7).to(dtype) if dtype.is_signed else torch.arange(9).to(dtype)
        return (
            torch.ones(2, 3, dtype=dtype),
            torch.full((4,), 3, dtype=dtype),
            ramp,
            torch.eye(2, 3, dtype=dtype),
        )

    assert_agrees(function)


def test_ties_and_nans_choose_eagers_position():
    x = torch.tensor([[1, 3, 3, 0], [NAN, 2, NAN, NAN], [-INF, -INF, -INF, -INF], [0, 0, 0, 0]])
    assert_agrees(
        lambda x: (
            x.max(1),
            x.argmin(0),
            x.argmax(),
            F.max_pool2d(x[None], 2, 1, 1, 1, False, True),
        ),
        x,
    )


def test_empty_tensors_and_rank_zero():
    def function(empty, single):
        reduced = empty.sum(1), empty.prod(1), empty.mean(1), empty.logsumexp(1), empty.all(1)
        joined = torch.cat([empty, single.expand(2, 1)], 1), empty @ empty.t(), empty.softmax(1)
        return reduced, joined, single.sum(0), single.softmax(-1), single.argmax(), single.cumsum(0)

    assert_agrees(function, noise(2, 0), noise())


def test_empty_tensors_of_dtypes_that_an_op_otherwise_refuses():
    assert_agrees(lambda x, y: (y.softmax(0), x.gather(0, y)), noise(3, 2), torch.ones(2, 0).byte())


def test_a_fully_masked_row_of_attention_is_zero():
    mask = torch.tensor([[True, False, True], [False, False, False], [True, True, True]])
    assert_agrees(F.scaled_dot_product_attention, *(noise(1, 2, 3, 4) for _ in range(3)), mask)


def test_writes_at_indices():
    def function(x, index, source):
        masked = x.clone()
        masked[x > 0] = 7.0
        return (
            masked,
            x.index_add(0, index[:, 0], source, alpha=2),
            x.index_put((index[:, 0],), source, accumulate=True),
            x.scatter_add(0, index, source),
            [
                x.scatter_reduce(0, index, source, how, include_self=False)
                for how in ("mean", "amax")
            ],
        )

    assert_agrees(function, noise(4, 3), torch.randint(4, (5, 3)), noise(5, 3))


@pytest.mark.parametrize("position", [-5, 4, 2**32])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x[index],
        lambda x, index: x.gather(0, index),
        lambda x, index: x.index_add(0, index, x[:2]),
        lambda x, index: F.max_unpool1d(x[None, :2], index[None], 2),
        lambda x, index: F.nll_loss(x.expand(2, 4), index),
    ],
    ids=["index", "gather", "index_add", "unpool", "nll_loss"],
)
def test_an_index_out_of_range_is_an_error(function, position):
    with pytest.raises(IndexError, match="index out of range"):
        compiled(function)(noise(4), torch.tensor([1, position]))


def test_integer_division_by_zero_is_an_error():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.floor_divide)(torch.tensor([4, 2]), torch.tensor([2, 0]))


def test_a_python_integer_wraps_to_the_tensors_dtype():
    x = torch.tensor([0, 1, 7, 200, 255], dtype=torch.uint8)
    assert_agrees(lambda x: (x // -2, x % -3, torch.fmod(x, -3), x + -1), x)


def test_a_dilated_window_that_misses_the_input_has_eagers_index():
    assert_agrees(lambda x: F.max_pool2d(x, 2, 1, 1, 3, return_indices=True), noise(1, 1, 2, 2))


def test_lookups_along_two_dims_of_one_element():
    def function(x, index):
        sums = x.sum((0, 1), keepdim=True).exp()
        return sums.index_select(0, index) + sums.index_select(1, index)

    assert_agrees(function, noise(9, 9, 5), torch.zeros(3, dtype=torch.int64))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * F.avg_pool1d(x, 7).sigmoid(),
        lambda x: torch.where(x > 0, x[:, ::16], x[:, 3::16].expand_as(x)),
        lambda x: x[:, ::16] - x[:, :: x.shape[1]] + x[:, ::16].squeeze(1)[:, None],
    ],
    ids=["pooled", "strided", "both"],
)
def test_a_size_expression_of_one_broadcasts(function):
    for shape in [(3, 7), (4, 9)]:
        assert_gradients_agree(function, noise(*shape), dynamic=True)


def test_a_dynamic_extreme_of_nothing_is_an_error():
    function = torch.compile(lambda x: x[5:].max(), backend="npucc", dynamic=True)
    assert function(torch.arange(9.0)) == 8
    with pytest.warns(FallbackWarning), pytest.raises(RuntimeError, match="numel"):
        function(torch.arange(5.0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_python_numbers_are_rounded_to_16_bits_where_eager_rounds_them(dtype):
    def function(x, single):
        rounded = x - 0.3, x + 1001, x % 0.3, x.fmod(0.3), 0.3 % x, x % single, single * x
        return *rounded, x * 0.3, x / 0.3, x // 0.3, x * single, F.leaky_relu(x, 0.3)

    x = torch.cat([torch.tensor(0.3).to(dtype) * torch.tensor([-4, 1, 64]), noise(61)]).to(dtype)
    got, expected = (each(x, torch.tensor(0.3)) for each in (compiled(function), function))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_integers_meet_python_floats_in_the_default_dtype():
    def function(x):
        return x > 1_700_000_000.5, x == 1_700_000_001.0, x / 3, x * 0.1, x.sqrt()

    x = torch.arange(1_699_999_999, 1_700_000_003)
    assert_agrees(function, x)
    torch.set_default_dtype(torch.float64)
    try:
        assert_agrees(function, x)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_numbers_and_steps_round_to_16_bits_as_in_eager(dtype):
    def function(x, y, index):
        quotients = 77.7 // x, y // x, x // 0.013, torch.div(y, x, rounding_mode="trunc")
        products = torch.xlogy(x, 1.3), torch.xlogy(x, 1e6), torch.special.xlog1py(x, 1.3)
        return F.softshrink(x, 0.3), x.index_add(0, index, y, alpha=0.3), quotients, products

    args = (noise(500) * 3).to(dtype), (noise(500) * 90).to(dtype), torch.arange(500)
    torch.testing.assert_close(compiled(function)(*args), function(*args), rtol=0, atol=0)


def test_softshrink_has_no_gradient_at_its_rounded_threshold():
    x = torch.tensor([0.3, -0.3, 0.1, 2]).bfloat16()
    assert_gradients_agree(lambda x: F.softshrink(x, 0.3), x)


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3)])
def test_the_gradient_of_an_empty_group_norm(shape):
    if not shape[1] and torch.__version__ >= "2.14":
        pytest.skip("eager refuses zero channels")
    args = noise(*shape), noise(shape[1]), noise(shape[1])
    assert_gradients_agree(lambda x, weight, bias: F.group_norm(x, 2, weight, bias), *args)


def test_the_softmax_of_nothing_may_have_any_dtype():
    assert_agrees(lambda x: (x.softmax(0), x.softmax(1)), torch.zeros(3, 0, dtype=torch.bool))
