"""Compiling a function for the Ascend, and holding it to eager and to Huawei's compiler."""

import torch
import vendor
from torch.utils._pytree import tree_leaves, tree_map_only

import npucc

ROUNDING = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def noise(*shape, dtype=torch.float32):
    return (torch.randn(shape) * (1 if dtype.is_floating_point else 40)).to(dtype)


def compiled(function, *args, scratchpad=None, dynamic=False, chip="ascend910b"):
    target = f"{chip},scratchpad_bytes={scratchpad}" if scratchpad else chip
    shapes = tuple([torch.export.Dim.AUTO] * x.dim() for x in args) if dynamic else None
    return npucc.compile(function, args, target=target, dynamic_shapes=shapes)


def assert_close(got, function, args):
    """As near to eager as rounding allows, relative to the largest result."""
    exact = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
    results = map(tree_leaves, (got, function(*args), function(*exact)))
    for ours, eager, truth in zip(*results, strict=True):
        assert ours.dtype == eager.dtype
        if not eager.is_floating_point():
            torch.testing.assert_close(ours, eager, rtol=0, atol=0)
            continue
        scale = 1 + max(truth.nan_to_num(0, 0, 0).abs().flatten().tolist(), default=0)
        allowed = ROUNDING[eager.dtype] * scale
        torch.testing.assert_close(
            ours.double(), truth.double(), rtol=0, atol=allowed, equal_nan=True
        )


def checked(function, *args, **options):
    """The program, once it has matched eager, and the vendor's verdict on each of its kernels."""
    program = compiled(function, *args, **options)
    assert_close(program(*args), function, args)
    return program, [vendor.accepted(kernel) for kernel in program.plan.kernels]
