"""Capturing an exported program, where nothing can be left to the host."""

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_same, noise

import npucc
from npucc.runtime.errors import UnsupportedError


def test_numbers_made_from_dynamic_sizes():
    def function(x):
        return x[-5:] / x.shape[0] ** 0.5, x[: min(x.shape[0], 4)].cumsum(0) * (1 - 2 / x.shape[0])

    program = npucc.compile(function, (noise(8, 3),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    for rows in (8, 21):
        x = noise(rows, 3)
        assert_same(program(x), function(x))


def test_a_write_through_idle_dropout_is_kept():
    def function(x):
        y = x + 1
        F.dropout(y, training=False).mul_(2)
        return y

    x = noise(4)
    assert_same(npucc.compile(function, (x,))(x), function(x))


def test_every_op_without_a_lowering_is_listed_with_its_source_line():
    with pytest.raises(
        UnsupportedError, match=r"(?s)aten\.special_i1.*test_exported\.py.*aten\.i0"
    ):
        npucc.compile(lambda x: torch.special.i1(x).i0(), (noise(4),))
