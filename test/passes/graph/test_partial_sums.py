"""A norm's backward pass reads its inputs in one launch."""

import pytest
import torch
from agreement import TARGETS, assert_same, noise

import npucc


def layer_norm(grad, x, weight):
    mean, rstd = x.mean(-1, keepdim=True), x.var(-1, False, keepdim=True).rsqrt()
    return torch.ops.aten.native_layer_norm_backward(
        grad, x, x.shape[-1:], mean, rstd, weight, weight, [True] * 3
    )


def rms_norm(grad, x, weight):
    rstd = x.square().mean(-1, keepdim=True).rsqrt()
    scaled, normal = grad * weight, x * rstd
    grad_x = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd
    return grad_x, (grad * normal).sum(list(range(x.dim() - 1)))


def launches_that_read_the_inputs(program):
    plan = program.plan
    return sum(not set(launch.operands).isdisjoint(plan.inputs[:2]) for launch in plan.launches)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("function", "shape"),
    [(layer_norm, (1024, 96)), (layer_norm, (3, 211, 40)), (rms_norm, (67, 3, 5, 72))],
)
def test_one_launch_reads_the_inputs(function, shape, target):
    inputs = noise(*shape) / 8, noise(*shape), noise(shape[-1])
    program = npucc.compile(function, inputs, target=target)
    assert_same(program(*inputs), function(*inputs))
    assert launches_that_read_the_inputs(program) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_any_number_of_rows(target):
    def inputs(rows):
        return noise(rows, 80) / 8, noise(rows, 80), noise(80)

    rows = {0: torch.export.Dim("rows")}
    program = npucc.compile(
        layer_norm, inputs(900), dynamic_shapes=(rows, rows, None), target=target
    )
    assert launches_that_read_the_inputs(program) == 1
    for each in map(inputs, (2, 64, 333)):
        assert_same(program(*each), layer_norm(*each))
