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
from npucc.passes.analysis.locality import main_walk, sliding_axes
from npucc.passes.base import GraphPass

_SHORT_ROW = 7  # shorter than any vector is worth
_NODES_PER_TAP = 15


@dataclass(frozen=True)
class UnrollWindows(GraphPass):
    """Turns a reduction over a small window or a very short row into a map.

        reduce<4> max over 2 { %x[2 * d0 + d1] }   ->   map<4> { max(%x[2 * d0], %x[2 * d0 + 1]) }

    The vector axis is then a parallel one, and what follows can be inlined. With `in_registers`, a
    filter that slides across vectors stays a sum: a block of its results shares loads and weights.
    """

    taps: int = Core.window_taps
    in_registers: bool = False

    def transform(self, graph: Graph) -> Graph:
        return graph.with_stages(_unrolled(s) if self._pays(s) else s for s in graph.stages)

    def _pays(self, stage: Stage) -> bool:
        return is_small(stage, self.taps) and not (self.in_registers and _filters_rows(stage))


def _filters_rows(stage: Stage) -> bool:
    """Whether it weighs whole vectors of neighbours, with three taps or more along another dim."""
    if stage.term.op != "mul" or len(stage.operands) < 2 or stage.where:
        return False
    steps, rank = main_walk(stage, stage.reads).steps, stage.result.rank
    lanes = next((step for step, position in steps if position < rank), 0)
    taps = {step for step, n in steps if n >= rank and step > 1 and stage.extents[n].hint >= 3}
    return lanes == 1 and any(step in taps or step / 2 in taps for step, n in steps if n < rank)


def is_small(stage: Stage, window_taps: int) -> bool:
    taps = product(stage.reduced).constant
    if stage.kind is not Kind.REDUCE or stage.combiner is Combiner.SPREAD or not taps:
        return False
    most = window_taps if sliding_axes(stage) else _SHORT_ROW
    return taps <= most and taps * len(stage.nodes) <= _NODES_PER_TAP * window_taps


def _unrolled(stage: Stage) -> Stage:
    identity = stage.combiner.identity(stage.result.dtype)
    terms = []
    for tap in itertools.product(*(range(extent.hint) for extent in stage.reduced)):
        point = stage.substitute(dict(enumerate(map(Index.of, tap), stage.result.rank)))
        terms.append(scalar.guarded(point.where, point.term, identity))
    value = reduce(stage.combiner.combine, [t for t in terms if t is not identity] or [identity])
    return Stage(Kind.MAP, stage.result, (value,), origins=stage.origins)
