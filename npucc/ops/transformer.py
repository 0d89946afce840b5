"""Attention, and the steps around it."""

import math

import torch
from torch import Tensor

from npucc.ops.definition import fused_op, halves, require, widened


@fused_op
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Rotates pairs of elements along the last axis.

    A pair is one element from each half for the mode `half`, and two neighbours for `interleave`.
    """
    require(mode in ("half", "interleave"), f"the mode is 'half' or 'interleave', not {mode!r}")
    wide = widened(x)
    first, second = halves(wide, -1)
    if mode == "half":
        turned = torch.cat([-second, first], -1)
    else:
        turned = torch.stack([-wide[..., 1::2], wide[..., ::2]], -1).flatten(-2)
    return (wide * cos + turned * sin).to(x.dtype)


@fused_op
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    hidden: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention over (batch, heads, sequence, head size), where a head of keys may serve several.

    The scores are `(query @ key.mT + bias) * scale`, without those where `hidden` is true, and
    `dropout` multiplies their softmax. A query that sees no key gives zeros. Also returns the
    largest score of each query, and the sum that its softmax divides by.
    """
    require(query.dim() == key.dim() == value.dim() == 4, "query, key and value must have rank 4")
    heads, shared = query.shape[1], key.shape[1]
    require(heads % shared == 0, "the heads of query must be a multiple of those of key")
    key, value = (widened(x).repeat_interleave(heads // shared, 1) for x in (key, value))
    scores = widened(query) @ key.mT
    scores = (scores if bias is None else scores + bias) * scale
    if hidden is not None:
        scores = scores.masked_fill(hidden, -math.inf)
    largest = scores.detach().amax(-1, keepdim=True)
    weights = (scores - largest.masked_fill(largest == -math.inf, 0)).exp()
    total = weights.sum(-1, keepdim=True)
    mixed = (weights if dropout is None else weights * dropout) @ value
    return (mixed / total.masked_fill(total == 0, 1)).to(query.dtype), largest, total.detach()


@fused_op
def scaled_masked_softmax(
    x: Tensor, mask: Tensor, scale: float = 1.0, fixed_triu_mask: bool = False
) -> Tensor:
    """Softmax of `x * scale` over the last axis, with -10000 wherever `mask` is true.

    `fixed_triu_mask` replaces `mask` by the causal one, which is true above the diagonal.
    """
    if fixed_triu_mask:
        mask = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    return (widened(x) * scale).masked_fill(mask, -10000.0).softmax(-1).to(x.dtype)
