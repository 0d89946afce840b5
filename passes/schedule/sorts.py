"""How much of a sort a scratchpad that cannot spill takes at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from npucc.dialects.graph import Graph
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.passes.schedule.blocks import Sizes, round_up
from npucc.passes.schedule.footprint import WORD

SHORTEST_PIECE = 32
_TEMPORARIES = 16  # words for each record: keys, places, and the unit's own copies of them


def fusion_refusal(members: Mapping[Stage, Sequence[int]], target: Target) -> str | None:
    """The pieces of a long row are merged in global memory, once all of them are there."""
    read = {tensor for stage in members for tensor in stage.operands}
    for sort, shared in members.items():
        if sort.kind is not Kind.SORT or target.scratchpad.spills:
            continue
        if len(shared) < sort.result.rank - len(sort.along):
            return "one core would sort rows that several could"
        if sort.result in read and piece_length(sort, target):
            return "the rows of a sort do not fit the scratchpad"
    return None


def sort_tiles(sort: Stage, kernel: Graph, target: Target) -> Sizes:
    """The cuts of its own axes."""
    if target.scratchpad.spills:
        return {}
    rows = {n: 1 for n in range(kernel.shared or 0, sort.result.rank) if n not in sort.along}
    return rows | {
        sort.along[1]: 0 if kernel.consumers[sort.result] else piece_length(sort, target)
    }


def most_rows(kernel: Graph, target: Target) -> list[int]:
    """For each sort, a bound on the points in a tile of the shared axes."""

    def rows(sort: Stage) -> int:
        place = sort.along[1]
        length = sort_tiles(sort, kernel, target)[place] or sort.extents[place].hint
        return max(1, _most_records(sort, target) // round_up(length, SHORTEST_PIECE))

    sorts = (stage for stage in kernel.stages if stage.kind is Kind.SORT)
    return [] if target.scratchpad.spills else list(map(rows, sorts))


def piece_length(sort: Stage, target: Target) -> int:
    """The length of the pieces that a row is sorted in, or zero if it is taken whole."""
    length, most = sort.extents[sort.along[1]], _most_records(sort, target)
    if length.constant is not None and length.constant <= max(most, SHORTEST_PIECE):
        return 0
    return max(SHORTEST_PIECE, 1 << min(most, 2 * length.hint).bit_length() >> 1)


def _most_records(sort: Stage, target: Target) -> int:
    """A quarter of the scratchpad is left for what other stages keep there."""
    scratchpad, place = target.scratchpad, sort.along[1]
    apart = sum(access.address.stride(place) not in (0, 1) for access in sort.reads)
    words = _TEMPORARIES + 4 * len(sort.values) + 2 * len(sort.reads)
    return scratchpad.capacity * 3 // 4 // (words * WORD + apart * scratchpad.alignment)
