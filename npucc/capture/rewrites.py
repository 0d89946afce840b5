"""Ops that torch has no decomposition for, in terms of those that have lowerings."""

import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npucc.torch_internals.decomposition_tables import Decompositions
from npucc.torch_internals.operators import ASSERT_WITH_MESSAGE
from npucc.torch_internals.symbols import statically_known_true

aten = torch.ops.aten


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *lists: Any) -> Tensor:
    """`bilinear` and its gradients. The lists are the dims that each lacks, and those to sum."""
    letters = string.ascii_lowercase[: a.dim() + len(lists[0])]
    first, second, third, result = (
        "".join(x for dim, x in enumerate(letters) if {dim, dim - len(letters)}.isdisjoint(dims))
        for dims in lists[:4]
    )
    kept = "".join(x for x in letters if x in first + second and x in third + result)
    partial = torch.einsum(f"{first},{second}->{kept}", _widened(a), _widened(b))
    return torch.einsum(f"{kept},{third}->{result}", partial, _widened(c)).to(a.dtype).contiguous()


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _addbmm(x: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **scales)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    enough = mask.sum() <= source.numel()
    ASSERT_WITH_MESSAGE(enough, "masked_scatter: the source has fewer elements than the mask takes")
    if statically_known_true(source.numel() == 0):
        return x.clone(memory_format=torch.contiguous_format)
    places = (_ranks(mask) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.flatten()[places].view(mask.shape), x).contiguous()


def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    """What the mask leaves out goes to one more element at the end."""
    mask, zeros = mask.expand_as(grad), grad.new_zeros(shape).flatten()
    places = torch.where(mask.flatten(), _ranks(mask) - 1, zeros.numel())
    padded = torch.nn.functional.pad(zeros, (0, 1))
    return padded.scatter(0, places.long(), grad.flatten())[:-1].view(shape)


def _ranks(mask: Tensor) -> Tensor:
    is_short = statically_known_true(mask.numel() < 2**31)
    return mask.flatten().cumsum(0, dtype=torch.int32 if is_short else torch.int64)


def _pad_circular(x: Tensor, padding: Sequence[int]) -> Tensor:
    """torch's own copies the whole result again for each edge."""
    if not 0 < x.dim() - len(padding) // 2 < 3 or len(padding) % 2:
        raise RuntimeError("circular padding takes two numbers for all but the first dim or two")
    for dim, before, after in zip(range(-1, -x.dim(), -1), padding[::2], padding[1::2]):
        if before > x.shape[dim] or after > x.shape[dim]:
            raise RuntimeError("Padding value causes wrapping around more than once.")
        x = x.narrow(dim, max(0, -before), x.shape[dim] + min(0, before) + min(0, after))
        before, after = max(0, before), max(0, after)
        x = torch.cat(
            [x.narrow(dim, x.shape[dim] - before, before), x, x.narrow(dim, 0, after)], dim
        )
    return x.contiguous()


def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Tensor:
    shape = [-1 if each == dim % source.dim() else 1 for each in range(source.dim())]
    places = index.long().view(shape).expand_as(source)
    return x.scatter_reduce(dim, places, source, how, include_self=include_self)


def _fill_with_learned(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Any:
    """For the value's gradient torch takes the distinct indices, whose count depends on data."""
    if not (value.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    shape = [size if each == dim % x.dim() else 1 for each, size in enumerate(x.shape)]
    is_filled = x.new_zeros(shape, dtype=torch.bool).index_fill(dim, index, True)
    return torch.where(is_filled, value.to(x.dtype), x)


def _fill_in_place(x: Tensor, *arguments: Any) -> Any:
    filled = _fill_with_learned(x, *arguments)
    return filled if filled is NotImplemented else x.copy_(filled)


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = x.flatten().index_put((index.flatten(),), source.flatten(), accumulate)
    return aten.copy(x, flat.view(x.shape))


def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    """With no size given, the result's depends on data."""
    if output_size is None or statically_known_true(repeats.numel() == 0):
        return NotImplemented
    fits = (repeats >= 0).all() & (repeats.sum() == output_size)
    ASSERT_WITH_MESSAGE(fits, "repeat_interleave: the repeats must be counts that sum to the size")
    places = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


def _multi_margin_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    power: Any,
    margin: Any,
    weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    scores, target = torch.atleast_2d(_widened(x)), target.reshape(-1, 1)
    is_target = torch.arange(scores.shape[1], device=x.device) == target
    excess = margin - scores.gather(1, target) + scores
    slopes = torch.where((excess > 0) & ~is_target, 1 if power == 1 else 2 * excess, 0)
    slopes = torch.where(is_target, -slopes.sum(1, keepdim=True), slopes)
    scale = grad.reshape(-1, 1) if weight is None else grad.reshape(-1, 1) * weight[target]
    count = scores.numel() if reduction == 1 else scores.shape[1]
    return (slopes * _widened(scale) / count).to(x.dtype).reshape(x.shape)


LEARNED_FILLS: Decompositions = {
    aten.index_fill.int_Tensor: _fill_with_learned,
    aten.index_fill_.int_Tensor: _fill_in_place,
}
REWRITES: Decompositions = {
    aten._pad_circular.default: _pad_circular,
    aten._trilinear.default: _trilinear,
    aten.addbmm.default: _addbmm,
    aten.index_reduce.default: _index_reduce,
    aten.masked_scatter.default: _masked_scatter,
    aten.masked_scatter_backward.default: _masked_scatter_backward,
    aten.multi_margin_loss_backward.default: _multi_margin_loss_backward,
    aten.put.default: _put,
    aten.repeat_interleave.Tensor: _repeat_interleave,
}
