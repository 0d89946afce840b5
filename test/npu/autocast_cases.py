"""Mixed precision on the device. See test_npu_device.py."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import npucc.npu  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")

HALF, SINGLE = torch.float16, torch.float32

# Each takes a float16 and a float32 matrix.
RULES = {
    "product": (lambda h, s: torch.linalg.multi_dot([s, h]), HALF),
    "dot": (lambda h, s: torch.dot(h[0], s[0]), SINGLE),
    "dot_of_halves": (lambda h, s: torch.dot(h[0], h[1]), HALF),
    "tensordot": (lambda h, s: torch.tensordot(h, s, 1), SINGLE),
    "cross": (lambda h, s: torch.cross(h, s, dim=1), SINGLE),
    "bilinear": (lambda h, s: F.bilinear(h, h, s[None]), SINGLE),
    "index_put": (lambda h, s: s.index_put((h[0].long(),), h[0]), SINGLE),
    "scatter_add": (lambda h, s: h.scatter_add(0, h.long(), s), SINGLE),
    "grid_sample": (lambda h, s: F.grid_sample(h[None, None], s[None, None, :, :2]), SINGLE),
    "sinh": (lambda h, s: (h * 16).sinh(), SINGLE),
    "norm": (lambda h, s: torch.ops.aten.norm.Scalar(h), SINGLE),
    "margin_loss": (lambda h, s: F.soft_margin_loss(h, h), SINGLE),
    "sum": (lambda h, s: h.sum(), SINGLE),
    "sum_as_told": (lambda h, s: h.sum(dtype=HALF), HALF),
    "norm_as_told": (lambda h, s: torch.linalg.vector_norm(h.half(), dtype=HALF), HALF),
    "softmax_as_told": (lambda h, s: torch.softmax(h, 0, HALF), HALF),
    "integers": (lambda h, s: (h * 0).int().sum(), torch.int64),
}


@pytest.mark.filterwarnings("ignore:Default grid_sample")
@pytest.mark.parametrize("name", RULES)
def test_each_op_runs_in_the_dtype_of_its_rule(name):
    function, dtype = RULES[name]
    torch.manual_seed(0)
    half, single = torch.rand(3, 3).half(), torch.rand(3, 3)
    with torch.autocast("npu"):
        result = function(half.npu(), single.npu())
    assert_close(result.cpu(), function(half.float(), single).to(dtype), rtol=2e-3, atol=1e-3)


def test_the_unsafe_loss_is_refused():
    x = torch.ones(2).npu()
    with torch.npu.amp.autocast(), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(x, x)


def test_a_compiled_graph_follows_the_rules():
    def function(x):
        return (y := x @ x), torch.dot(y[0], x[0])

    x, compiled = torch.rand(3, 3).npu(), torch.compile(function, backend="npucc")
    for enabled in (True, False):
        with torch.npu.amp.autocast(enabled):
            product, dot = compiled(x)
        assert (product.dtype, dot.dtype) == (HALF if enabled else SINGLE, SINGLE)


@pytest.mark.parametrize(("dynamic", "scale"), [(True, 2.0**16), (False, 2.0**17)])
def test_the_scaler_skips_a_step_that_overflows(dynamic, scale):
    weight = torch.ones(3, 3, device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    scaler = torch.npu.amp.GradScaler(2.0**17, dynamic=dynamic)
    for factor in (1, 2**-4):
        optimizer.zero_grad()
        with torch.autocast("npu"):
            loss = (weight @ torch.eye(3).npu()).sum() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == scale and weight[0].tolist() == [1 - 2**-4] * 3
