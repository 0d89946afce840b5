"""The fused ops that torch's transformer layers call for inference, as their parts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc.torch_internals.decomposition_tables import Decompositions

aten = torch.ops.aten

_BY_KEY = 1  # the type of a mask that has a row for each batch


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Any mask hides the keys where it is not zero, and a query that sees none gets NaN."""
    if query is key is value:
        parts = F.linear(query, weight, bias).chunk(3, -1)
    else:
        parts = tuple(map(F.linear, (query, key, value), weight.chunk(3), bias.chunk(3)))
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _BY_KEY and mask.dim() == 2 else mask) != 0
    weights = None
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if mask is None else scores.masked_fill(mask, -math.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if averages else weights
    elif mask is None:
        mixed = F.scaled_dot_product_attention(q, k, v)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, ~mask)
        mixed = mixed.masked_fill(mask.all(-1, keepdim=True), math.nan)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    norms_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        parameters = width, heads, weight, bias, out_weight, out_bias
        return _attention(x, x, x, *parameters, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if uses_gelu else F.relu(hidden), down_weight, down_bias)

    blocks = (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)
    for block, scale, shift in blocks:
        if norms_first:
            x = x + block(F.layer_norm(x, [width], scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], scale, shift, eps)
    return x.contiguous()


FUSED_LAYERS: Decompositions = {
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
