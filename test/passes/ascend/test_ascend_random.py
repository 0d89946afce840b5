"""Random ops, shapes, dtypes, layouts and scratchpads: eager agrees and Huawei's compiler accepts.

`NPUCC_TEST_CASES=500` runs more of them, and `NPUCC_TEST_SEED` chooses where they start.
"""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from programs import checked, noise

FIRST = int(os.environ.get("NPUCC_TEST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("NPUCC_TEST_CASES", 24)))
FLOATS = [torch.float32] * 3 + [torch.float16, torch.bfloat16]
ANY = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


class Draw(random.Random):
    def shape(self, rank=None, most=60_000):
        sides = [1, 2, 3, 5, 8, 9, 16, 31, 33, 64, 100, 257, 1100, 20_001]
        while math.prod(shape := self.choices(sides, k=rank or self.randint(1, 4))) > most:
            pass
        return shape

    def tensor(self, shape, dtypes=FLOATS):
        """Dims in any order in memory, sometimes with gaps between their elements."""
        dims = list(range(len(shape)))
        order = self.sample(dims, len(shape)) if self.random() < 0.4 else dims
        steps = self.choices([1] * 12 + [2, 11], k=len(shape))
        values = noise(*shape, dtype=self.choice(dtypes))
        values = torch.rand(shape) < 0.5 if values.dtype == torch.bool else values
        sizes = [size * step for size, step in zip(shape, steps)]
        memory = torch.empty_permuted(sizes, order, dtype=values.dtype)
        return memory[tuple(slice(None, None, step) for step in steps)].copy_(values)

    def dims(self, x):
        return self.sample(range(x.dim()), self.randint(1, x.dim()))


def pointwise(draw):
    x = draw.tensor(draw.shape(), ANY[:5] + ANY[6:])
    y = draw.tensor([draw.choice([1, size]) for size in x.shape], [x.dtype])
    function = draw.choice(
        [
            lambda x, y: x * y - y,
            lambda x, y: (torch.where(x < y, x, y), x >= y, x != y),
            lambda x, y: (x.abs().clamp(max=3).to(torch.uint8) > 9, y.bool() ^ (x > 0), -x),
            lambda x, y: x.maximum(y) + torch.arange(x.shape[-1]).to(x.dtype) % 7 * (y > 0),
            lambda x, y: torch.sigmoid(x / 8) * torch.tanh(y / 8),
        ]
    )
    return function, x, y


def integers(draw):
    x = draw.tensor(draw.shape(most=5000), ANY[6:])
    y = draw.tensor(x.shape[-1:], [x.dtype]).abs() % 6 + 1
    return lambda x, y: (x // y, x % y, (x ^ y) | (x & 5), x << y, x >> 2), x, y


def moved(draw):
    x = draw.tensor(draw.shape(), ANY)
    dim, dims, step = draw.randrange(x.dim()), draw.dims(x), draw.randint(2, 4)
    function = draw.choice(
        [
            lambda x: x.flip(dims),
            lambda x: x.transpose(dim, -1).contiguous(),
            lambda x: x.transpose(dim, 0).flatten()[::step].clone(),
            lambda x: torch.cat([x, x.narrow(dim, 0, 1), x.flip(dim)], dim),
            lambda x: F.pad(x, (step * 3, step), value=1),
            lambda x: x.repeat_interleave(step, dim),
            lambda x: x.roll(step, dim),
        ]
    )
    return function, x


def reduced(draw):
    x = draw.tensor(draw.shape(), ANY)
    dims, dim = draw.dims(x), draw.randrange(x.dim())
    functions = [
        lambda x: x.sum(dims),
        lambda x: (x.amax(dims), x.amin(dim)),
        lambda x: ((x > 1).any(dim), (x > 0).all(dim), x.count_nonzero(dims)),
        lambda x: x.max(dim)[:],
        lambda x: (x if x.element_size() != 2 else x.float()).cumsum(dim),
    ]
    return draw.choice(functions), x


def normalized(draw):
    x = draw.tensor(draw.shape())
    dims, dim = draw.dims(x), draw.randrange(x.dim())
    functions = [
        lambda x: x.softmax(dim),
        lambda x: torch.native_layer_norm(x, x.shape[dim:], None, None, 0.1)[0],
        lambda x: torch.var_mean(x, dims, correction=0),
        lambda x: (x.logsumexp(dims), F.normalize(x, 3, dim)),
    ]
    return draw.choice(functions), x


def pooled(draw):
    rank, size = draw.randint(1, 3), draw.choice([2, 3, 3, 5, 9])
    shape = [*draw.shape(2, 200), *(size + side for side in draw.shape(rank, 300))]
    x = draw.tensor(shape, [torch.float32])
    window = size, draw.randint(1, size), draw.randint(0, size // 2)
    outputs, ceil = draw.choices(range(1, 9), k=rank), draw.random() < 0.3

    def op(name):
        return getattr(F, f"{name}{rank}d")

    def unpooled(x):
        return op("max_unpool")(*op("max_pool")(x, 2, return_indices=True), 2, 2, 0, x.shape[2:])

    functions = [
        lambda x: op("max_pool")(x, *window, ceil_mode=ceil, return_indices=True),
        lambda x: op("avg_pool")(x, *window, ceil_mode=ceil),
        lambda x: op("adaptive_avg_pool")(x, outputs),
        lambda x: op("adaptive_max_pool")(x, outputs),
        unpooled,
    ]
    return draw.choice(functions), x


def indexed(draw):
    x = draw.tensor(draw.shape(most=20_000), ANY)
    dim, count = draw.randrange(x.dim()), draw.choice([1, 3, 40])
    shape = [count if each == dim else min(size, 20) for each, size in enumerate(x.shape)]
    index = torch.randint(x.shape[dim], shape)
    functions = [
        lambda x, index: x.gather(dim, index),
        lambda x, index: x.index_select(dim, index.flatten()[:count]),
        lambda x, index: x.float().scatter_add(dim, index, x.gather(dim, index).float()),
    ]
    return draw.choice(functions), x, index


def contracted(draw):
    dtypes, (batch, m, k, n) = [draw.choice(FLOATS)], draw.shape(4, 3_000_000)
    if draw.random() < 0.5 or max(batch, m, k, n) > 100:
        batch = min(batch, 5)
        return (lambda x, y: x @ y), draw.tensor([batch, m, k], dtypes), draw.tensor([k, n], dtypes)
    size, stride, groups = draw.randint(1, 3), draw.randint(1, 2), draw.choice([1, 1, 2])
    x = draw.tensor([min(batch, 2), k * groups, m + size, 7], dtypes)
    weight = draw.tensor([n * groups, k, size, size], dtypes)
    return lambda x, w: F.conv2d(x, w, None, stride, size // 2, 1, groups), x, weight


FAMILIES = [pointwise, integers, moved, reduced, normalized, pooled, indexed, contracted]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_case(seed):
    torch.manual_seed(seed)
    draw, family = Draw(seed), FAMILIES[seed % len(FAMILIES)]
    function, *args = family(draw)
    options = {"scratchpad": draw.choice([32, 192]) * 1024, "dynamic": draw.random() < 0.25}
    line = function.__code__.co_firstlineno if hasattr(function, "__code__") else None
    print(family.__name__, line, options, [(x.shape, x.stride(), x.dtype) for x in args])
    checked(function, *args, **options)
