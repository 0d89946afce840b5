"""Products with int8 operands."""

import torch
from torch import Tensor

from npucc import ops
from npucc.ops.definition import require

from .registry import npu_op, refuse


@npu_op
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
    quant_mode: str = "pertoken",
) -> tuple[Tensor, Tensor]:
    """With `group_index`, the places where groups of rows end, each group has its own scales."""
    is_other_type = dst_type not in (None, torch.int8)
    refuse("npu_dynamic_quant", dst_type=is_other_type, quant_mode=quant_mode != "pertoken")
    if smooth_scales is not None and group_index is not None:
        rows = torch.arange(input.shape[:-1].numel(), device=input.device)
        groups = (rows[:, None] >= group_index[:-1]).sum(1)
        smooth_scales = smooth_scales[groups].view(input.shape)
    return ops.dynamic_quant(input, smooth_scales)


@npu_op
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    return ops.quant_matmul(x1, x2, scale, output_dtype or torch.int8, pertoken_scale, bias, offset)


@npu_op
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
) -> Tensor:
    """`x @ ((weight + offset) * scale) + bias`. A group of the weight's rows may share a scale."""
    refuse("npu_weight_quant_batchmatmul", quant_scale=quant_scale, quant_offset=quant_offset)
    require(weight.dtype == torch.int8, f"expected an int8 weight, not {weight.dtype}")

    def for_each_row(factor: Tensor) -> Tensor:
        if not antiquant_group_size:
            return factor
        return factor.repeat_interleave(antiquant_group_size, 0)[: weight.shape[0]]

    shifted = weight if antiquant_offset is None else weight + for_each_row(antiquant_offset)
    y = x @ (shifted * for_each_row(antiquant_scale)).to(x.dtype)
    return (y if bias is None else y + bias).to(x.dtype)
