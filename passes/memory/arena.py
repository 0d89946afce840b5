"""Packs the tensors that pass between launches into one arena, reusing memory by liveness.

The largest are placed first, each in the lowest gap among the tensors that are alive with it, for
the hinted sizes. What is kept is not the offsets but their order, which is safe for any sizes.
"""

from collections.abc import Collection, Iterable, Sequence, Set

from npucc.dialects.tensor import Tensor
from npucc.passes.schedule.bundles import Bundle


def plan_arena(
    bundles: Sequence[Bundle],
    placed: Collection[Tensor],
    reads: Iterable[tuple[Tensor, int]] = (),
    loops: Iterable[range] = (),
) -> dict[Tensor, list[Tensor]]:
    """Each tensor that is not `placed` already, lowest first, with those that it must lie above.

    Each of `reads` is a tensor that is wanted after a launch, and `loops` are launches that repeat.
    """
    rivals = _alive_together(bundles, set(placed), reads, loops)
    nbytes = {tensor: max(1, tensor.span.hint * tensor.dtype.bytes) for tensor in rivals}
    offsets: dict[Tensor, int] = {}
    for tensor in sorted(rivals, key=lambda tensor: -nbytes[tensor]):
        offset = 0
        for rival in sorted(filter(offsets.__contains__, rivals[tensor]), key=offsets.__getitem__):
            if offset + nbytes[tensor] <= offsets[rival]:
                break
            offset = max(offset, offsets[rival] + nbytes[rival])
        offsets[tensor] = offset

    below: dict[Tensor, list[Tensor]] = {}
    for tensor in sorted(offsets, key=offsets.__getitem__):
        lower = [rival for rival in rivals[tensor] if rival in below]
        implied = {under for rival in lower for under in below[rival]}
        below[tensor] = [rival for rival in lower if rival not in implied]
    return below


def _alive_together(
    bundles: Sequence[Bundle],
    placed: Set[Tensor],
    reads: Iterable[tuple[Tensor, int]],
    loops: Iterable[range],
) -> dict[Tensor, list[Tensor]]:
    """A tensor lives from the launch that writes it to the last that reads it, both included.

    If it comes from before a loop that reads it, then it lives until that loop's end.
    """
    first_use: dict[Tensor, int] = {}
    last_use: dict[Tensor, int] = {}
    for position, bundle in enumerate(bundles):
        for tensor in bundle.tensors:
            if tensor not in placed:
                first_use.setdefault(tensor, position)
                last_use[tensor] = position
    for tensor, position in reads:
        last_use[tensor] = max(last_use[tensor], position)
    for loop in loops:
        for tensor, first in first_use.items():
            if first < loop.start and last_use[tensor] in loop:
                last_use[tensor] = loop[-1]
    rivals: dict[Tensor, list[Tensor]] = {}
    alive: list[Tensor] = []
    for tensor, position in first_use.items():
        alive = [rival for rival in alive if last_use[rival] >= position]
        rivals[tensor] = list(alive)
        for rival in alive:
            rivals[rival].append(tensor)
        alive.append(tensor)
    return rivals
