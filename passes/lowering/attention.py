"""Scaled dot-product attention, as two products around a softmax that fusion keeps together."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

from npucc.dialects import scalar
from npucc.dialects.index import Index
from npucc.passes.lowering.array import Array, Int, Operand, as_array, where
from npucc.passes.lowering.contractions import matmul
from npucc.passes.lowering.reductions import masked_softmax_parts
from npucc.passes.lowering.registry import Out, lowering
from npucc.passes.lowering.views import cat, pad

# The gradients of causal attention take the queries in bands, and skip the keys that a band hides.
_BAND_ROWS, _MOST_BANDS, _GRANULE = 256, 4, 64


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
    scale, centre = _scale(query, scale), (grad * result).sum(-1)
    of_queries, of_keys, of_values = [], [], []
    for first, count, seen in _bands(query.shape[2], key.shape[2], causal and mask is None):
        queries, grads, totals, centres = (
            _rows(each, first, count) for each in (query, grad, logsumexp.unsqueeze(-1), centre)
        )
        keys, values = (_rows(each, 0, seen) for each in (key, value))
        weights = (_scores(queries, keys, causal, mask, scale, first) - totals).exp().stored()
        grad_weights = matmul(grads, _transposed(_per_head(values, query)))
        grad_scores = (weights * (grad_weights - centres) * scale).stored()
        of_queries.append(matmul(grad_scores, _per_head(keys, query)))
        of_keys.append(_sum_heads(matmul(_transposed(grad_scores), queries), keys))
        of_values.append(_sum_heads(matmul(_transposed(weights), grads), values))
    return _joined(of_queries, query), _added(of_keys, key), _added(of_values, value)


def _bands(queries: Index, keys: Index, causal: bool) -> Iterator[tuple[int, Int, Int]]:
    """Runs of queries: the first, how many, and how many keys they see."""
    if not (causal and queries.constant and keys.constant) or queries.constant < 2 * _BAND_ROWS:
        yield 0, queries, keys
        return
    count = min(_MOST_BANDS, queries.constant // _BAND_ROWS)
    size = math.ceil(queries.constant / count / _GRANULE) * _GRANULE
    for first in range(0, queries.constant, size):
        end = min(first + size, queries.constant)
        yield first, end - first, min(end, keys.constant)


def _rows(x: Array, first: int, count: Int) -> Array:
    return x.along(2, count, lambda row: row + first)


def _joined(bands: Sequence[Array], like: Array) -> Array:
    return bands[0] if len(bands) == 1 else cat(Out((like.shape,), (bands[0].dtype,)), bands, 2)


def _added(parts: Sequence[Array], like: Array) -> Array:
    """Each part has the first rows of the sum."""
    out = Out((like.shape,), (parts[0].dtype,))
    whole = (
        x if x.shape == like.shape else pad(out, x, (0, 0, 0, like.shape[2] - x.shape[2]), 0)
        for x in parts
    )
    return functools.reduce(operator.add, whole)


def _scale(query: Array, scale: Operand | None) -> Operand:
    depth = query.shape[-1]
    if scale is not None:
        return scale
    if depth.constant:
        return 1 / math.sqrt(depth.constant)
    return 1 / as_array(depth, query.dtype.compute).sqrt()


def _scores(
    query: Array, key: Array, causal: bool, mask: Array | None, scale: Operand, first: int = 0
) -> Array:
    scores = matmul(query, _transposed(_per_head(key, query))) * scale
    if causal:
        *_, row, column = scores.axes
        scores = where(
            Array.of(scores.shape, scalar.holds(first + row - column)), scores, -math.inf
        )
    return scores if mask is None else scores + mask


def _transposed(x: Array) -> Array:
    return x.permute([0, 1, 3, 2])


def _per_head(x: Array, query: Array) -> Array:
    """Keys or values with one head for each of the query's, where groups of those share one."""
    return x.along(1, query.shape[1], lambda head: head // (query.shape[1] // x.shape[1]))


def _sum_heads(grad: Array, x: Array) -> Array:
    grouped = grad.reshape((*x.shape[:2], grad.shape[1] // x.shape[1], *x.shape[2:]))
    return grouped.sum(2).reshape(x.shape)
