"""Random chains of ops, on random shapes, layouts and scratchpad sizes, against eager.

`NPUCC_TEST_CHAINS=2000` runs more of them, and `NPUCC_TEST_SEED` chooses where they start.
"""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from agreement import TARGETS, compiled

FIRST = int(os.environ.get("NPUCC_TEST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("NPUCC_TEST_CHAINS", 8)))
MOST_ELEMENTS = 40_000


def draw_step(draw, x):
    """A function of the running value `x` and the first input, whose arguments suit `x`."""
    dim, rank = draw.randrange(x.dim()), x.dim()
    dims = draw.sample(range(rank), draw.randint(1, rank))
    order = draw.sample(range(rank), rank)
    size, stride, outputs = draw.randint(1, 4), draw.randint(1, 3), draw.randint(1, 7)
    padding, flag, start = (
        draw.randint(0, size // 2),
        draw.random() < 0.5,
        draw.randrange(x.shape[dim]),
    )
    groups, factor = math.gcd(x.shape[1 % rank], 6), math.gcd(x.shape[dim], 12)
    order_of_norm = draw.choice([1, 2, 3, math.inf])
    other = torch.randn([extent if draw.random() < 0.6 else 1 for extent in x.shape])
    index = torch.randint(x.shape[dim], (outputs,))
    matrix = torch.randn(outputs * 3, x.shape[-1]) / math.sqrt(x.shape[-1])
    steps = {
        "add": lambda x, _: x + other,
        "mul": lambda x, _: x * other,
        "residual": lambda x, first: x + first,
        "gelu": lambda x, _: F.gelu(x),
        "tanh": lambda x, _: x.tanh() * x,
        "clamp": lambda x, _: x.clamp(-1, 0.5),
        "where": lambda x, _: torch.where(other > 0, x, -0.5),
        "sum": lambda x, _: x.sum(dims, flag),
        "centre": lambda x, _: x - x.mean(dims, True),
        "amax": lambda x, _: x - x.amax(dims, True),
        "max": lambda x, _: x.max(dim, flag).values,
        "var": lambda x, _: x.var(dims, correction=0, keepdim=True) + x,
        "norm": lambda x, _: torch.linalg.vector_norm(x, order_of_norm, dims, flag),
        "logsumexp": lambda x, _: x.logsumexp(dims, flag),
        "cumsum": lambda x, _: x.cumsum(dim),
        "softmax": lambda x, _: x.softmax(dim) * x.shape[dim],
        "log_softmax": lambda x, _: x.log_softmax(dim),
        "layer_norm": lambda x, _: F.layer_norm(x, x.shape[dim:], eps=0.1),
        "group_norm": lambda x, _: F.group_norm(x, groups, eps=0.1),
        "batch_norm": lambda x, _: F.batch_norm(x, None, None, training=True, eps=0.1),
        "local_response_norm": lambda x, _: F.local_response_norm(x, size, 0.5),
        "avg_pool": lambda x, _: F.avg_pool2d(x, size, stride, padding, flag, outputs % 2 == 0),
        "max_pool": lambda x, _: F.max_pool2d(x, size, stride, padding, 1, flag),
        "max_pool1d": lambda x, _: F.max_pool1d(x, size, stride, padding, 2),
        "adaptive_avg_pool": lambda x, _: F.adaptive_avg_pool2d(x, (size, outputs)),
        "adaptive_max_pool": lambda x, _: F.adaptive_max_pool1d(x, outputs),
        "permute": lambda x, _: x.permute(order),
        "flatten": lambda x, _: x.flatten(dim),
        "unflatten": lambda x, _: x.unflatten(dim, (factor, -1)),
        "slice": lambda x, _: x.movedim(dim, 0)[start::stride].movedim(0, dim),
        "flip": lambda x, _: x.flip(dims),
        "repeat": lambda x, _: x.unsqueeze(dim).repeat_interleave(stride, dim),
        "cat": lambda x, _: torch.cat([x, x.sin()], dim),
        "pad": lambda x, _: F.pad(x, (size, padding), value=0.25),
        "index_select": lambda x, _: x.index_select(dim, index),
        "linear": lambda x, _: F.linear(x, matrix.to(x.dtype)),
    }
    return draw.choice(list(steps.items()))


def draw_input(draw):
    """Any order in memory, with gaps and a storage offset."""
    shape = [MOST_ELEMENTS + 1]
    while math.prod(shape) > MOST_ELEMENTS:
        shape = [
            draw.choice([1, 2, 3, 4, 7, 8, 12, 17, 32, 65, 300, 2500])
            for _ in range(draw.randint(1, 4))
        ]
    order = (
        draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.5 else [*range(len(shape))]
    )
    cuts = [draw.choice([(0, 1)] * 6 + [(1, 1), (0, 2)]) for _ in shape]
    memory = torch.empty_permuted([n * step + skip for n, (skip, step) in zip(shape, cuts)], order)
    return memory.normal_()[tuple(slice(skip, None, step) for skip, step in cuts)]


def draw_chain(draw, first):
    names, steps, x, length = [], [], first, draw.randint(2, 7)
    while len(steps) < length:
        name, step = draw_step(draw, x)
        try:
            y = step(x, first)
        except (RuntimeError, ValueError, IndexError):
            continue  # the op does not take this rank or size
        if y.dim() and 0 < y.numel() <= MOST_ELEMENTS and y.isfinite().all():
            names, steps, x = [*names, name], [*steps, step], y
    return names, steps


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_chain_agrees_with_eager(seed, target):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    x = draw_input(draw)
    names, steps = draw_chain(draw, x)
    tapped = draw.randrange(len(steps))
    scratchpad, dynamic = draw.choice([16, 48, 192]) * 1024, draw.random() < 0.25
    print(f"{names} on {tuple(x.shape)}, strides {x.stride()}, {scratchpad=}, {dynamic=}")

    def chain(first):
        values = [first]
        for step in steps:
            values.append(step(values[-1], first))
        return values[-1], values[tapped]

    for dim in range(x.dim() if dynamic else 0):
        torch._dynamo.maybe_mark_dynamic(x, dim)
    got = compiled(chain, f"{target},scratchpad_bytes={scratchpad}")(x)
    for ours, eager, exact in zip(got, chain(x), chain(x.double())):
        # Chains amplify rounding, so allow a multiple of eager's own error.
        allowed = 4 * (eager - exact).abs().max().item() + 2e-5 * (1 + exact.abs().max().item())
        torch.testing.assert_close(ours, exact.float(), rtol=0, atol=allowed)
