"""Attention skips the keys that a mask of data hides, and is right whatever the mask is."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import TARGETS, assert_same, compiled, noise

import npucc

LOWEST = torch.finfo().min


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def by_hand(q, k, v, mask):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = (q @ k.mT * 0.1).tanh() * 5
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ v


def window(starts, rows, keys, width=10**6):
    """For each sequence, the keys up to each row's position, and no more than `width` of them."""
    behind = torch.tensor(starts)[:, None, None, None] + torch.arange(rows)[:, None]
    behind = behind - torch.arange(keys)
    return (behind >= 0) & (behind < width)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("heads", "shared", "rows"), [(3, 1, 1), (2, 2, 1), (2, 1, 70)])
@pytest.mark.parametrize("function", [attend, by_hand])
def test_hidden_slots_are_not_read(function, heads, shared, rows, target):
    q, k, v = noise(1, heads, rows, 16), *noise(2, 1, shared, 2048, 16)
    mask = window([800], rows, 2048, width=100)
    mask = mask if function is attend else torch.where(mask, 0, LOWEST)
    expected = function(q, k, v, mask)
    v[:, :, :512] = v[:, :, 1024:] = math.nan
    assert_same(compiled(function, target)(q, k, v, mask), expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("function", "rows"), [(attend, 1), (attend, 37), (by_hand, 2)])
def test_any_mask_gives_eagers_result(function, rows, target):
    q, k, v = noise(3, 2, rows, 16), *noise(2, 3, 1, 768, 16)
    masks = [window([0, 255, 700], rows, 768), window([767, 256, -5], rows, 768, width=3)]
    masks.append(torch.rand(3, 1, rows, 768) < 0.002)
    for mask in masks:
        for hidden in -math.inf, LOWEST, -20.0:
            bias = torch.where(mask, noise(768), hidden)
            assert_same(compiled(function, target)(q, k, v, bias), function(q, k, v, bias))


@pytest.mark.parametrize("target", TARGETS)
def test_one_compile_serves_any_rows_and_keys(target):
    function = compiled(by_hand, target, dynamic=True)
    for rows, keys in (5, 300), (33, 40), (70, 515):
        args = noise(2, 3, rows, 16), *noise(2, 2, 3, keys, 16), window([0, 130], rows, keys)
        assert_same(function(*args), by_hand(*args))


@pytest.mark.parametrize("rows", [20, 200])
@pytest.mark.parametrize("function", [attend, by_hand])
@pytest.mark.parametrize("is_float", [False, True])
def test_a_mask_as_large_as_the_scores_leaves_them_unstored(is_float, function, rows):
    mask = window([50], rows, 1000)
    args = noise(1, 1, rows, 16), *noise(2, 1, 1, 1000, 16)
    args += (torch.where(mask, noise(1000), LOWEST) if is_float else mask,)
    program = npucc.compile(function, args)
    assert_same(program(*args), function(*args))
    assert program.plan.layout().arena_bytes < rows * 1000


def test_two_softmaxes_that_share_their_maximum():
    def both(q, k, v):
        return attend(q, k, v, None) + (q @ k.mT * 0.25).softmax(-1) @ k

    args = noise(1, 1, 3, 16), *noise(2, 1, 1, 1024, 16)
    assert_same(compiled(both, "cpu,cores=2")(*args), both(*args))
