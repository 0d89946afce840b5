"""Draws kernels that nothing was tuned on: an op family, then shapes, axes, layout and dtype."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

Function = Callable[..., Any]
Case = tuple[str, Function, tuple[torch.Tensor, ...]]


def draw_cases(count: int, seed: int) -> Iterator[Case]:
    """Each case's main input holds between 1 and 16 MB."""
    for number in range(count):
        torch.manual_seed(seed + number)
        draw = _Draw(f"{seed}/{number}")
        family = draw.choice(
            [_norm, _norm, _channel_norm, _softmax, _pool, _pool, _reduce, _reduce]
        )
        name, function, (x, *others) = family(draw)
        order = "".join(map(str, x.dim_order()))
        layout = "" if x.is_contiguous() else f" order {order}"
        shape, dtype = "x".join(map(str, x.shape)), str(x.dtype).removeprefix("torch.")
        yield f"{number}: {name} {shape} {dtype}{layout}", function, (x, *others)


class _Draw(random.Random):
    def between(self, low: float, high: float) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def tensor(self, *inner: int, channels_last: bool = False) -> torch.Tensor:
        """A tensor with one more dim, in front, that brings it to a size worth timing."""
        dtype = self.choice([torch.float32] * 4 + [torch.float16, torch.bfloat16])
        elements = self.between(2**20, 2**24) / dtype.itemsize
        x = torch.randn(math.ceil(elements / math.prod(inner)), *inner).to(dtype)
        if channels_last:
            return x.movedim(1, -1).contiguous().movedim(-1, 1)
        return x

    def images(self, dims: int, channels: int | None = None) -> torch.Tensor:
        sides = [self.between(*{1: (50, 4000), 2: (7, 160), 3: (6, 30)}[dims]) for _ in range(dims)]
        last = dims > 1 and self.random() < 0.35
        return self.tensor(channels or self.between(3, 128), *sides, channels_last=last)

    def any_tensor(self) -> torch.Tensor:
        dims = self.choice([1, 1, 2, 3])
        x = self.tensor(*(self.between(2, {1: 30_000, 2: 500, 3: 64}[dims]) for _ in range(dims)))
        order = self.sample(range(x.dim()), x.dim())
        return x.permute(order) if self.random() < 0.4 else x


def _norm(draw: _Draw) -> Case:
    width = draw.between(3, 16_000)
    x = draw.tensor(width)
    weight, bias = torch.randn(2, width).to(x.dtype)

    def by_hand(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias

    name, function = draw.choice(
        [
            ("layer_norm", lambda x, w, b: F.layer_norm(x, (width,), w, b)),
            ("rms_norm", lambda x, w, b: F.rms_norm(x, (width,), w, 1e-6)),
            ("layer_norm+gelu", lambda x, w, b: F.gelu(F.layer_norm(x, (width,), w, b))),
            ("norm by hand", by_hand),
        ]
    )
    return name, function, (x, weight, bias)


def _channel_norm(draw: _Draw) -> Case:
    groups = draw.choice([1, 2, 4, 8, 32])
    x = draw.images(2, groups * draw.between(2, 12))
    weight, bias = torch.rand(2, x.shape[1]).to(x.dtype) + 0.5
    name, function = draw.choice(
        [
            (f"group_norm {groups}", lambda x, w, b: F.group_norm(x, groups, w, b)),
            ("instance_norm", lambda x, w, b: F.instance_norm(x, weight=w, bias=b)),
            ("batch_norm training", lambda x, w, b: F.batch_norm(x, None, None, w, b, True)),
            ("batch_norm+relu", lambda x, w, b: F.batch_norm(x, b, w, w, b).relu()),
            ("normalize", lambda x, w, b: F.normalize(x)),
            ("local_response_norm", lambda x, w, b: F.local_response_norm(x.float(), 5)),
        ]
    )
    return name, function, (x, weight, bias)


def _softmax(draw: _Draw) -> Case:
    x, op = draw.any_tensor(), draw.choice([F.softmax, F.log_softmax])
    dim = draw.choice([x.dim() - 1, draw.randrange(x.dim())])
    return f"{op.__name__} dim {dim}", lambda x: op(x, dim), (x,)


def _pool(draw: _Draw) -> Case:
    dims, kind = draw.choice([1, 2, 2, 2, 3]), draw.choice(["max", "avg"])
    x = draw.images(dims)
    x = x.float() if dims == 3 else x  # eager has no 16-bit average in three dims
    if draw.random() < 0.25:
        size = draw.choice([1, 2, 3, 5, 7])
        op = getattr(F, f"adaptive_{kind}_pool{dims}d")
        return f"adaptive_{kind}_pool {size}", lambda x: op(x, size), (x,)
    size = draw.choice([2, 2, 3, 3, 4, 5])
    window = size, draw.choice([1, 2, size]), draw.choice([0, size // 2])
    indices = {"return_indices": True} if kind == "max" and draw.random() < 0.2 else {}
    op = partial(getattr(F, f"{kind}_pool{dims}d"), **indices)
    return f"{kind}_pool {window}{' indices' * bool(indices)}", lambda x: op(x, *window), (x,)


def _reduce(draw: _Draw) -> Case:
    x = draw.any_tensor()
    name = draw.choice(["sum", "mean", "var", "amax", "argmax", "logsumexp", "norm"])
    dims = tuple(sorted(draw.sample(range(x.dim()), draw.choice([1, 1, 1, 2]))))
    if name == "norm":
        order = draw.choice([1, 2, 3, math.inf])
        return f"norm {order} dims {dims}", lambda x: torch.linalg.vector_norm(x, order, dims), (x,)
    dim = dims[0] if name == "argmax" else dims
    return f"{name} dims {dim}", lambda x: getattr(torch, name)(x, dim), (x,)
