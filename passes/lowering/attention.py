"""Scaled dot-product attention, as two products around a softmax that fusion keeps together."""

import math

from npucc.dialects import scalar
from npucc.passes.lowering.array import Array, Operand, as_array, where
from npucc.passes.lowering.contractions import matmul
from npucc.passes.lowering.reductions import masked_softmax_parts
from npucc.passes.lowering.registry import Out, lowering


@lowering("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    out: Out,
    query: Array,
    key: Array,
    value: Array,
    dropout: float,
    causal: bool,
    mask: Array | None,
    scale: Operand | None,
) -> tuple[Array, Array]:
    """torch chooses this op only without dropout."""
    scores = _scores(query, key, causal, mask, _scale(query, scale)).stored()
    weights, normalizer, logsumexp = masked_softmax_parts(scores, -1)
    normalizer = normalizer.stored()  # before the product, so that scaling is its epilogue
    return matmul(weights.cast(value.dtype), _per_head(value, query)) * normalizer, logsumexp


@lowering("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    out: Out,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    result: Array,
    logsumexp: Array,
    dropout: float,
    causal: bool,
    mask: Array | None,
    scale: Operand | None,
) -> tuple[Array, Array, Array]:
    scale = _scale(query, scale)
    weights = (_scores(query, key, causal, mask, scale) - logsumexp.unsqueeze(-1)).exp().stored()
    grad_weights = matmul(grad, _transposed(_per_head(value, query)))
    grad_scores = (weights * (grad_weights - (grad * result).sum(-1)) * scale).stored()
    return (
        matmul(grad_scores, _per_head(key, query)),
        _sum_heads(matmul(_transposed(grad_scores), query), key),
        _sum_heads(matmul(_transposed(weights), grad), value),
    )


def _scale(query: Array, scale: Operand | None) -> Operand:
    depth = query.shape[-1]
    if scale is not None:
        return scale
    if depth.constant:
        return 1 / math.sqrt(depth.constant)
    return 1 / as_array(depth, query.dtype.compute).sqrt()


def _scores(query: Array, key: Array, causal: bool, mask: Array | None, scale: Operand) -> Array:
    scores = matmul(query, _transposed(_per_head(key, query))) * scale
    if causal:
        *_, row, column = scores.axes
        scores = where(Array.of(scores.shape, scalar.holds(row - column)), scores, -math.inf)
    return scores if mask is None else scores + mask


def _transposed(x: Array) -> Array:
    return x.permute([0, 1, 3, 2])


def _per_head(x: Array, query: Array) -> Array:
    """Keys or values with one head for each of the query's, where groups of those share one."""
    return x.along(1, query.shape[1], lambda head: head // (query.shape[1] // x.shape[1]))


def _sum_heads(grad: Array, x: Array) -> Array:
    return grad.reshape((*x.shape[:2], grad.shape[1] // x.shape[1], *x.shape[2:])).sum(2)
