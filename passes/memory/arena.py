"""Packs the tensors that pass between launches into one arena, reusing memory by liveness.

The largest are placed first, each in the lowest gap among the tensors that are alive with it, for
the hinted sizes. What is kept is not the offsets but their order, which is safe for any sizes.
"""

from npucc.dialects.graph import FusedGraph
from npucc.dialects.tensor import Tensor


def plan_arena(graph: FusedGraph) -> dict[Tensor, list[Tensor]]:
    """Each intermediate tensor, lowest first, with the tensors that it must lie above."""
    rivals = _alive_together(graph)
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


def _alive_together(graph: FusedGraph) -> dict[Tensor, list[Tensor]]:
    """A tensor lives from the launch that writes it to the last that reads it, both included."""
    last_use = {
        tensor: position
        for position, launch in enumerate(graph.launches)
        for tensor in (*launch.operands, *launch.results)
    }
    placed = {*graph.outputs, *(tensor for launch in graph.launches for tensor in launch.ties)}
    rivals: dict[Tensor, list[Tensor]] = {}
    alive: list[Tensor] = []
    for position, launch in enumerate(graph.launches):
        alive = [tensor for tensor in alive if last_use[tensor] >= position]
        for tensor in launch.results:
            if tensor not in placed:
                rivals[tensor] = list(alive)
                for rival in alive:
                    rivals[rival].append(tensor)
                alive.append(tensor)
    return rivals
