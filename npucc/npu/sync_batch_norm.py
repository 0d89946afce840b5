"""The steps of `nn.SyncBatchNorm`, which torch defines for accelerators alone."""

from typing import Any

import torch
from torch import Tensor


def install(library: torch.library.Library) -> None:
    library.impl("batch_norm_stats", _stats, "PrivateUse1")
    library.impl("batch_norm_gather_stats_with_counts", _gather_stats, "PrivateUse1")
    library.impl("batch_norm_elemt", _normalize, "PrivateUse1")
    library.impl("batch_norm_elemt.out", _normalize_into, "PrivateUse1")
    library.impl("batch_norm_backward_reduce", _gradient_sums, "PrivateUse1")
    library.impl("batch_norm_backward_elemt", _input_gradient, "PrivateUse1")


def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(x), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Merge the statistics of several processes, one to a row."""
    weights = _widened(counts).unsqueeze(1)
    total = weights.sum()
    mean = (means * weights).sum(0) / total
    spread = ((_widened(invstds) ** -2 - eps + (means - mean) ** 2) * weights).sum(0)
    for running, latest in ((running_mean, mean), (running_var, spread / (total - 1))):
        if running is not None:
            running.copy_(_widened(running) * (1 - momentum) + latest * momentum)
    return mean.to(means.dtype), (spread / total + eps).rsqrt().to(means.dtype)


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    y = _centered(x, mean) * _along(x, invstd if weight is None else invstd * weight)
    return (y if bias is None else y + _along(x, bias)).to(x.dtype)


def _normalize_into(*args: Any, out: Tensor) -> Tensor:
    y = _normalize(*args)
    return out.resize_(y.shape).copy_(y)


def _gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    """The two sums that the input's gradient needs, then the weight's and the bias's gradients."""
    plain = _widened(grad).sum(_other_dims(x))
    centered = (grad * _centered(x, mean)).sum(_other_dims(x))
    dtype = plain.dtype if weight is None else weight.dtype
    results = plain, centered, (centered * invstd).to(dtype), plain.to(dtype, copy=True)
    return tuple(each if want else None for each, want in zip(results, (wanted[0], *wanted)))


def _input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centered: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _along(x, invstd * invstd * centered / total)
    residual = grad - _along(x, plain / total) - _centered(x, mean) * slope
    return (residual * _along(x, invstd if weight is None else invstd * weight)).to(x.dtype)


def _centered(x: Tensor, mean: Tensor) -> Tensor:
    return _widened(x) - _along(x, mean)


def _along(x: Tensor, per_channel: Tensor) -> Tensor:
    return per_channel.reshape(-1, *[1] * (x.dim() - 2))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
