"""Norms, with the steps that usually come before and after them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.ops.definition import fused_op, require, widened


@fused_op
def normalize_batch(x: Tensor, lengths: Tensor, kind: int = 0) -> Tensor:
    """`(x - mean) / (std + 1e-5)` for `x` of shape (batch, channels, time).

    The mean and the unbiased standard deviation cover `x[i, :, :lengths[i]]`: each channel by
    itself for kind 0, and all channels together for kind 1. They apply to the whole row.
    """
    require(kind in (0, 1), f"kind is 0 (per channel) or 1 (all channels), not {kind}")
    require(x.dim() == 3, f"x must be (batch, channels, time), not of rank {x.dim()}")
    require(lengths.shape == x.shape[:1], "lengths must hold one entry for each batch item")
    require(not lengths.is_floating_point(), f"lengths must be integers, not {lengths.dtype}")
    wide, dims = widened(x), (2,) if kind == 0 else (1, 2)
    lengths = lengths.long().clamp(0, x.shape[2]).int()[:, None, None]
    inside = torch.arange(x.shape[2], dtype=torch.int32, device=x.device) < lengths
    count = lengths.to(wide.dtype) * (1 if kind == 0 else x.shape[1])
    centred = wide - wide.where(inside, 0).sum(dims, keepdim=True) / count
    variance = centred.where(inside, 0).square().sum(dims, keepdim=True) / (count - 1)
    return (centred * (variance.sqrt() + 1e-5).reciprocal()).to(x.dtype)


@fused_op
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Returns `x * rstd * gamma` and `rstd`, which is float32 and keeps the axes of `gamma`."""
    wide = widened(x)
    rstd = (wide.square().mean(_trailing_dims(x, gamma), keepdim=True) + epsilon).rsqrt()
    return (wide * rstd * gamma).to(x.dtype), rstd


@fused_op
def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the results of `rms_norm` for `x1 + x2`, and then that sum."""
    total = x1 + x2
    return *rms_norm(total, gamma, epsilon), total


@fused_op
def add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float = 1e-5,
    additional_output: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the layer norm of `x1 + x2`, its float32 `mean` and `rstd`, and that sum.

    The sum is returned whatever `additional_output` says. Compiled code drops it if it is unused.
    """
    total = x1 + x2
    wide = widened(total)
    variance, mean = torch.var_mean(wide, _trailing_dims(total, gamma), correction=0, keepdim=True)
    rstd = (variance + epsilon).rsqrt()
    return ((wide - mean) * rstd * gamma + beta).to(total.dtype), mean, rstd, total


@fused_op
def group_norm_silu(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns SiLU of the group norm of `x`, and `mean` and `rstd` of shape (batch, group)."""
    require(x.dim() >= 2, f"x must be (batch, channels, ...), not of rank {x.dim()}")
    wide = widened(x).contiguous()
    weight, bias = (None if each is None else each.to(wide.dtype) for each in (weight, bias))
    sizes = x.shape[0], x.shape[1], math.prod(x.shape[2:]), group
    y, mean, rstd = torch.native_group_norm(wide, weight, bias, *sizes, eps)
    return F.silu(y).to(x.dtype), mean.to(x.dtype), rstd.to(x.dtype)


def _trailing_dims(x: Tensor, gamma: Tensor) -> list[int]:
    fits = 0 < gamma.dim() <= x.dim() and gamma.shape == x.shape[-gamma.dim() :]
    require(fits, "the shape of gamma must be that of the last axes of x")
    return list(range(-gamma.dim(), 0))
