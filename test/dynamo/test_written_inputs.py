"""Which inputs a graph may write, and when two of them overlap."""

import random

import pytest
import torch

from npucc.runtime.errors import InputError, KernelError
from npucc.tensors.overlap import writes_overlap


def test_overlap_is_that_of_the_bytes():
    draw, memory = random.Random(0), torch.zeros(512, dtype=torch.uint8)

    def view():
        shape = [draw.randrange(4) + (draw.random() < 0.9) for _ in range(draw.randrange(4))]
        typed = memory.view(draw.choice([torch.uint8, torch.int16, torch.int32]))
        return typed.as_strided(shape, [draw.randrange(9) for _ in shape], draw.randrange(12))

    for _ in range(500):
        written, *others = view(), view(), view()
        memory.zero_()
        written.fill_(-1)
        assert writes_overlap([written, *others], {0}) == any(x.any() for x in others)
    assert not writes_overlap(torch.empty(8, 2, 8192, 64, dtype=torch.int8).unbind(1), {0, 1})


def bump(a, b, at):
    a.add_(1)
    return b[at]


def test_a_graph_that_raises_has_not_written_to_interleaved_inputs():
    compiled, x = torch.compile(bump, backend="npucc"), torch.zeros(4, 2, 3, 8)
    with pytest.raises(KernelError):
        compiled(x[:, 0], x[:, 1], torch.tensor([99]))
    assert not x.any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_later_calls_may_interleave_in_other_ways_or_overlap(dynamic):
    compiled, at = torch.compile(bump, backend="npucc", dynamic=dynamic), torch.tensor([1])
    ours, theirs = (torch.arange(192.0).view(4, 3, 2, 8) for _ in range(2))
    for a, b in [(0, 1), (2, 0), (1, 1), (0, 2)]:
        assert compiled(ours[:, a], ours[:, b], at).equal(bump(theirs[:, a], theirs[:, b], at))
        assert ours.equal(theirs)


def test_gradients_pass_beside_a_write_to_an_interleaved_input():
    def function(a, b, weight):
        a.add_(1)
        return (weight * b * a).sum(), a[0], b[1]

    def effects(function):
        x, weight = torch.arange(48.0).view(2, 2, 3, 4), torch.ones(4, requires_grad=True)
        loss, *views = function(x[:, 0], x[:, 1], weight)
        loss.backward()
        return x, weight.grad, [view.data_ptr() - x.data_ptr() for view in views]

    torch.testing.assert_close(effects(torch.compile(function, backend="npucc")), effects(function))


def test_an_inference_tensor_is_written_only_in_inference_mode():
    compiled, others = torch.compile(bump, backend="npucc"), (torch.ones(2), torch.tensor([1]))
    with torch.inference_mode():
        compiled(x := torch.zeros(4), *others)
    with pytest.raises(InputError, match="an input, which is an inference tensor"):
        compiled(x, *others)
    assert (x == 1).all()

    def in_its_own_block(x):
        with torch.inference_mode():
            x.add_(1)

    torch.compile(in_its_own_block, backend="npucc")(x)
    assert (x == 2).all()
