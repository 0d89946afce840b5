"""The ways in which torch_npu's attention ops lay out and mask their sequences.

A layout has a letter for each axis: Batch, Sequence, the Number of heads and their Dimension. H is
N and D in one axis, and T is all the sequences of a batch end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from npucc.ops.definition import require
from npucc.runtime.errors import UnsupportedError

ALL = 2**31 - 1  # as a number of tokens to look back or ahead

_LAYOUTS = ("BNSD", "BSH", "BSND", "NBSD", "NTD", "SBH", "TND")


def by_head(x: Tensor, layout: str, head_size: int | None = None, heads: int = -1) -> Tensor:
    """From a layout to BNSD. T becomes one long sequence."""
    axes = _axes(layout)
    require(x.dim() == len(layout), f"the layout {layout} has rank {len(layout)}, not {x.dim()}")
    if "H" in layout:
        x = x.unflatten(-1, (heads, head_size or -1))
    return (x[None] if "T" in layout else x).permute([axes.index(axis) for axis in "BNSD"])


def in_layout(x: Tensor, layout: str) -> Tensor:
    """From BNSD to a layout."""
    x = x.permute(["BNSD".index(axis) for axis in _axes(layout)])
    x = x[0] if "T" in layout else x
    return (x.flatten(-2) if "H" in layout else x).contiguous()


def _axes(layout: str) -> str:
    require(layout in _LAYOUTS, f"the layout is one of {_LAYOUTS}, not {layout!r}")
    return ("B" if "T" in layout else "") + layout.replace("T", "S").replace("H", "ND")


def unpacked(x: Tensor, ends: Sequence[int] | None) -> list[Tensor]:
    """The sequences that end at these places in one long one. Zeros may fill up the list."""
    require(bool(ends), "a layout with T needs the places where its sequences end")
    bounds = [0, *(ends or ())]
    while len(bounds) > 2 and not bounds[-1]:
        bounds = bounds[:-1]
    in_order = bounds == sorted(bounds) and bounds[-1] <= x.shape[2]
    require(in_order, "the ends of the sequences must be in order, and inside their tensor")
    return [x[:, :, start:end] for start, end in pairwise(bounds)]


def unpadded(x: Tensor, lengths: Sequence[int] | None) -> list[Tensor]:
    """Each item of a batch, cut to its length. One length serves for all."""
    batch, limit = x.shape[0], x.shape[2]
    lengths = list(lengths or [limit])
    lengths = lengths * batch if len(lengths) == 1 else lengths[:batch]
    fits = len(lengths) == batch and all(0 <= length <= limit for length in lengths)
    require(fits, "each item of the batch needs a length that is inside its tensor")
    return [x[item : item + 1, :, :length] for item, length in enumerate(lengths)]


def from_pages(cache: Tensor, table: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """The sequences in a cache of (pages, heads, page size, head size), a row of `table` each."""
    size = cache.shape[2]
    fits = len(lengths) <= table.shape[0] and max(lengths) <= table.shape[1] * size
    require(fits, "block_table must have pages for each sequence")
    pages = [
        cache.index_select(0, table[n, : -(-length // size)]) for n, length in enumerate(lengths)
    ]
    return [x.transpose(0, 1).flatten(1, 2)[None, :, :n] for x, n in zip(pages, lengths)]


@dataclass(frozen=True)
class Sparsity:
    """`sparse_mode`, and how far a query looks back and ahead. They apply only with a mask."""

    mode: int = 0
    back: int = ALL
    ahead: int = ALL

    def hidden(self, mask: Tensor | None, queries: int, keys: int) -> Tensor | None:
        """True wherever a query does not see a key."""
        if mask is None:
            return None
        if self.mode in (2, 3, 4):  # the mask is a fixed triangle that only stands for the pattern
            back, ahead = (self.back, self.ahead) if self.mode == 4 else (ALL, 0)
            diagonal = 0 if self.mode == 2 else keys - queries
            return _outside(mask, queries, keys, diagonal - back, diagonal + ahead)
        if self.mode not in (0, 1, 5):
            raise UnsupportedError(f"npucc's stand-in does not support sparse_mode {self.mode}")
        covers = mask.shape[-1] >= keys and (mask.shape[-2] >= queries or mask.shape[-2] == 1)
        require(covers, "atten_mask must have a row for each query and a column for each key")
        given = mask[..., :queries, :keys].bool()
        if self.mode or (self.back >= queries and self.ahead >= keys):
            return given
        return given | _outside(mask, queries, keys, -self.back, self.ahead)


def _outside(beside: Tensor, queries: int, keys: int, lowest: int, highest: int) -> Tensor:
    rows, columns = (torch.arange(n, device=beside.device) for n in (queries, keys))
    distance = columns - rows[:, None]
    return (distance < max(lowest, -queries)) | (distance > min(highest, keys))
