"""A left operand whose steps are 4 KiB apart is copied, also in ragged tiles."""

import platform

import pytest
from agreement import assert_same, noise

import npucc

NARROW_BLOCKS = "x86-64-v3" if platform.machine() == "x86_64" else "cpu"


@pytest.mark.parametrize(("depth", "rows"), [(397, 1000), (128, 20)])
def test_the_gradient_of_a_wide_layers_weights(depth, rows):
    def function(grad, x):
        return grad[:, :rows].T @ x

    inputs = noise(depth, 1024) / 8, noise(depth, 200)
    assert_same(npucc.compile(function, inputs, target=NARROW_BLOCKS)(*inputs), function(*inputs))
