"""Compiling a function as one graph, and holding its results to eager's."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

TARGETS = ["cpu", "ascend910b"]
TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


def compiled(function, target="cpu", **settings):
    options = {"target": target, "fallback": False}
    return torch.compile(function, backend="npucc", fullgraph=True, options=options, **settings)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def assert_same(got, expected):
    """The same values, dtypes and shapes, and the same strides wherever those matter."""
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        bound = TOLERANCES.get(getattr(theirs, "dtype", None), 0)
        torch.testing.assert_close(ours, theirs, rtol=bound, atol=bound, equal_nan=True)
        if isinstance(theirs, torch.Tensor):
            assert _strides(ours) == _strides(theirs)


def assert_agrees(function, *args, target="cpu", **settings):
    """Results and the arguments after the call are eager's."""
    ours, theirs = (tree_map_only(torch.Tensor, _twin, args) for _ in range(2))
    got = compiled(function, target, **settings)(*ours)
    assert_same((got, ours), (function(*theirs), theirs))


def assert_gradients_agree(function, *args, target="cpu", **settings):
    def run(variant):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        results = [y for y in tree_leaves(variant(*inputs)) if y.requires_grad]
        seeds = [torch.arange(y.numel()).sin().view(y.shape).to(y.dtype) for y in results]
        torch.autograd.backward(results, seeds)
        return results, [x.grad for x in inputs if x.grad is not None]

    assert_same(run(compiled(function, target, **settings)), run(function))


def _twin(x):
    """A copy with the same strides and storage offset."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1 and x.numel()]
