"""The native tests of a call's arguments agree with the slow ones that they stand in for."""

import random

import numpy as np
import pytest
import torch

import npucc
from npucc.runtime.arrays import NumpyArrays
from npucc.tensors import Tensors
from npucc.tensors.overlap import writes_interleave
from npucc.torch_internals.native_tensors import builtins


def shortened():
    x = torch.ones(30)[6:].view(4, 6)
    x.untyped_storage().resize_(29 * 4)
    return x


OTHERS = {
    "a number": lambda: 3,
    "dtype": lambda: torch.ones(4, 6, dtype=torch.int32),
    "shape": lambda: torch.ones(3, 6),
    "rank": lambda: torch.ones(4, 6, 1),
    "strides": lambda: torch.ones(6, 4).t(),
    "negated": lambda: torch._neg_view(torch.ones(4, 6)),
    "meta": lambda: torch.ones(4, 6, device="meta"),
    "sparse": lambda: torch.ones(4, 6).to_sparse(),
    "oneDNN": lambda: torch.ones(4, 6).to_mkldnn(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(6)] * 4),
    "zero": lambda: torch._efficientzerotensor((4, 6)),
    "a short storage": shortened,
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", OTHERS)
def test_a_guard_refuses(name):
    x = torch.ones(4, 6)
    accepts = Tensors().guard([x, x])
    assert accepts(x, x) and accepts(x, torch.ones(30)[6:].view(4, 6))
    assert not accepts(x, OTHERS[name]())
    assert not accepts(x) and not accepts(x, x, x)


def test_a_guard_holds_written_arguments_to_being_writable():
    array, frozen = np.ones(3), np.ones(3)
    frozen.flags.writeable = False
    accepts = NumpyArrays().guard([array, array], written=[1])
    assert accepts(frozen, array) and not accepts(array, frozen)
    with torch.inference_mode():
        accepts = Tensors().guard([x := torch.ones(3)], written=[0])
        assert accepts(x)
    assert not accepts(x)


def test_ranges_are_apart_exactly_when_none_that_is_written_meets_another():
    draw, memory, answers = random.Random(0), torch.zeros(96), set()
    for _ in range(400):
        values = [7, 0.5]
        for _ in range(draw.randrange(1, 5)):
            typed = memory.view(draw.choice([torch.float32, torch.int16, torch.uint8]))
            shape, strides = ([draw.randrange(low, 4) for _ in range(2)] for low in (1, 0))
            values.append(typed.as_strided(shape, strides, draw.randrange(40)))
        draw.shuffle(values)
        written = frozenset(draw.sample(range(len(values)), 2))
        answers.add(answer := builtins().apart(written, *values))
        assert answer != writes_interleave(values, written)
    assert answers == {False, True}
    assert not builtins().apart({0}, memory, torch.ones(3).to_sparse())


def test_dynamo_does_not_trace_into_a_program():
    program, graphs = npucc.compile(torch.neg, (torch.ones(3),)), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def around(x):
        return program(x + 1) * 2

    assert [around(torch.full((3,), x)).tolist() for x in (1.0, 2.0)] == [[-4] * 3, [-6] * 3]
    assert len(graphs) == 2
