"""Launches that do not wait for each other go as one, and give what they would give apart."""

import random

import pytest
import torch
import vendor
from agreement import TARGETS, assert_agrees, assert_same, noise
from torch.export import Dim

import npucc

SHAPES = [(3,), (70, 33), (), (20_001,), (5, 1, 9), (3,)]


def names(program):
    return [program.plan.kernels[each.kernel].name for each in program.plan.launches]


def descend(weights, grads, counts):
    for weight, grad, count in zip(weights, grads, counts):
        count.add_(1)
        weight.sub_(grad / count)
    return [grad.square().sum() for grad in grads]


@pytest.mark.parametrize("target", TARGETS)
def test_many_updates_take_a_few_launches_and_are_saved(target, tmp_path):
    def lists():
        torch.manual_seed(0)
        shapes = SHAPES * 4
        return *([noise(*x) for x in shapes] for _ in range(2)), [noise().abs() for _ in shapes]

    npucc.compile(descend, lists(), target=target).save(tmp_path / "step.npu")
    program, ours, theirs = npucc.load(tmp_path / "step.npu"), lists(), lists()
    assert len(names(program)) <= 5, names(program)
    for _ in range(2):
        assert_same((program(*ours), ours), (descend(*theirs), theirs))


@pytest.mark.parametrize("target", TARGETS)
def test_members_have_sizes_of_their_own(target):
    def function(xs):
        return [x.exp() if n % 2 else x.sum(1) for n, x in enumerate(xs)]

    def inputs(*lengths):
        return ([noise(length, 40) for length in lengths],)

    dynamic = ([{0: Dim(f"rows{n}", min=0)} for n in range(4)],)
    program = npucc.compile(function, inputs(5, 6, 7, 8), dynamic_shapes=dynamic, target=target)
    assert names(program) == ["bundle_0"]
    for lengths in ((1, 3000, 0, 17), (900, 0, 1, 2), (0, 0, 0, 0)):
        given = inputs(*lengths)
        assert_same(program(*given), function(*given))


@pytest.mark.parametrize("seed", range(6))
def test_reads_and_writes_keep_their_order(seed):
    draw = random.Random(seed)
    steps = [(draw.randrange(3), *draw.sample(range(8), 2)) for _ in range(16)]

    def function(xs):
        results = []
        for kind, written, read in steps:
            if kind == 0:
                xs[written].mul_(0.5).add_(xs[read].mean())
            elif kind == 1:
                xs[written][1:3] = xs[read][:2]
            else:
                results.append(xs[read].flip(0) + xs[written][0])
        return results

    assert_agrees(function, [noise(9 + 700 * n) for n in range(8)], target=TARGETS[seed % 2])


@pytest.mark.parametrize("target", TARGETS)
def test_a_call_that_fails_has_written_nothing(target):
    def function(xs, table, at):
        for x in xs:
            x.add_(1)
        return table[at]

    xs, table = [torch.zeros(4 + n) for n in range(5)], noise(6)
    program = npucc.compile(function, (xs, table, torch.tensor([1])), target=target)
    assert len(names(program)) == 2
    with pytest.raises(IndexError):
        program(xs, table, torch.tensor([6]))
    assert not any(x.any() for x in xs)


def test_each_member_has_the_whole_unified_buffer():
    def function(xs):
        return [x * 2 for x in xs]

    xs = [noise(2_000_000 + n) for n in range(4)]
    (kernel,) = npucc.compile(function, (xs,), target="ascend910b").plan.kernels
    assert 4 * kernel.properties["scratch_bytes"] > 192 << 10
    vendor.accepted(kernel)


def test_large_intermediates_are_not_made_early():
    def function(xs):
        return [(x - x.roll(1, 0).exp().sum(0)) @ x for x in xs]

    def arena(count):
        xs = [noise(256 + n, 256 + n) for n in range(count)]
        return npucc.compile(function, (xs,)).plan.layout().arena_bytes

    assert arena(5) < 1.5 * arena(1)
