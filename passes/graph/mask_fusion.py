"""Which stages may share a kernel with attention that skips the keys that a mask of data hides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from npucc.dialects.graph import Graph
from npucc.dialects.stage import Stage
from npucc.dialects.tensor import Tensor


class MaskedAttention:
    def __init__(self, graph: Graph) -> None:
        tops: dict[tuple[Stage, ...], list[Stage]] = defaultdict(list)
        for stage in graph.stages:
            reads = (node.args[1] for node in stage.nodes if node.op == "masked")
            counts = (graph.producers.get(x.detail.tensor) for x in reads if x.op == "read")
            if found := tuple(filter(None, counts)):
                tops[found].append(stage)
        self._tops = {stage for some in tops.values() for stage in some}
        self._sides = [
            (before := graph.sources_of(counts), _scores(some, graph) - before)
            for counts, some in tops.items()
        ]

    def refusal(self, members: Mapping[Stage, Sequence[int]]) -> str | None:
        if any(len(members[top]) < top.result.rank for top in self._tops.intersection(members)):
            return "a masked softmax could not be tiled by rows"
        results = {stage.result for stage in members}
        if any(results & before and results & scores for before, scores in self._sides):
            return "a loop's bounds must be in memory before its kernel starts"
        return None


def _scores(tops: Sequence[Stage], graph: Graph) -> set[Tensor]:
    """These maxima, and the results of their size that lead to them."""
    found, waiting = set[Tensor](), [(top, top.volume) for top in tops]
    while waiting:
        stage, volume = waiting.pop()
        found.add(stage.result)
        sources = (t for t in stage.operands if t.volume == volume and t not in found)
        waiting += ((graph.producers[t], volume) for t in sources if t in graph.producers)
    return found
