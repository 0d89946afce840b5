"""Attention streams over its keys however it is spelled, and skips what a causal mask hides."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import TARGETS, assert_same, compiled, noise

from npucc.dialects.tile import Loop, ops_in
from npucc.passes import pipeline

attend = F.scaled_dot_product_attention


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
    "one token": lambda q, k, v: attend(q[:, :, :1], k, v),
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
