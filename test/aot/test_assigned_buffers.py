"""A buffer that is assigned to leaves its old tensor to whatever else has it."""

import pytest
import torch
from torch.export import export

import npucc
from npucc.runtime.errors import UnsupportedError

X = torch.ones(3)


class Holder(torch.nn.Module):
    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.step(self, x)


class Another(Holder):
    pass


def assign(self, x):
    self.h = self.h + x
    return self.h * 1


def add_in_place(self, x):
    self.h += x
    return self.h * 1


def test_a_second_name_is_refused_unless_the_write_is_in_place():
    zeros = torch.zeros(3)
    with pytest.raises(UnsupportedError, match=r"buffer h, .* of start\. .*clone"):
        npucc.compile(Holder(assign, start=zeros, h=zeros), (X,))
    program = npucc.compile(Holder(add_in_place, start=zeros, h=zeros), (X,))
    assert [program(X)[0] for _ in range(2)] == [1, 2]


def test_methods_share_an_assigned_buffer_only_as_one_attribute():
    model = Holder(assign, h=torch.zeros(3))
    step = export(model, (X,))
    for other in Holder(lambda s, x: s.k + x, k=model.h), Another(lambda s, x: s.h + x, h=model.h):
        with pytest.raises(UnsupportedError, match="of the method read"):
            npucc.compile({"step": step, "read": export(other, (X,))})
    model.step = lambda self, x: self.h + x
    program = npucc.compile({"step": step, "read": export(model, (X,))})
    assert [program[name](X)[0] for name in ("step", "read")] == [1, 2]


def swap(self, x):
    self.h, self.c = self.c + x, self.h
    return self.h * 2


@pytest.mark.parametrize("step", [assign, add_in_place, swap])
def test_an_assignment_in_a_submodule_is_kept(step):
    model = torch.nn.Sequential(Holder(step, h=torch.zeros(3), c=torch.full((3,), 5.0)))
    program = npucc.compile(model, (X,))
    assert npucc.check(program, model, (X,)).passed
    for _ in range(3):
        assert program(X).equal(model(X))


def test_a_submodule_may_neither_grow_a_buffer_nor_assign_to_a_shared_one():
    def grow(self, x):
        self.h = torch.cat([self.h, x])
        return self.h.sum()

    zeros = torch.zeros(3)
    with pytest.raises(UnsupportedError, match="another shape or dtype to its buffer 0.h"):
        npucc.compile(torch.nn.Sequential(Holder(grow, h=zeros)), (X,))
    with pytest.raises(UnsupportedError, match="clone"):
        npucc.compile(torch.nn.Sequential(Holder(assign, h=zeros, start=zeros)), (X,))
