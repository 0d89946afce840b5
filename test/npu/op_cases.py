"""Ops on the npu device against eager, on each target. See test_npu_device.py."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import npucc.npu  # noqa: F401
from npucc import ops
from npucc.dynamo import host, single_ops
from npucc.runtime.errors import FallbackWarning, UnsupportedError

pytestmark = pytest.mark.filterwarnings("error::npucc.runtime.errors.FallbackWarning")


@pytest.fixture(autouse=True, params=["cpu", "ascend910b"])
def target(request, monkeypatch):
    monkeypatch.setenv("NPUCC_TARGET", request.param)
    torch.manual_seed(0)
    return request.param


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), tree)


def unpooled(pool, unpool):
    return lambda x: unpool(*pool(x, 2, return_indices=True), 2)


def into_out(x):
    out = x.new_empty(0)
    assert torch.norm(x, 3, [1, 2], out=out, dtype=torch.float32) is out
    return out


FAMILIES = {
    "batch_norm": (lambda x, m, v: F.batch_norm(x, m, v.abs()), (4, 5), (5,), (5,)),
    "instance_norm": (F.instance_norm, (3, 6, 17)),
    "layer_norm": (lambda x: F.layer_norm(x, (6, 17)), (3, 6, 17)),
    "local_response_norm": (lambda x: F.local_response_norm(x, 3), (2, 5, 7)),
    "normalize": (F.normalize, (2, 5, 7)),
    "normalize_batch": (lambda x: ops.normalize_batch(x, x.new_tensor([3, 7]).int(), 1), (2, 5, 7)),
    "norm_into_out": (into_out, (2, 5, 7, 3)),
    "least_magnitude": (lambda x: torch.norm(x, -math.inf, [0, 2], keepdim=True), (2, 5, 7)),
    "pdist": (F.pdist, (5, 3)),
    "avg_pool": (lambda x: F.avg_pool3d(x, 3, 2), (1, 2, 5, 5, 6)),
    "adaptive": (
        lambda x: (F.adaptive_avg_pool1d(x, 3), F.adaptive_max_pool1d(x, 3)),
        (2, 7),
    ),
    "lp_pool_of_halves": (lambda x: F.lp_pool2d(x.half(), 1, 2).float().round(), (1, 2, 4, 6)),
    "unpool": (unpooled(F.max_pool2d, F.max_unpool2d), (1, 2, 4, 6)),
    "numbers_as_operands": (lambda x: (x % 2, x.int() & 5, torch.xlogy(2, x.abs())), (5,)),
    "ones": (lambda x: [x.new_ones(3, 2, dtype=t) for t in (torch.uint8, torch.half)], (1,)),
    "ones_into_out": (lambda x: torch.ones(2, 3, out=x.to(torch.int8)), (2, 3)),
}


@pytest.fixture
def runs(monkeypatch):
    """The target of each run of compiled code."""
    runs, compile_region = [], host.compile_region

    def recording(captured, target):
        function = compile_region(captured, target)
        return lambda *arguments: (runs.append(target.backend), function(*arguments))[1]

    monkeypatch.setattr(host, "compile_region", recording)
    single_ops.compiled_op.cache_clear()
    return runs


@pytest.mark.parametrize("family", FAMILIES)
def test_op_runs_as_our_kernels(family, target, runs):
    function, *shapes = FAMILIES[family]
    inputs = [torch.randn(shape) for shape in shapes]
    results = function(*moved(inputs, "npu"))
    assert set(runs) == {target} and all(x.is_npu for x in tree_leaves(results))
    assert_close(moved(results, "cpu"), function(*inputs))


def test_a_fused_op_compiles_once_and_runs_whole(runs):
    x, gamma = torch.randn(3, 8), torch.randn(8)
    for _ in range(3):
        results = ops.add_rms_norm(x.npu(), x.npu(), gamma.npu())
    assert len(runs) == 3 and single_ops.compiled_op.cache_info().misses == 1
    assert_close(moved(results, "cpu"), ops.add_rms_norm(x, x, gamma))


def test_views_alias_and_writes_show_through():
    def program(x):
        x.t()[1:, ::2].mul_(2)
        x.view(-1)[0] = 5
        x[:, 1] += x[:, 2]
        return x, x.unfold(1, 2, 1).sum(2), x.view(torch.int32)[0, 0].item()

    x = torch.randn(3, 4)
    assert_close(moved(program(x.npu()), "cpu"), program(x))


def test_printing():
    assert repr(torch.tensor([1.5, 2]).npu()) == "tensor([1.5000, 2.0000], device='npu:0')"


def test_training_follows_eager():
    def train(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return moved(dict(model.state_dict()), "cpu")

    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), torch.randn(6, 4)
    assert_close(train(copy.deepcopy(model).npu(), x.npu()), train(model, x))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_recurrent_cells(kind):
    cell, x = kind(3, 2), torch.randn(4, 3)
    assert_close(moved(copy.deepcopy(cell).npu()(x.npu()), "cpu"), cell(x))


def test_torch_compile():
    def function(x, offset):
        y = F.layer_norm(x + offset.to(x.device), (5,)) * torch.arange(5, device=x.device)
        return y, y.sum(1).cpu(), x[0]

    x, offset = torch.randn(3, 5, requires_grad=True), torch.randn(5)
    there = x.detach().npu().requires_grad_()
    torch.compiler.reset()
    y, total, row = torch.compile(function, backend="npucc")(there, offset)
    assert y.is_npu and total.is_cpu and row.data_ptr() == there.data_ptr()
    total.sum().backward()
    expected = function(x, offset)
    expected[1].sum().backward()
    assert_close(moved((y, total, there.grad), "cpu"), (*expected[:2], x.grad))


def test_torch_compile_defaults_to_npucc_and_the_devices_target(target, runs):
    torch.compiler.reset()
    assert torch.compile(lambda x: x.abs() * 2)(torch.tensor([-1.0]).npu()).item() == 2
    assert runs == [target]


def test_an_op_with_no_lowering_runs_in_eager_and_says_so():
    x = torch.tensor([0.0, 1, 0, 2])
    with pytest.warns(FallbackWarning, match="nonzero"):
        assert x.npu().nonzero().tolist() == [[1], [3]]


def test_float64_runs_in_eager_on_the_ascend(monkeypatch, runs):
    monkeypatch.setenv("NPUCC_TARGET", "ascend910b")
    x = torch.randn(5, dtype=torch.float64)
    with pytest.warns(FallbackWarning, match="does not support torch.float64"):
        assert torch.equal(x.npu().cumprod(0).cpu(), x.cumprod(0))
    assert not runs


def test_errors_are_eagers():
    with pytest.raises(IndexError, match="Dimension out of range"):
        torch.ones(3).npu().norm(1, 2)
    with pytest.raises(RuntimeError, match=r"expected input with shape \[\*, 2\]"):
        F.layer_norm(torch.ones(3).npu(), [2])
    with pytest.raises(RuntimeError, match="non-zero size"):
        F.adaptive_avg_pool3d(torch.ones(1, 2, 0, 4, 4).npu(), 3)


def test_complex_numbers_move_but_do_not_compute():
    x = torch.randn(4, dtype=torch.complex64)
    assert_close(x.npu().conj().cpu(), x.conj())
    with pytest.raises(UnsupportedError, match="does not support complex numbers"):
        x.npu().norm(5)


def test_the_steps_of_sync_batch_norm_add_up_to_batch_norm():
    x, weight, grad = torch.randn(6, 3, 4, requires_grad=True), torch.randn(3), torch.randn(6, 3, 4)
    running = [torch.zeros(3), torch.ones(3)]
    x_, weight_, grad_, running_ = moved((x.detach(), weight, grad, running), "npu")
    y = F.batch_norm(x, *running, weight, training=True)
    y.backward(grad)

    counts = torch.tensor([8, 16]).npu()
    parts = zip(*(torch.batch_norm_stats(part, 1e-5) for part in x_.split([2, 4])))
    merge = torch.batch_norm_gather_stats_with_counts
    stats = merge(x_, *map(torch.stack, parts), *running_, 0.1, 1e-5, counts)
    y_ = torch.batch_norm_elemt(x_, weight_, None, *stats, 1e-5)
    sums = torch.batch_norm_backward_reduce(grad_, x_, *stats, weight_, True, False, False)[:2]
    x_grad = torch.batch_norm_backward_elemt(grad_, x_, *stats, weight_, *sums, counts)
    assert_close(moved((y_, x_grad, running_), "cpu"), (y, x.grad, running))
