"""Chooses the order of an op's axes, and so which of them runs along the vector."""

import math
from collections.abc import Collection, Iterable

from npucc.dialects.index import Index
from npucc.passes.analysis.locality import walk_of
from npucc.passes.ascend.bounds import Extents

_SHORT_ROW = 8


def axis_order(
    extents: Extents, addresses: Iterable[Index], combined: Collection[int] = ()
) -> dict[int, int]:
    """Follow the address that reaches the most elements, so that it needs no rearranging.

    Of two that reach as many, follow one whose rows fill a block.
    Axes that are `combined` go first unless they are last: the chip reduces rows or columns.
    """

    def reach(address: Index) -> tuple[int, bool]:
        walked = [extents[position] for position in walk_of(address).axes if position in extents]
        return math.prod(walked), bool(combined) or min(walked[:1], default=0) >= _SHORT_ROW

    speeds: dict[int, tuple[float, float]] = {}
    for rank, address in enumerate(sorted(addresses, key=reach, reverse=True)):
        for step, position in walk_of(address).steps:
            speeds.setdefault(position, (rank, step))
    unread = (math.inf, 0.0)
    order = sorted(extents, key=lambda p: (speeds.get(p, unread), -extents[p], -p), reverse=True)
    order[:-1] = sorted(order[:-1], key=lambda position: position not in combined)
    return {position: extents[position] for position in order}
