"""Where a scratch tensor's elements lie in the unified buffer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from npucc.dialects.ascend.instructions import per_block
from npucc.dialects.index import ZERO, Index, dot
from npucc.dialects.tile import TileOp
from npucc.passes.ascend.bounds import Extents, at_origin, static, static_steps
from npucc.passes.ascend.builder import ChipBuffer
from npucc.passes.ascend.frame import FILLER, Frame, Lanes
from npucc.passes.ascend.tile_ops import is_load

_MOST_PADDING = 4096  # lanes


@dataclass(frozen=True)
class Placement:
    """A stride for each dim. If it is `padded`, each part that is written starts on a block."""

    buffer: ChipBuffer
    strides: Sequence[int]
    offset: Index = ZERO
    padded: bool = True

    def address(self, indices: Iterable[Index]) -> Index:
        return self.offset + dot(indices, map(Index.of, self.strides))

    def lanes(self, indices: Iterable[Index], extents: Extents) -> Lanes:
        address = self.address(indices)
        return Lanes(self.buffer, static_steps(address, extents) or {}, at_origin(address, extents))


def allocate(frame: Frame, op: TileOp, rows: Extents | None, element: str) -> Placement:
    """A buffer for a result that is written a part at a time, with axes in the order of `rows`.

    Each part must start on a block. If parts end inside a row, every element gets a block.
    """
    tensor, order = op.result, list(rows or ())

    def rank(dim: int) -> int:
        return max((order.index(p) for p in op.at[dim].axes if p in order), default=-1)

    dims = [dim for dim in sorted(tensor.order, key=rank) if tensor.shape[dim] != 1]
    extents = {dim: static(tensor.shape[dim]) for dim in dims}
    in_rows = order and order[-1] != FILLER
    if in_rows and at_origin(op.at[dims[-1]], order) % per_block(element) == 0:
        layout = Frame(frame.builder, extents, frame.granule)
    else:
        layout = Frame(frame.builder, extents | {FILLER: 1}, per_block(element))
    padding = layout.volume(layout.extents) - static(tensor.volume)
    affordable = is_load(op) or padding <= _MOST_PADDING
    if not (padded := rows is not None and affordable):
        layout = Frame(frame.builder, extents, 1)
    spare = max(0, frame.granule - per_block(element))  # for a value that starts in the last block
    buffer = frame.builder.alloc(element, frame.rounded(layout.volume(layout.extents) + spare))
    strides = layout.strides(layout.extents)
    return Placement(buffer, [strides.get(dim, 0) for dim in range(tensor.rank)], padded=padded)
