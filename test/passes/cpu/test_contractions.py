"""Products, convolutions and attention against eager, on drawn shapes, layouts and machines."""

import random
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F

import npucc

Case = tuple[Callable[..., torch.Tensor], list[torch.Tensor]]

# Small caches and many cores cut small problems into ragged tiles, as large ones are cut.
TARGETS = [
    "cpu",
    "cpu,cores=7,launch_cycles=1,scratchpad_bytes=8192",
    "cpu,cores=3,launch_cycles=1,vector_bytes=64,registers=32",
    "cpu,cores=2,launch_cycles=1,vector_bytes=16,registers=32,scratchpad_bytes=32768",
]
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def size(rng: random.Random, most: int = 100) -> int:
    return rng.choice([rng.randint(1, 8), rng.randint(1, most), 16 * rng.randint(1, 4)])


def product(rng: random.Random) -> Case:
    rows, depth, columns = size(rng), size(rng, 900), size(rng)
    batch = rng.choice([(), (), (size(rng, 3) % 5 + 1,)])
    shapes = (*batch, rows, depth), (*batch, depth, columns), (columns,)
    return lambda x, w, bias: (x @ w + bias).relu(), list(map(torch.randn, shapes))


def convolution(rng: random.Random, transposed: bool = False) -> Case:
    rank, groups = rng.choice([1, 2, 2]), rng.choice([1, 1, 2, 3])
    channels, features = rng.choice([1, 3, 8, 20, 70]), rng.choice([1, 5, 16, 37])

    def each(low: int, high: int) -> list[int]:
        return [rng.randint(low, high) for _ in range(rank)]

    options = {"stride": each(1, 3), "padding": each(0, 2), "dilation": each(1, 2)}
    x = torch.randn(rng.randint(1, 2), groups * channels, *each(7, 15))
    sides = (groups * channels, features) if transposed else (groups * features, channels)
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    operands = [x, torch.randn(*sides, *each(1, 4)), torch.randn(groups * features)]
    return lambda *args: function(*args, groups=groups, **options), operands


def transposed_convolution(rng: random.Random) -> Case:
    return convolution(rng, transposed=True)


def depthwise(rng: random.Random) -> Case:
    channels, taps = rng.choice([5, 16, 37]), rng.choice([3, 5, 7])
    options = {"stride": rng.randint(1, 2), "padding": taps // 2, "groups": channels}
    x = torch.randn(2, channels, rng.randint(3, 21), rng.randint(3, 40))
    x = x.contiguous(memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))
    return lambda x, w: F.conv2d(x, w, **options), [x, torch.randn(channels, 1, taps, taps)]


def attention(rng: random.Random) -> Case:
    batch, heads, sharing = rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 2)
    queries, keys, depth = size(rng), size(rng, 500), size(rng, 70)
    options = {"is_causal": rng.random() < 0.4, "enable_gqa": True}
    shapes = [(batch, heads * sharing, queries, depth), *[(batch, heads, keys, depth)] * 2]
    shapes += [(batch, 1, queries, keys)] * (not options["is_causal"] and rng.random() < 0.5)
    operands = list(map(torch.randn, shapes))
    return lambda *args: F.scaled_dot_product_attention(*args, **options), operands


def relaid(rng: random.Random, x: torch.Tensor) -> torch.Tensor:
    order = list(range(x.dim()))
    if rng.random() < 0.4:
        rng.shuffle(order)
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])


def assert_close(result: torch.Tensor, exact: torch.Tensor) -> None:
    bound = TOLERANCE[result.dtype] * exact.abs().max().item()
    torch.testing.assert_close(result.double(), exact, rtol=0, atol=bound)


class Weighted(torch.nn.Module):
    """Takes the first operand, and holds the others as weights."""

    def __init__(self, function: Callable[..., torch.Tensor], weights: list[torch.Tensor]) -> None:
        super().__init__()
        self.function, self.weights = function, torch.nn.ParameterList(weights)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *self.weights)


def compiled(
    function: Callable[..., torch.Tensor], **settings: bool
) -> Callable[..., torch.Tensor]:
    torch._dynamo.reset()
    return torch.compile(function, backend="npucc", options={"fallback": False}, **settings)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "draw", [product, convolution, transposed_convolution, depthwise, attention]
)
@torch.no_grad()
def test_drawn_case_matches_eager(draw: Callable[[random.Random], Case], seed: int) -> None:
    rng = random.Random(f"{draw.__name__} {seed}")
    torch.manual_seed(seed)
    function, operands = draw(rng)
    dtype = rng.choice([torch.float32] * 3 + list(TOLERANCE))
    operands = [relaid(rng, operand.to(dtype)) for operand in operands]
    exact = function(*(operand.double() for operand in operands))
    if rng.random() < 0.5:
        function, operands = Weighted(function, operands[1:]), operands[:1]
    program = npucc.compile(function, tuple(operands), target=TARGETS[seed % len(TARGETS)])
    assert_close(program(*operands), exact)


