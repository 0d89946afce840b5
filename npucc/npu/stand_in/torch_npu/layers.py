"""Norms, activations and rotary embeddings."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc import ops
from npucc.ops.definition import require, widened

from .registry import npu_op


@npu_op
def npu_normalize_batch(input: Tensor, seq_len: Tensor, normalize_type: int = 0) -> Tensor:
    return ops.normalize_batch(input, seq_len, normalize_type)


@npu_op
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    return ops.rms_norm(input, gamma, epsilon)


@npu_op
def npu_gemma_rms_norm(
    input: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor]:
    return ops.rms_norm(input, widened(gamma) + 1, epsilon)


@npu_op
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    return ops.add_rms_norm(x1, x2, gamma, epsilon)


@npu_op
def npu_add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float = 1e-5,
    additional_output: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return ops.add_layer_norm(x1, x2, gamma, beta, epsilon, additional_output)


@npu_op
def npu_group_norm_silu(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    return ops.group_norm_silu(input, weight, bias, group, eps)


@npu_op
def npu_scaled_masked_softmax(
    x: Tensor, mask: Tensor, scale: float = 1.0, fixed_triu_mask: bool = False
) -> Tensor:
    return ops.scaled_masked_softmax(x, mask, scale, fixed_triu_mask)


@npu_op
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(input, weight, bias)


@npu_op
def npu_silu(input: Tensor) -> Tensor:
    return F.silu(input)


@npu_op
def npu_gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(input, approximate=approximate)


@npu_op
def npu_fast_gelu(input: Tensor) -> Tensor:
    return ops.fast_gelu(input)


@npu_op
def fast_gelu(input: Tensor) -> Tensor:
    return ops.fast_gelu(input)


@npu_op
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    return ops.swiglu(input, dim)


@npu_op
def npu_geglu(
    input: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[Tensor, Tensor]:
    require(approximate in (0, 1), f"approximate is 0 (erf) or 1 (tanh), not {approximate}")
    return ops.geglu(input, dim, "tanh" if approximate else "none", activate_left)


@npu_op
def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """A matrix `rotate` takes the place of the mode."""
    if rotate is not None:
        return (widened(input) * r1 + (input @ rotate) * widened(r2)).to(input.dtype)
    return ops.rotary_mul(input, r1, r2, rotary_mode)


@npu_op
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return ops.rotary_mul(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)


@partial(
    npu_op,
    schema="(Tensor(a!) query, Tensor(b!) key, Tensor cos, Tensor sin, str layout='BSND', "
    "str rotary_mode='half') -> (Tensor(a!), Tensor(b!))",
)
def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    """In place. `cos` and `sin` have the same layout, so it makes no difference."""
    query, key = (x.copy_(ops.rotary_mul(x.clone(), cos, sin, rotary_mode)) for x in (query, key))
    return query, key
