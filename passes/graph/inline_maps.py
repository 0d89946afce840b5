"""The `inline-maps` pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor
from npucc.passes.analysis.constants import split_constants
from npucc.passes.analysis.cost import instructions
from npucc.passes.analysis.locality import main_walk, points, touched
from npucc.passes.base import GraphPass

_LARGEST_BODY = 160  # nodes; this also keeps the pass linear on long chains
_EXTRA_READ = 4  # instructions that one more full-size read is worth
_STORE_AND_LOAD = 4  # instructions that keeping an element is worth
_MOST_LOADS = 9  # for each element, if none of them crosses lanes
_SHORTEST_ROW = 16
_CHEAP = 3  # instructions that are not worth a stage, even when broadcast


@dataclass(frozen=True)
class InlineMaps(GraphPass):
    """Computes a map where it is read, unless doing so repeats too much work.

        %t = map<8x4> { %x[d1, d0] }
        %e = map<8x4> { exp(%t[d0, d1]) }            ->   %s = reduce<8> sum over 4 {
        %s = reduce<8> sum over 4 { %e[d0, d1] }               exp(%x[d1, d0]) }

    Views go first, so that the readers behind them are counted as what they are. `weights` are the
    positions of the constant inputs: a lookup in those alone is left for constant folding.
    """

    weights: tuple[int, ...] = ()
    in_registers: bool = False
    """Whether a core computes a whole body in registers, and not one op at a time on a tile."""

    def transform(self, graph: Graph) -> Graph:
        graph = _inline(graph, lambda stage, readers: _is_view(stage))
        # A check that stands alone can run before the first write to an input.
        kept = {*graph.outputs, *(s.result for s in graph.stages if graph.writes and s.may_fail)}
        weights = [graph.inputs[position] for position in self.weights]
        folded = set(split_constants(graph, weights).constants if weights else ())

        def wanted(stage: Stage, readers: Sequence[Stage]) -> bool:
            looks_up = stage.result in folded and any(access.lookups for access in stage.reads)
            if stage.result in kept or looks_up:
                return False
            return _pays(stage, readers, graph, self.in_registers)

        return _inline(graph, wanted)


def _inline(graph: Graph, wanted: Callable[[Stage, Sequence[Stage]], bool]) -> Graph:
    inlined: dict[Tensor, Stage] = {}
    stages = []
    for stage in graph.stages:
        if sources := [inlined[tensor] for tensor in stage.operands if tensor in inlined]:
            origins = (*(origin for source in sources for origin in source.origins), *stage.origins)
            stage = stage.map_values(lambda v: scalar.rewrite(v, lambda n: _expand(n, inlined)))
            stage = replace(stage, origins=tuple(dict.fromkeys(origins)))
        stages.append(stage)
        readers = graph.consumers[stage.result]
        is_pinned = any(each.kind is Kind.MAP and each.along for each in (stage, *readers))
        if stage.kind is Kind.MAP and not is_pinned and wanted(stage, readers):
            inlined[stage.result] = stage
    return graph.with_stages(stages)


def _expand(node: Scalar, inlined: dict[Tensor, Stage]) -> Scalar:
    if node.op != "read" or node.args or (source := inlined.get(node.detail.tensor)) is None:
        return node
    value = source.values[0].narrow(source.result.dtype)
    if node.detail.indices != source.axes:
        value = scalar.substitute(value, dict(enumerate(node.detail.indices)))
        if scalar.is_tangled(value):
            return node
    return scalar.protected(value, node.detail.guards)


def _is_view(stage: Stage) -> bool:
    """Whether the stage only moves elements, widens them, or makes them from nothing."""
    value = stage.values[0].narrow(stage.result.dtype)
    return not value.args


def _narrows_a_product(stage: Stage, graph: Graph) -> bool:
    sources = (graph.producers.get(tensor) for tensor in stage.operands)
    sums = (source.result for source in sources if source and source.kind is Kind.CONTRACT)
    return any(t.shape == stage.extents and t.dtype.bytes > stage.result.dtype.bytes for t in sums)


def _is_position(tensor: Tensor, reader: Stage) -> bool:
    """Whether the reader looks anything up at a place that `tensor` gives."""
    positions = (arg for node in reader.nodes if node.op == "read" for arg in node.args)
    return any(n.op == "read" and n.detail.tensor is tensor for n in scalar.walk(*positions))


def _keeps_lanes(stage: Stage, readers: Sequence[Stage]) -> bool:
    """Whether no window slides along memory's fastest dim, so each tap is a plain load."""
    fastest = next(iter(main_walk(stage, stage.reads).axes), None)
    if fastest is None or stage.extents[fastest].hint < _SHORTEST_ROW:
        return False
    taps = (a for reader in readers for a in reader.reads if a.tensor is stage.result)
    guards = (guard for access in stage.reads for guard in access.guards)
    return len({a.indices[fastest] for a in taps}) == 1 and all(
        fastest not in g.axes for g in guards
    )


def _is_padding(node: Scalar) -> bool:
    """Whether it tests for an edge, which costs nothing in a block that is clear of them."""
    test = node.args[0] if node.op == "select" else node
    return test.op == "holds" or (test.op == "and" and all(map(_is_padding, test.args)))


def _pays(stage: Stage, readers: Sequence[Stage], graph: Graph, in_registers: bool) -> bool:
    if len(stage.nodes) > _LARGEST_BODY or any(r.kind is Kind.CONTRACT for r in readers):
        return False
    if any(access.lookups for access in stage.reads) and any(
        _is_position(stage.result, reader) for reader in readers
    ):
        return False  # in one body, each lookup of a chain would wait for the one before
    size = points(stage)
    evaluations: dict[bool, float] = defaultdict(float)
    taps = max((sum(a.tensor is stage.result for a in r.reads) for r in readers), default=0)
    # Such readers cannot share the product's kernel, so its wide sums would go through memory.
    apart = taps > 1 or any(points(r) != size or len(r.reduced) > 1 for r in readers)
    if apart and _narrows_a_product(stage, graph):
        return False
    for reader in readers:
        for access in reader.reads:
            if access.tensor is stage.result:
                merges_dims = reader.kind is Kind.SORT and any(i.quotients for i in access.indices)
                if access.lookups or merges_dims:
                    return False
                evaluations[touched(reader, access) < points(reader)] += points(reader) / size
    cost = instructions(scalar.walk(stage.values[0].narrow(stage.result.dtype)))
    full_size = sum(touched(stage, access) >= size for access in stage.reads)
    if evaluations[True] and (cost > _CHEAP or len(stage.reads) > 1):
        return False
    if (
        in_registers
        and taps > 1
        and full_size * taps <= _MOST_LOADS
        and _keeps_lanes(stage, readers)
    ):
        cost = instructions(node for node in stage.nodes if not _is_padding(node))
        return cost * (evaluations[False] - 1) <= _STORE_AND_LOAD
    if (full_size - 1) * (taps - 1) > _CHEAP:  # a window of windows, which is better in two passes
        return False
    cost += _EXTRA_READ * max(0, full_size - 1)
    return cost * (evaluations[False] - 1) <= _STORE_AND_LOAD
