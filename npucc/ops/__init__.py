"""Fused ops that NPU libraries have and torch lacks.

Each is registered as `torch.ops.npucc.<name>` and defined by the torch ops in its body. So it
works in eager, export and autograd as they do, and becomes kernels through ordinary fusion.
"""

from npucc.ops.activations import fast_gelu, geglu, swiglu
from npucc.ops.experts import permute_tokens, top_k_softmax, unpermute_tokens
from npucc.ops.norms import (
    add_layer_norm,
    add_rms_norm,
    group_norm_silu,
    normalize_batch,
    rms_norm,
)
from npucc.ops.quantization import dynamic_quant, quant_matmul
from npucc.ops.transformer import attention, rotary_mul, scaled_masked_softmax

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "dynamic_quant",
    "fast_gelu",
    "geglu",
    "group_norm_silu",
    "normalize_batch",
    "permute_tokens",
    "quant_matmul",
    "rms_norm",
    "rotary_mul",
    "scaled_masked_softmax",
    "swiglu",
    "top_k_softmax",
    "unpermute_tokens",
]
