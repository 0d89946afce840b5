"""npucc's HIVM gives eager's results when Huawei's conversion, not the simulator, interprets it."""

import pytest
import torch
import torch.nn.functional as F
from programs import assert_close, compiled, noise
from vendor_cpu import VendorCpu

CASES = {
    "layer_norm": (lambda x, w: F.layer_norm(x, (77,), w, w), (250, 77), (77,)),
    "group_norm": (lambda x, w: F.silu(F.group_norm(x, 3, w)), (2, 6, 5, 7), (6,)),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), (9, 5, 11)),
    "local_response_norm": (lambda x: F.local_response_norm(x, 3, 0.5, 0.5), (2, 7, 3, 5)),
    "streamed_softmax": (lambda x: x.log_softmax(1), (2, 60_001)),
    "column_statistics": (lambda x: torch.var_mean(x, 0), (70, 33)),
    "vector_norms": (lambda x: (x.norm(1, 0), x.norm(2, 1), x.norm(torch.inf)), (9, 130)),
    "argmax": (lambda x: x.argmax(1), (5, 333)),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), (2, 3, 17, 19)),
    "avg_pool": (lambda x: F.avg_pool3d(x, 3, 2, 1, count_include_pad=False), (2, 5, 6, 7)),
    "adaptive_pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 5)), (4, 13, 11)),
    "unpool": (lambda x: F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2), (3, 14)),
    "fill": (lambda x: x + torch.arange(9.0) * torch.ones(4, 1), (4, 9)),
    "pointwise": (lambda x, y: torch.where(x > y, x.floor(), 1 - y.exp()), (6, 1, 9), (5, 9)),
    "views": (lambda x: torch.cat([x.t(), x.flip(1).t()[::2]]), (10, 13)),
    "lookup": (lambda x, y: x[y.argmax(1)], (300, 40), (7, 300)),
    "thin_matmul": (torch.matmul, (30, 50), (50,)),
}


def run_on_vendor_cpu(program):
    for linked in program.method().linked:
        linked._executor = VendorCpu(linked.packed.plan, linked.constants)


@pytest.mark.parametrize("name", CASES)
def test_converted_hivm_agrees_with_eager(name):
    torch.manual_seed(0)
    function, *shapes = CASES[name]
    args = [noise(*shape) for shape in shapes]
    program = compiled(function, *args)
    run_on_vendor_cpu(program)
    assert_close(program(*args), function, args)


def test_converted_hivm_takes_dynamic_sizes():
    program = compiled(lambda x: x.softmax(1), noise(5, 40), dynamic=True)
    run_on_vendor_cpu(program)
    x = noise(67, 301)
    assert_close(program(x), lambda x: x.softmax(1), [x])
