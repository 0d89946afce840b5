"""A user's lowering keeps working once npucc has one for the same op."""

import torch
from agreement import compiled

from npucc.passes.lowering.registry import LOWERINGS, lowering


def test_a_lowering_from_outside_replaces_ours(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "aten.neg", LOWERINGS["aten.neg"])  # to be put back
    lowering("neg")(lambda out, x: x * 5)
    assert compiled(lambda x: -x)(torch.ones(3)).tolist() == [5] * 3
