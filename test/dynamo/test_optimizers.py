"""Optimizers and the ops on lists that they are made of compile whole, and update in place."""

import itertools

import pytest
import torch
from agreement import TARGETS, assert_agrees, assert_same, noise
from torch import nn, optim

CASES = {
    "sgd": (optim.SGD, {"momentum": 0.9, "nesterov": True, "lr": torch.tensor(0.02)}),
    "adam": (optim.Adam, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    "adamw": (optim.AdamW, {"betas": (0.3, 0.9)}),
    "rmsprop": (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    "adagrad": (optim.Adagrad, {"lr_decay": 0.1}),
    "adadelta": (optim.Adadelta, {}),
    "adamax": (optim.Adamax, {}),
    "asgd": (optim.ASGD, {}),
    "nadam": (optim.NAdam, {}),
    "radam": (optim.RAdam, {}),
    "rprop": (optim.Rprop, {}),
}


def stepped(kind, settings, wrap, steps=7):
    torch.manual_seed(0)
    weights = [nn.Parameter(noise(*shape)) for shape in ((5, 7), (3,))]
    addresses = [each.data_ptr() for each in weights]
    optimizer = kind(weights, **{"lr": 0.05} | settings)
    step = wrap(optimizer.step)
    for _ in range(steps):
        for each in weights:
            each.grad = torch.randn_like(each)
        step()
    assert [each.data_ptr() for each in weights] == addresses
    return weights, [dict(sorted(optimizer.state[each].items())) for each in weights]


def strictly(target):
    options = {"target": target, "fallback": False}
    return lambda step: torch.compile(step, backend="npucc", options=options)


@pytest.mark.parametrize(
    ("name", "foreach"),
    [*zip(CASES, itertools.cycle([True, False])), ("sgd", False), ("adam", True)],
)
def test_steps_are_eagers(name, foreach, target="cpu"):
    kind, settings = CASES[name]
    got = stepped(kind, settings | {"foreach": foreach}, strictly(target))
    assert_same(got, stepped(kind, settings, lambda step: step))


def test_a_step_takes_two_launches_however_many_parameters_there_are():
    model = nn.Sequential(*(nn.Linear(200 + n, 300) for n in range(5)))
    for each in model.parameters():
        each.grad = torch.randn_like(each)
    step = strictly("cpu")(optim.AdamW(model.parameters()).step)
    step()
    with torch.profiler.profile() as profile:
        step()
    assert 0 < sum(event.name.startswith("npucc::") for event in profile.events()) <= 2


def test_steps_on_the_ascend():
    test_steps_are_eagers("adam", True, "ascend910b")


@pytest.mark.parametrize("target", TARGETS)
def test_gradient_clipping(target):
    def clip(weights):
        norm = nn.utils.clip_grad_norm_(weights, 0.5, foreach=True)
        nn.utils.clip_grad_value_(weights, 0.1, foreach=True)
        return norm

    def run(wrap):
        torch.manual_seed(0)
        weights = [nn.Parameter(noise(*shape)) for shape in ((5, 7), (3,), ())]
        for each in weights:
            each.grad = torch.randn_like(each)
        return wrap(clip)(weights), [each.grad for each in weights]

    assert_same(run(strictly(target)), run(lambda function: function))


def test_each_form_of_an_op_on_lists():
    def function(a, b, c):
        xs, ys = [a, b], [b[0], a.abs()]
        results = [
            torch._foreach_add(xs, ys, alpha=2),
            torch._foreach_mul(xs, [2, 0.5]),
            torch._foreach_div(xs, c),
            torch._foreach_maximum(xs, 0.25),
            torch._foreach_pow(2.0, xs),
            torch._foreach_lerp(xs, ys, [0.2, 0.8]),
            torch._foreach_addcmul(xs, ys, xs, [2, 3]),
            torch._foreach_addcdiv(xs, ys, xs, 0.5),
            torch._foreach_norm(xs, 1),
            torch.ops.aten._foreach_powsum(xs, 3),
            torch.ops.aten._foreach_max(xs),
        ]
        torch._foreach_copy_([a], [b[1]])
        torch._foreach_zero_([b])
        return results

    assert_agrees(function, noise(3, 4), noise(3, 4), noise())


@pytest.mark.parametrize("overflowed", [0.0, 1.0])
def test_the_fused_optimizers_ops(overflowed):
    def function(lists, count, lr, scale, found):
        scaled = {"grad_scale": scale, "found_inf": found, "maximize": True}
        adam = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
        torch._fused_adam_(*lists[:5], [count], lr=lr, amsgrad=True, **adam, **scaled)
        torch._fused_adamw_(*lists[5:9], [], [count], lr=0.1, amsgrad=False, maximize=False, **adam)
        shared = {"lr": 0.1, "weight_decay": 0.1, **scaled}
        sgd = {"momentum": 0.9, "dampening": 0.1, "nesterov": True, "is_first_step": False}
        torch._fused_sgd_(*lists[9:12], **sgd, **shared)
        torch._fused_adagrad_(*lists[12:], [count], lr_decay=0.1, eps=1e-8, **shared)

    lists = [[noise(3, 4).abs()] for _ in range(15)]
    assert_agrees(function, lists, *map(torch.tensor, (3.0, 0.1, 4.0, overflowed)))


def test_unscaling_finds_an_overflow():
    def function(grads, found, factor):
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, factor)

    for last in (1.0, torch.inf):
        grads = [noise(3, 4), torch.tensor([0, last])]
        assert_agrees(function, grads, torch.zeros(1), torch.tensor([0.25]))
