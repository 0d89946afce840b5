"""`torch.autocast("npu")`: products run in the low precision, and sensitive ops in float32."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from npucc.npu.memory import is_npu

_LOW_PRECISION = """
    addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linear lstm_cell
    matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
""".split()  # noqa: SIM905

_FLOAT32 = """
    binary_cross_entropy_with_logits cdist cosine_similarity cumprod cumsum dist exp expm1
    group_norm huber_loss kl_div l1_loss layer_norm linalg_vector_norm log log10 log1p log2
    log_softmax.int logsumexp mse_loss nll_loss nll_loss2d pdist pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor prod prod.dim_int reciprocal renorm rsqrt smooth_l1_loss softmax.int softplus
    sum sum.dim_IntList
""".split()  # noqa: SIM905

_KEY = "AutocastPrivateUse1"


def install(library: torch.library.Library, every_op: torch.library.Library) -> None:
    every_op.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, dtype in ((_LOW_PRECISION, None), (_FLOAT32, torch.float32)):
        for name in names:
            op = torch._library.utils.lookup_op(f"aten::{name}")
            library.impl(op, functools.partial(_run_in, dtype, op), _KEY)


def _run_in(fixed: torch.dtype | None, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    dtype = fixed or torch.get_autocast_dtype("npu")

    def cast(x: torch.Tensor) -> torch.Tensor:
        eligible = is_npu(x) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype) if eligible else x

    with torch.autocast("npu", enabled=False):
        return op(*tree_map_only(torch.Tensor, cast, args), **kwargs)
