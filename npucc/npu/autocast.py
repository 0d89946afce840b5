"""`torch.autocast("npu")`, with the rule that torch_npu has for each op."""

import functools
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from npucc.npu.memory import is_npu
from npucc.torch_internals.device_dispatch import find_op, without_autocast
from npucc.torch_internals.operators import OpOverload

_LOW_PRECISION = """
    _convolution _convolution.deprecated _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm
    addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot
    linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""

_FLOAT32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    dist erfinv exp expm1 frobenius_norm.dim group_norm hinge_embedding_loss huber_loss kl_div
    l1_loss layer_norm log log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm.Scalar norm.ScalarOpt_dim
    nuclear_norm nuclear_norm.dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan
    triplet_margin_loss
"""

_FLOAT32_UNLESS_TOLD = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int
    prod prod.dim_int softmax.int sum sum.dim_IntList
"""

_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""

_KEY = "AutocastPrivateUse1"


def install(library: torch.library.Library, every_op: torch.library.Library) -> None:
    every_op.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, rule in (
        (_LOW_PRECISION, _in_low_precision),
        (_FLOAT32, functools.partial(_in_dtype, torch.float32)),
        (_FLOAT32_UNLESS_TOLD, _in_float32_unless_told),
        (_WIDEST, _in_widest_dtype),
        ("binary_cross_entropy", _refuse),
    ):
        for name in names.split():
            op = find_op(f"aten::{name}")
            library.impl(op, functools.partial(rule, op), _KEY)


def _in_dtype(dtype: torch.dtype, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    with without_autocast():
        return op(*map_aggregate(args, lambda x: x.to(dtype) if _is_eligible(x) else x), **kwargs)


def _in_low_precision(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return _in_dtype(torch.get_autocast_dtype("npu"), op, *args, **kwargs)


def _in_widest_dtype(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    dtypes = (x.dtype for x in args if _is_eligible(x))
    widest = functools.reduce(torch.promote_types, dtypes, torch.get_autocast_dtype("npu"))
    return _in_dtype(widest, op, *args, **kwargs)


def _in_float32_unless_told(op: OpOverload, /, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_told = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
    if _is_eligible(x) and not is_told:
        kwargs["dtype"] = torch.float32
    with without_autocast():
        return op(x, *args, **kwargs)


def _refuse(op: OpOverload, /, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, since their gradients can "
        "overflow 16 bits; use binary_cross_entropy_with_logits or BCEWithLogitsLoss"
    )


def _is_eligible(x: Any) -> TypeGuard[Tensor]:
    is_float = isinstance(x, Tensor) and x.is_floating_point()
    return is_float and is_npu(x) and x.dtype != torch.float64
