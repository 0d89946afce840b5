"""Activations, and the gated units that are made of them."""

import torch.nn.functional as F
from torch import Tensor

from npucc.ops.definition import fused_op, halves, widened


@fused_op
def fast_gelu(x: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`."""
    wide = widened(x)
    return (wide * (1.702 * wide).sigmoid()).to(x.dtype)


@fused_op
def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    """SiLU of the first half of `x`, times the second half."""
    gate, value = halves(widened(x), dim)
    return (F.silu(gate) * value).to(x.dtype)


@fused_op
def geglu(
    x: Tensor, dim: int = -1, approximate: str = "none", activate_left: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the first half of `x` times GELU of the second, and that GELU.

    `activate_left` exchanges the halves.
    """
    left, right = halves(widened(x), dim)
    gate = F.gelu(left if activate_left else right, approximate=approximate)
    return (gate * (right if activate_left else left)).to(x.dtype), gate.to(x.dtype)
