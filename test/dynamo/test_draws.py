"""Random ops draw eager's numbers, and leave the graph in one piece."""

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_same, compiled, noise
from torch.utils.checkpoint import checkpoint

from npucc.dynamo import host
from npucc.runtime.errors import FallbackWarning, KernelError
from npucc.torch_internals.bernoulli import quick_bernoulli


@pytest.fixture
def regions(monkeypatch):
    found, compile_region = [], host.compile_region
    monkeypatch.setattr(
        host, "compile_region", lambda *args: found.append(args) or compile_region(*args)
    )
    return found


def outcome(function, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_(x.requires_grad)
    results = function(x)
    if x.requires_grad:
        results.square().sum().backward()
    return results, x.grad, torch.get_rng_state()


def every_draw(x):
    x = x.sigmoid()
    return [
        *(F.dropout(x, 0.3), F.dropout(x, 1.0), F.dropout1d(x), F.alpha_dropout(x, 0.2, True)),
        *(torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 9), torch.rand(x.shape)),
        *(x.clone().uniform_(2, 3), x.clone().normal_(), x.clone().exponential_()),
        *(torch.normal(x, 2.0), torch.normal(1.0, x), torch.normal(x[0], x)),
        *(x.bernoulli(), x.bernoulli(0.1), x + x.clone().bernoulli_(0.4)),
        *(F.dropout(x + 1, 0.2, inplace=True), x.clone().bernoulli_(x[0].double())),
        *(x[0].multinomial(1), F.gumbel_softmax(x), x[0][torch.randperm(x.shape[1])]),
        x.clone()[:, ::2].normal_() + x[:, ::2],
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ]


@pytest.mark.parametrize(("order", "dynamic"), [((0, 1, 2), True), ((2, 0, 1), False)])
def test_draws_are_eagers_and_do_not_cut_the_graph(order, dynamic, regions):
    x = noise(5, 6, 7).permute(order)
    assert_same(outcome(compiled(every_draw, dynamic=dynamic), x), outcome(every_draw, x))
    assert len(regions) == 1


@pytest.mark.parametrize("repeats", [False, True])
def test_each_pass_of_training_is_one_region(repeats, regions):
    def block(x):
        hidden = F.dropout(x.sin(), 0.3).cos() + F.dropout(x, 1.0)
        return F.dropout(hidden * torch.randn_like(hidden) * torch.randn_like(hidden)).tanh()

    def function(x):
        return (checkpoint(block, x, use_reentrant=False) if repeats else block(x)).exp()

    x = noise(6, 7).requires_grad_()
    assert_same(outcome(compiled(function), x), outcome(function, x))
    assert len(regions) == 2


def test_a_draw_that_depends_on_data_runs_in_eager_in_its_turn():
    def function(x):
        return F.dropout(x), torch.poisson(x.exp()), F.dropout(x + 1)

    x = noise(20)
    with pytest.warns(FallbackWarning, match="poisson"):
        assert_same(outcome(torch.compile(function, backend="npucc"), x), outcome(function, x))


def test_bad_probabilities_are_errors():
    with pytest.raises(KernelError, match="a negative number"):
        compiled(lambda x: (x - 2).multinomial(1))(torch.ones(3))


def test_masks_of_any_length_from_any_place_in_the_generators_state():
    def masks(fill):
        torch.manual_seed(3)
        for length in (0, 1, 311, 312, 313, 1, 624, 5000, 7):
            yield fill(torch.empty(length, dtype=torch.bool), 0.7), torch.get_rng_state()
            yield torch.rand(length % 2), fill(torch.empty(9, dtype=torch.bool), float(length % 2))

    if (quick := quick_bernoulli()) is None:
        pytest.skip("this build of torch draws in another way")
    assert_same(list(masks(quick)), list(masks(torch.Tensor.bernoulli_)))
