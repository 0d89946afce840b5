"""Products of int8 matrices, and the way into int8."""

import torch
from torch import Tensor

from npucc.ops.definition import fused_op, require, widened


@fused_op
def dynamic_quant(x: Tensor, smooth_scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns `x * smooth_scales` in int8, and for each row the scale that restores it."""
    wide = widened(x) if smooth_scales is None else widened(x) * smooth_scales
    scale = wide.abs().amax(-1, keepdim=True) / 127
    return (wide / scale.masked_fill(scale == 0, 1)).round().to(torch.int8), scale.squeeze(-1)


@fused_op
def quant_matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    row_scale: Tensor | None = None,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    """The exact product of two int8 matrices, times `scale` for each column and `row_scale`.

    An integer `bias` is added before the scales, and a floating one after them, like `offset`.
    For int32 no scale applies, and for int8 the result is rounded and saturated.
    """
    require(x.dtype == weight.dtype == torch.int8, f"expected int8, not {x.dtype}, {weight.dtype}")
    product = x.int() @ weight.int()
    if bias is not None and not bias.is_floating_point():
        product, bias = product + bias, None
    if dtype == torch.int32:
        return product
    y = product * widened(scale)
    if row_scale is not None:
        y = y * row_scale[..., None]
    y = sum((each for each in (bias, offset) if each is not None), y)
    return (y.round().clamp(-128, 127) if dtype == torch.int8 else y).to(dtype)
