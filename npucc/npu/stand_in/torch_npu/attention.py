"""torch_npu's attention ops, which are all `npucc.ops.attention` over some sequences."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from npucc import ops
from npucc.ops.definition import require, widened

from .registry import npu_op, refuse
from .sequences import ALL, Sparsity, by_head, from_pages, in_layout, unpacked, unpadded

_COPIES = 8  # a card stores each statistic of a softmax as a block of 32 bytes


@npu_op
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = ALL,
    next_tockens: int = ALL,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Returns the result, and its softmax's maxima and sums. Only a card needs the rest."""
    layout = input_layout.upper()
    is_packed = "T" in layout
    refuse("npu_fusion_attention", padding_mask=padding_mask, pse=pse if is_packed else None)
    require(0 < keep_prob <= 1, f"keep_prob must be above 0 and at most 1, not {keep_prob}")
    query = by_head(query, layout, heads=head_num)
    require(query.shape[1] == head_num, "head_num must be the number of heads of query")
    key = by_head(key, layout, head_size=query.shape[3])
    value = by_head(value, layout, heads=key.shape[1])
    sparsity = Sparsity(sparse_mode, pre_tockens, next_tockens)
    if is_packed:
        pairs = (query, actual_seq_qlen), (key, actual_seq_kvlen), (value, actual_seq_kvlen)
        sequences = _matched(*(unpacked(x, ends) for x, ends in pairs))
    else:
        sequences = [(query, key, value)]
    parts = [_attend(*each, scale, sparsity, atten_mask, pse, keep_prob) for each in sequences]
    result, *statistics = zip(*parts)

    def stored(pieces: Sequence[Tensor]) -> Tensor:
        if is_packed and softmax_layout != "TND":  # by head within each sequence, shaped as TND
            pieces = [x.reshape(1, -1, head_num, 1).transpose(1, 2) for x in pieces]
        whole = _joined(pieces, query).float().expand(-1, -1, -1, _COPIES)
        return in_layout(whole, "TND" if is_packed else "BNSD")

    largest, total = (stored(pieces) for pieces in statistics)
    return in_layout(_joined(result, query), layout), largest, total, query.new_empty(0), 0, 0, 0


@npu_op
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = ALL,
    next_tokens: int = ALL,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the result, and the logarithm of each softmax's sum if that is asked for."""
    require(not sparse_mode or atten_mask is not None, "this sparse_mode needs an atten_mask")
    layout, result_layout = input_layout.split("_")[0], input_layout.split("_")[-1]
    is_packed = "T" in layout
    cut = unpacked if is_packed else unpadded
    query = by_head(query, layout, heads=num_heads)
    require(query.shape[1] == num_heads, "num_heads must be the number of heads of query")
    is_one_token = query.shape[2] == 1 and not is_packed
    is_whole = not (is_packed or actual_seq_lengths or actual_seq_lengths_kv)
    heads = num_key_value_heads or num_heads

    def sequences_in(x: Tensor) -> list[Tensor]:
        if block_table is None:
            x = by_head(x, layout, heads=heads)
            return [x] if is_whole else cut(x, actual_seq_lengths_kv)
        require(bool(actual_seq_lengths_kv), "block_table needs actual_seq_lengths_kv")
        cache = by_head(x, "BSH" if x.dim() == 3 else "BNSD", heads=heads)
        require(cache.shape[2] == block_size, "block_size must be the size of the cache's pages")
        return from_pages(cache, block_table, actual_seq_lengths_kv or ())

    lengths = None if is_one_token else actual_seq_lengths
    queries = [query] if is_whole else cut(query, lengths)
    sequences = _matched(queries, sequences_in(key), sequences_in(value))
    window = () if is_one_token and not sparse_mode else (pre_tokens, next_tokens)
    sparsity = Sparsity(sparse_mode, *window)
    masks = _masks(atten_mask, len(sequences), is_one_token)
    parts = [_attend(*each, scale, sparsity, mask) for each, mask in zip(sequences, masks)]
    result, largest, total = (_joined(pieces, query) for pieces in zip(*parts))
    if softmax_lse_flag:
        logarithm = in_layout((largest + total.log()).float(), "TND" if is_packed else "BNSD")
    else:
        logarithm = query.new_zeros(1, dtype=torch.float32)
    return in_layout(result, result_layout), logarithm


@npu_op
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = ALL,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    sparse_mode: int = 0,
) -> Tensor:
    return npu_fused_infer_attention_score(
        query,
        key,
        value,
        atten_mask=atten_mask,
        actual_seq_lengths=actual_seq_lengths,
        actual_seq_lengths_kv=actual_seq_lengths_kv,
        num_heads=num_heads,
        scale=scale_value,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        input_layout=input_layout,
        num_key_value_heads=num_key_value_heads,
        sparse_mode=sparse_mode,
    )[0]


@npu_op
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    return npu_fused_infer_attention_score(
        query,
        key,
        value,
        atten_mask=atten_mask,
        actual_seq_lengths_kv=actual_seq_lengths,
        block_table=block_table,
        num_heads=num_heads,
        scale=scale_value,
        input_layout=input_layout,
        num_key_value_heads=num_key_value_heads,
        block_size=block_size,
    )[0]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    sparsity: Sparsity,
    mask: Tensor | None,
    bias: Tensor | None = None,
    keep_prob: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, keys = query.shape[:3], key.shape[2]
    if not (keys and query.shape[2]):
        nothing = widened(query.new_zeros(*rows, 1))
        return query.new_zeros(*rows, value.shape[3]), nothing - math.inf, nothing
    dropout = None
    if keep_prob < 1:
        dropout = F.dropout(query.new_ones(*rows, keys, dtype=torch.float32), 1 - keep_prob)
    hidden = sparsity.hidden(mask, query.shape[2], keys)
    return ops.attention(query, key, value, scale, hidden, bias, dropout)


def _matched(
    queries: list[Tensor], keys: list[Tensor], values: list[Tensor]
) -> list[tuple[Tensor, Tensor, Tensor]]:
    require(len(queries) == len(keys), "query and key must hold the same number of sequences")
    return list(zip(queries, keys, values))


def _masks(mask: Tensor | None, count: int, is_one_token: bool) -> Sequence[Tensor | None]:
    """A mask for each sequence. A mask of rank 3, or of rank 2 for one token, starts with B."""
    if mask is None or (mask.dim() == 2 and not is_one_token):
        return [mask] * count
    mask = mask[:, None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask
    return [mask] * count if 1 in (count, mask.shape[0]) else mask.split(1)


def _joined(pieces: Sequence[Tensor], query: Tensor) -> Tensor:
    """The results for some sequences, where these lay in `query`. Its padding gives zeros."""
    if query.shape[0] == 1 and len(pieces) > 1:
        pieces = [torch.cat(list(pieces), 2)]
    length = query.shape[2]
    padded = [
        x if x.shape[2] == length else F.pad(x, (0, 0, 0, length - x.shape[2])) for x in pieces
    ]
    return torch.cat(padded) if len(padded) > 1 else padded[0]
