"""The ops of a mixture of experts."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from npucc import ops
from npucc.ops.definition import require

from .registry import npu_op, refuse


@npu_op
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the weights, the experts, and a number for each that counts down the columns."""
    weights, experts = ops.top_k_softmax(x, k)
    if finished is not None:
        experts = experts.masked_fill(finished.view(*x.shape[:-1], 1), x.shape[-1])
    numbers = torch.arange(experts.numel(), dtype=torch.int32, device=x.device)
    return weights, experts, numbers.view(k, -1).T.reshape(experts.shape).contiguous()


@npu_op
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    refuse("npu_moe_token_permute", padded_mode=padded_mode)
    copies, places = ops.permute_tokens(tokens, indices)
    return copies[: num_out_tokens or None], places


@npu_op
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    refuse("npu_moe_token_unpermute", padded_mode=padded_mode)
    return ops.unpermute_tokens(permuted_tokens, sorted_indices, probs)


@partial(
    npu_op,
    schema="(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? per_token_scale=None, Tensor? group_list=None, int? split_item=0, "
    "int? group_type=None, int? group_list_type=0, ScalarType? output_dtype=None) -> Tensor[]",
)
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    scale: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    group_list: Tensor | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    output_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """A product for each group of rows. One tensor may stack the weights, biases or scales."""
    refuse("npu_grouped_matmul", group_type=group_type == 2, group_list_type=group_list_type == 2)
    weights = _unstacked(weight, rank=2)
    groups = _row_groups(x, group_list, bool(group_list_type))
    require(0 < len(groups) == len(weights), "there must be groups of rows, each with a weight")
    none = [None] * len(weights)
    biases, scales = (_unstacked(each, rank=1) if each else none for each in (bias, scale))
    row_scales = (
        _row_groups(per_token_scale, group_list, bool(group_list_type)) if per_token_scale else none
    )
    products = [
        _product(*operands, output_dtype)
        for operands in zip(groups, weights, biases, scales, row_scales, strict=True)
    ]
    if split_item in (0, 1, None):
        return products
    unused = sum(rows.shape[0] for rows in x) - sum(rows.shape[0] for rows in groups)
    return [torch.cat([*products, products[0].new_zeros(unused, products[0].shape[1])])]


def _product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    row_scale: Tensor | None,
    dtype: torch.dtype | None,
) -> Tensor:
    if x.is_floating_point():
        refuse("npu_grouped_matmul of floats", scale=scale, per_token_scale=row_scale)
        return (x @ weight if bias is None else x @ weight + bias).to(dtype or x.dtype)
    require(scale is not None or dtype == torch.int32, "a product of integers needs a scale")
    scale = x.new_ones((), dtype=torch.float32) if scale is None else scale
    return ops.quant_matmul(x, weight, scale, dtype or x.dtype, row_scale, bias)


def _unstacked(tensors: Sequence[Tensor], rank: int) -> Sequence[Tensor]:
    return tensors[0].unbind() if len(tensors) == 1 and tensors[0].dim() > rank else tensors


def _row_groups(
    tensors: Sequence[Tensor], group_list: Tensor | Sequence[int] | None, holds_sizes: bool
) -> Sequence[Tensor]:
    if group_list is None or len(tensors) > 1:
        return tensors
    numbers = group_list.tolist() if isinstance(group_list, Tensor) else group_list
    bounds = [0, *(accumulate(numbers) if holds_sizes else numbers)]
    in_order = bounds == sorted(bounds) and bounds[-1] <= tensors[0].shape[0]
    require(in_order, "the groups must be in order, and inside their tensor")
    return [tensors[0][start:end] for start, end in pairwise(bounds)]