@torch.no_grad()
def test_one_program_serves_every_size_of_a_product() -> None:
    torch.manual_seed(0)
    rows, depth, columns = torch.export.dims("rows", "depth", "columns")
    shapes = {"x": (rows, depth), "w": (columns, depth)}

    class Linear(torch.nn.Module):
        def forward(self, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
            return F.linear(x, w).tanh()

    program = npucc.compile(Linear(), (torch.ones(5, 7), torch.ones(9, 7)), dynamic_shapes=shapes)
    for m, k, n in [(1, 1, 1), (6, 16, 8), (131, 400, 257), (17, 3, 300), (10, 0, 9), (0, 5, 5)]:
        x, w = torch.randn(m, k) / 20, torch.randn(n, k)
        torch.testing.assert_close(program(x, w), Linear()(x, w))


@torch.no_grad()
def test_dynamic_convolution_and_attention_match_eager() -> None:
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(5, 24, 3, stride=2, padding=1)

    def network(image: torch.Tensor) -> torch.Tensor:
        tokens = layer(image).flatten(2).unflatten(1, (2, 12)).mT.contiguous()
        return F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)

    function = compiled(network, dynamic=True)
    for batch, height, width in [(2, 9, 11), (3, 40, 37), (4, 6, 7)]:
        image = torch.randn(batch, 5, height, width)
        torch.testing.assert_close(function(image), network(image))


@torch.no_grad()
def test_a_weight_changed_between_calls_is_seen() -> None:
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(40, 50), torch.randn(20, 40)
    function = compiled(layer)
    function(x)
    layer.weight.data.mul_(-2)
    torch.testing.assert_close(function(x), layer(x))


@pytest.mark.parametrize("seed", range(9))
def test_a_convolution_and_its_gradients_match_eager(seed: int) -> None:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    function, operands = (convolution, transposed_convolution, depthwise)[seed % 3](rng)
    operands = [relaid(rng, operand).requires_grad_() for operand in operands]
    wide = [operand.detach().double().requires_grad_() for operand in operands]
    options = {"target": TARGETS[seed % len(TARGETS)], "fallback": False}
    torch._dynamo.reset()
    result = torch.compile(function, backend="npucc", options=options)(*operands)
    exact, weights = function(*wide), torch.randn_like(result)
    gradients = torch.autograd.grad(result, operands, weights)
    for got, expected in zip(
        (result, *gradients), (exact, *torch.autograd.grad(exact, wide, weights.double()))
    ):
        assert_close(got.detach(), expected.detach())


@pytest.mark.parametrize("size, stride, side", [(3, 2, 9), (4, 2, 8), (1, 2, 7), (2, 3, 5)])
def test_a_transposed_convolution_multiplies_no_zeros(size: int, stride: int, side: int) -> None:
    """An infinite weight would make NaN of each zero that lies between the pixels."""
    x, w = torch.ones(1, 16, side, side), torch.ones(16, 16, size, size)
    w[..., 0, 0] = torch.inf

    def inside(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return F.conv_transpose2d(x, w, stride=stride)

    middle = slice(size, -size)
    result, expected = npucc.compile(inside, (x, w))(x, w), inside(x.double(), w.double()).float()
    assert torch.equal(result[..., middle, middle], expected[..., middle, middle])


@torch.no_grad()
def test_a_long_sum_keeps_its_accuracy() -> None:
    torch.manual_seed(0)
    x, w = torch.rand(8, 200_000), torch.rand(200_000, 16)
    result = npucc.compile(lambda x, w: x @ w, (x, w))(x, w)
    torch.testing.assert_close(result.double(), x.double() @ w.double(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("heads, length", [(4, 100), (1, 300), (2, 20_000)])
def test_attention_is_one_launch_that_stores_no_scores(heads: int, length: int) -> None:
    operands = tuple(torch.zeros(1, heads, length, 32) for _ in range(3))
    plan = npucc.compile(lambda *args: F.scaled_dot_product_attention(*args), operands).plan
    assert len(plan.launches) == 1
    assert not plan.arena


@torch.no_grad()
def test_a_causal_mask_built_from_position_differences_matches_eager() -> None:
    """As language models build it. The shifted slice of a concatenation folds a select away."""

    def attend(x: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(x.shape[2])
        document = (positions.diff(prepend=positions[:1] - 1) != 1).cumsum(0)
        mask = (positions <= positions[:, None]) & (document == document[:, None])
        return F.scaled_dot_product_attention(x, x, x, mask)

    torch.manual_seed(0)
    x = torch.randn(1, 2, 20, 16)
    torch.testing.assert_close(compiled(attend)(x), attend(x))
