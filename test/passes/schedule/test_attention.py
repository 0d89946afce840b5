"""Attention streams over its keys however it is spelled, and skips what a causal mask hides."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import TARGETS, assert_same, compiled, noise

import npucc
from npucc.dialects.tile import Loop, ops_in
from npucc.passes import pipeline

attend = F.scaled_dot_product_attention
HALF = {"rtol": 4e-3, "atol": 4e-3}  # four roundings to float16


def _future(q, k):
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)


def _by_hand(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def _added(q, k, v):
    mask = torch.zeros(q.shape[-2], k.shape[-2]).masked_fill(_future(q, k), -math.inf)
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) * 0.25 + mask
    return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)


CAUSAL = {
    "flag": lambda q, k, v: attend(q, k, v, is_causal=True),
    "filled": lambda q, k, v: (q @ k.mT / 4).masked_fill(_future(q, k), -math.inf).softmax(-1) @ v,
    "added": _added,
    "positions": lambda q, k, v: attend(q[0], k[0], v[0], ~_future(q, k)),
}
OTHERS = {
    "by hand": _by_hand,
    "grouped": lambda q, k, v: attend(q, k[:, :1], v[:, :1], enable_gqa=True),
    "one token": lambda q, k, v: attend(q[:, :, :1], k[:, :, :691], v[:, :, :691]),  # no parts
}


@pytest.fixture
def shared_loops(monkeypatch):
    """The loops that hold both a maximum and a sum."""
    found, lower = [], pipeline.lower_kernel

    def recording(kernel, target):
        module, tiled, scheduled = lower(kernel, target)
        if any(stage.loop for stage in scheduled.stages):
            loops = (each for each in tiled.body if isinstance(each, Loop))
            found.append(max(loops, key=lambda loop: len(list(ops_in(loop.body)))))
        return module, tiled, scheduled

    monkeypatch.setattr(pipeline, "lower_kernel", recording)
    pipeline._binaries.cache_clear()
    return found


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CAUSAL | OTHERS)
def test_attention_streams(name, target, shared_loops):
    function, args = (CAUSAL | OTHERS)[name], (noise(1, 2, 150, 16), *noise(2, 1, 2, 700, 16))
    assert_same(compiled(function, target)(*args), function(*args))
    (loop,) = shared_loops
    assert bool(loop.where) == (name in CAUSAL)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [attend, lambda q, k, v, m: (q @ k.mT + m).softmax(-1) @ v])
def test_hidden_chunks_and_rows_and_extreme_scores_give_eagers_result(function, target):
    q, k, v, mask = noise(1, 1, 20, 16), *noise(2, 1, 1, 600, 16), torch.zeros(20, 600)
    mask[0], mask[1, :590], mask[2, 3:] = -math.inf, -math.inf, -math.inf
    mask[3], mask[4, 599], mask[5, 0] = torch.finfo().min, 1e4, 1e4
    assert_same(compiled(function, target)(q, k, v, mask), function(q, k, v, mask))


@pytest.mark.parametrize("target", TARGETS)
def test_one_compile_serves_any_number_of_keys(target):
    function = compiled(CAUSAL["flag"], target, dynamic=True)
    for tokens in 9, 2, 130, 515:
        args = tuple(noise(3, 1, 2, tokens, 16))
        assert_same(function(*args), CAUSAL["flag"](*args))


def _without_the_last_key(q, k, v):
    return (q @ k.mT).softmax(-1, dtype=torch.float32)[:, :-1].to(v.dtype) @ v


def _with_a_sink(q, k, v):
    scores = torch.cat([q @ k[:-1].mT, q[:, :1]], -1)
    return scores.softmax(-1, dtype=torch.float32)[:, :-1].to(v.dtype) @ v


def _with_squared_weights(q, k, v):
    scores = (q @ k[:-1].mT).float()
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights.half() @ v).float() / (weights * weights.half()).sum(-1, keepdim=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [_without_the_last_key, _with_a_sink, _with_squared_weights])
def test_what_only_looks_like_attention(function, target):
    args = [each.half() for each in (noise(64, 16) / 2, noise(1025, 16), noise(1024, 64))]
    torch.testing.assert_close(compiled(function, target)(*args), function(*args), **HALF)


@pytest.mark.parametrize("target", TARGETS)
def test_no_keys_give_zeros(target):
    keys = torch.export.Dim("keys", min=0, max=300)
    program = npucc.compile(
        lambda s, v: s.softmax(-1) @ v,
        (noise(8, 50), noise(50, 16)),
        dynamic_shapes=({1: keys}, {0: keys}),
        target=target,
    )
    assert torch.equal(program(noise(8, 0), noise(0, 16)), torch.zeros(8, 16))
