"""The routing of tokens in a mixture of experts."""

import torch
from torch import Tensor

from npucc.ops.definition import fused_op, require, widened


@fused_op
def top_k_softmax(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest of each row's softmax, and their int32 places. Ties go to the first."""
    require(0 < k <= x.shape[-1], f"k must be between 1 and the number of experts, not {k}")
    weights, places = widened(x).softmax(-1).sort(dim=-1, descending=True, stable=True)
    return weights[..., :k].to(x.dtype).contiguous(), places[..., :k].int()


@fused_op
def permute_tokens(tokens: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a copy of each token for each of its experts, by expert, and where each copy went."""
    require(experts.shape[0] == tokens.shape[0], "experts must have a row for each token")
    order = experts.flatten().argsort(stable=True)
    copies = experts.shape[1] if experts.dim() > 1 else 1
    counted = torch.arange(order.shape[0], dtype=torch.int32, device=order.device)
    return tokens.index_select(0, order // copies), counted.scatter(0, order, counted)


@fused_op
def unpermute_tokens(copies: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    """Undoes `permute_tokens`. With `weights`, each token is the weighted sum of its copies."""
    rows = copies.index_select(0, places)
    if weights is None:
        return rows
    return (widened(rows).unflatten(0, weights.shape) * weights[..., None]).sum(1).to(copies.dtype)
