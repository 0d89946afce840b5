"""Branches, loops and positions that are data, under torch.compile."""

import pytest
import torch
from agreement import TARGETS, assert_agrees, assert_gradients_agree, assert_same, compiled, noise
from torch import cond, while_loop


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_falls_back(target):
    def settle(x):
        x = cond(x.sum() > 0, lambda x: x * torch.tensor([1.0, 2, 3]), torch.abs, (x,))
        trips, x = while_loop(lambda _, x: x.max() > 1, lambda i, x: (i + 1, x / 2), (0, x))
        return x + trips, trips

    function, ones = compiled(settle, target, dynamic=True), torch.ones(4, 3)
    with torch.no_grad():
        assert_same(function(ones), (ones * torch.tensor([1, 2, 3]) / 4 + 2, 2))
        assert_same(function(torch.full((5, 3), -0.5)), (torch.full((5, 3), 0.5), 0))


def test_the_gradient_of_a_branch():
    def branch(x, w):
        return cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x * w[0], (x,))

    for sign in (1, -1):
        assert_gradients_agree(branch, sign * noise(3, 4).abs(), noise(4, 4))


@pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")
def test_the_gradient_of_a_loop():
    def power(x, w):
        return while_loop(lambda x: x.sum() < 20, lambda x: (x * w,), (x,))[0]

    x, w = torch.ones(3, requires_grad=True), torch.full((3,), 2.0, requires_grad=True)
    torch.compile(power, backend="npucc", fullgraph=True)(x, w).sum().backward()
    assert_same((x.grad, w.grad), (torch.full((3,), 8.0), torch.full((3,), 12.0)))


def test_a_tensor_is_an_index_and_bounds_a_slice():
    def remember(cache, position):
        cache[:, position] = 1
        return cache[1][position] + cache[:, :position].sum(1)

    for position in (3, -1):
        assert_agrees(remember, noise(2, 9, 4), torch.tensor(position))
