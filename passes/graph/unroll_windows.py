"""The `unroll-windows` pass."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import reduce

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.hardware import Core
from npucc.dialects.index import Index, product
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.passes.base import GraphPass

_SHORT_ROW = 7  # shorter than any vector is worth
_NODES_PER_TAP = 15


@dataclass(frozen=True)
class UnrollWindows(GraphPass):
    """Turns a reduction over a small window or a very short row into a map.

        reduce<4> max over 2 { %x[2 * d0 + d1] }   ->   map<4> { max(%x[2 * d0], %x[2 * d0 + 1]) }

    The vector axis is then a parallel one, and what follows can be inlined.
    """

    taps: int = Core.window_taps

    def transform(self, graph: Graph) -> Graph:
        stages = (_unrolled(s) if is_small(s, self.taps) else s for s in graph.stages)
        return graph.with_stages(stages)


def is_small(stage: Stage, window_taps: int) -> bool:
    taps = product(stage.reduced).constant
    if stage.kind is not Kind.REDUCE or stage.combiner is Combiner.SPREAD or not taps:
        return False
    indices = (index for access in stage.reads for index in access.indices if index.axes)
    slides = any(min(index.axes) < stage.result.rank <= max(index.axes) for index in indices)
    most = window_taps if slides else _SHORT_ROW
    return taps <= most and taps * len(stage.nodes) <= _NODES_PER_TAP * window_taps


def _unrolled(stage: Stage) -> Stage:
    identity = stage.combiner.identity(stage.result.dtype)
    terms = []
    for tap in itertools.product(*(range(extent.hint) for extent in stage.reduced)):
        point = stage.substitute(dict(enumerate(map(Index.of, tap), stage.result.rank)))
        terms.append(scalar.guarded(point.where, point.term, identity))
    value = reduce(stage.combiner.combine, [t for t in terms if t is not identity] or [identity])
    return Stage(Kind.MAP, stage.result, (value,), origins=stage.origins)
