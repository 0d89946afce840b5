"""Whole training runs, in which every forward and backward op is a kernel of ours."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from agreement import assert_gradients_agree, assert_same, compiled, noise
from torch import nn

from npucc.passes.lowering import attention
from npucc.runtime.errors import FallbackWarning


def cnn():
    features = [nn.Conv2d(2, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.SiLU()]
    features += [nn.MaxPool2d(2), nn.Conv2d(6, 8, 3), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(8, 3)), torch.randn(8, 2, 8, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(11, 16), layer, nn.Flatten(), nn.Linear(80, 3))
    return model, torch.randint(11, (8, 5))


def train(model, forward, inputs, steps):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(forward(inputs), torch.arange(len(inputs)) % 3)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("build", [cnn, transformer])
def test_fifty_steps_give_eagers_losses_and_the_same_bits_every_run(build):
    model, inputs = build()
    start = copy.deepcopy(model.state_dict())
    forward, runs = compiled(lambda x: model(x)), []
    for variant in (model, forward, forward):
        model.load_state_dict(start)
        runs.append(train(model, variant, inputs, steps=50))
    eager, first, second = runs
    assert eager[-1] < eager[0] / 2
    assert first == pytest.approx(eager, rel=1e-3, abs=1e-5)
    assert first == second


def train_as_one_of_two(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(rendezvous, 2), rank=rank, world_size=2)
    torch.manual_seed(rank)
    ours = nn.Sequential(nn.Linear(6, 600), nn.LayerNorm(600), nn.Linear(600, 600), nn.GELU())
    theirs, inputs = copy.deepcopy(ours), torch.randn(6, 6)
    # The weights fill more than one bucket, so Dynamo splits the graph.
    parallel = [nn.parallel.DistributedDataParallel(m, bucket_cap_mb=1) for m in (ours, theirs)]
    train(ours, torch.compile(parallel[0], backend="npucc", options={"fallback": False}), inputs, 5)
    train(theirs, parallel[1], inputs, 5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    dist.destroy_process_group()


def test_distributed_data_parallel(tmp_path):
    torch.multiprocessing.spawn(train_as_one_of_two, (str(tmp_path / "rendezvous"),), nprocs=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).select(0, 1).unfold(0, 3, 1),
        lambda x: (x * 2).as_strided((4, 3), (2, 1), 1),
        lambda x: (x * 2)[:, None].expand(2, 3, 5).unfold(2, 2, 1),
    ],
    ids=["unfold", "as_strided", "expand"],
)
def test_the_gradient_of_a_result_whose_elements_share_memory(function):
    gradients = []
    for run in (function, torch.compile(function, backend="npucc")):
        result = run(x := torch.ones(2, 5, requires_grad=True))
        result.backward(torch.arange(float(result.numel())).view(result.shape))
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def convolved(x, first, second, gamma):
    y = F.batch_norm(F.conv2d(x, first, padding=1), None, None, gamma, training=True).relu()
    return F.conv2d(F.max_pool2d(y, 2), second).flatten(1)


def test_images_are_saved_channels_last():
    arguments, shapes = (noise(2, 3, 6, 8), noise(5, 3, 3, 3), noise(7, 5, 1, 1), noise(5)), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        compiled(convolved)(*(x.clone().requires_grad_() for x in arguments))
    assert {(2, 6, 8, 5), (2, 3, 4, 5)} <= set(shapes)
    assert {(2, 5, 6, 8), (2, 5, 3, 4)}.isdisjoint(shapes)
    assert_gradients_agree(convolved, *arguments, dynamic=True)


def test_an_op_in_eager_sees_a_saved_image_as_it_was_traced():
    def function(x, weight):
        return F.conv1d(x, weight).i0().view(2, -1).square()

    arguments = noise(2, 3, 6).abs(), noise(4, 3, 2).abs().requires_grad_()
    with pytest.warns(FallbackWarning):
        got = torch.autograd.grad(
            torch.compile(function, backend="npucc")(*arguments).sum(), arguments[1]
        )
    assert_same(got, torch.autograd.grad(function(*arguments).sum(), arguments[1]))


@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (50, 90), (90, 40)])
def test_the_gradients_of_causal_attention_in_bands(queries, keys, monkeypatch):
    def function(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    monkeypatch.setattr(attention, "_BAND_ROWS", 24)
    monkeypatch.setattr(attention, "_GRANULE", 8)
    target = "ascend910b" if queries < keys else "cpu"
    operands = noise(1, 4, queries, 16), noise(1, 2, keys, 16), noise(1, 2, keys, 16)
    assert_gradients_agree(function, *operands, target=target)


def test_cheap_values_are_computed_again_and_not_saved():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(lambda x: (x.sin() * x).cos().sum())(x := noise(5, 7).requires_grad_())
    assert [each.data_ptr() for each in saved] == [x.data_ptr()]
