"""The device's generators, in eager, compiled and checkpointed code. See test_npu_device.py."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import npucc.npu  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")


def draws(x):
    """Random ops of each form, with some on the CPU between them."""
    return [
        torch.rand_like(x),
        torch.rand(4),
        torch.randn(20, device=x.device),
        torch.randn_like(x, device="cpu"),
        torch.randint(3, 99, (4,), device=x.device),
        torch.randint_like(x, 99),
        torch.randperm(9, device=x.device),
        torch.bernoulli(x / 2),
        torch.multinomial(x, 3),
        torch.normal(x, x),
        torch.poisson(x * 9),
        x.clone().uniform_(),
        x.clone().normal_(),
        x.clone().exponential_(),
        x.clone().bernoulli_(0.5),
        F.dropout(x, 0.5),
        F.dropout(x.cpu(), 0.5),
        F.dropout(x.clone(), 0.5, inplace=True),
        F.rrelu(-x, training=True),
        torch.distributions.Gamma(x, x, validate_args=False).rsample(),
    ]


def seeded_run(function, *args):
    torch.manual_seed(1)
    torch.npu.manual_seed(np.int64(2))
    results = [each.cpu() for each in function(*args)]
    return results, torch.get_rng_state(), torch.npu.get_rng_state()


def test_a_compiled_graph_draws_what_eager_draws_on_each_device():
    x = torch.ones(32, device="npu")
    compiled = torch.compile(draws, backend="npucc")
    assert_close(seeded_run(compiled, x), seeded_run(draws, x))


def noisy(x):
    return F.dropout(x * torch.rand(x.shape, device=x.device), 0.5).sin().asin()


@pytest.mark.parametrize("how", ["reentrant", "hooks", "closure", "nested", "compiled"])
def test_a_checkpoint_repeats_its_draws_and_leaves_the_sequence_alone(how):
    def saved(x):
        if how == "closure":
            return checkpoint(lambda: noisy(x), use_reentrant=False)
        block = (lambda x: checkpoint(noisy, x, use_reentrant=False)) if how == "nested" else noisy
        return checkpoint(block, x, use_reentrant=how == "reentrant")

    def step(function):
        x = torch.ones(32, device="npu", requires_grad=True)
        y, between = function(x), torch.rand(2, device="npu")
        y.sum().backward()
        return y, between, x.grad

    function = torch.compile(saved, backend="npucc") if how == "compiled" else saved
    assert_close(seeded_run(step, function), seeded_run(step, noisy))


def test_a_generator_of_the_device_has_a_sequence_of_its_own():
    def draw(generator):
        return torch.randn(4, device="npu", generator=generator).tolist()

    before = torch.npu.get_rng_state_all()
    own = torch.Generator(device="npu").manual_seed(5)
    copies = own.clone_state(), copy.deepcopy(own), pickle.loads(pickle.dumps(own))
    first = draw(own)
    assert all(draw(each) == first and each.device.type == "npu" for each in copies)
    assert isinstance(own, torch.Generator) and type(torch.Generator()) is torch.Generator
    assert_close(torch.npu.get_rng_state_all(), before)
    torch.npu.default_generators[0].manual_seed(5)
    assert draw(None) == first
    torch.npu.random.set_rng_state_all(before)
    assert_close(torch.npu.get_rng_state("npu:0"), before[0])


def test_dynamo_leaves_an_op_to_the_device_without_tracing_its_kernel():
    def function(x):
        return x.clone().random_(9), torch.rand(3, device="npu", generator=own.manual_seed(4))

    x, own = torch.ones(8, device="npu"), torch.Generator("npu")
    assert_close(seeded_run(torch.compile(function), x), seeded_run(function, x))
