"""The `sink-lookups` pass."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.analysis.constants import made_of_weights
from npucc.passes.analysis.locality import points
from npucc.passes.analysis.quantization import Dequantizations
from npucc.passes.base import GraphPass

_DEEPEST = 8  # maps, from a table back to what is stored
_FEW = 8  # elements of a table for each one that is looked up


@dataclass(frozen=True)
class SinkLookups(GraphPass):
    """Computes only what is looked up, of a table that is dequantized or mostly unused.

        %t = map<1000x8> { %q[d0, d1] * %s[d0] }
        %y = map<4x8> { %t[%i[d0], d1] }       ->   %y = map<4x8> { %q[%i[d0], d1] * %s[%i[d0]] }

    `weights` are the positions of the constant inputs.
    """

    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        tables = {a.tensor for stage in graph.stages for a in stage.reads if a.lookups}
        if not (tables := {t for t in tables & graph.producers.keys() if t.dtype.is_float}):
            return graph
        held = made_of_weights(graph, self.weights)
        held.update(t for s in graph.stages if s.kind is Kind.CONTRACT for t in s.operands)
        depths = {table: 1 for table in tables - held if _is_mostly_unused(table, graph)}
        depths |= dict.fromkeys(tables & Dequantizations(graph).results.keys(), _DEEPEST)

        def sunk(node: Scalar) -> Scalar:
            if node.op != "read" or (table := node.detail.tensor) not in depths:
                return node
            return _computed(node, graph, held - {table}, depths[table])

        return graph.with_stages(
            stage
            if depths.keys().isdisjoint(stage.operands)
            else stage.map_values(lambda value: scalar.rewrite(value, sunk))
            for stage in graph.stages
        )


def _is_mostly_unused(table: Tensor, graph: Graph) -> bool:
    """As are the log-probabilities, of which a loss takes one in each row."""
    reads = [(s, a) for s in graph.consumers[table] for a in s.reads if a.tensor is table]
    is_few = sum(points(stage) for stage, _ in reads) * _FEW <= table.volume.hint
    return is_few and table not in graph.outputs and all(access.lookups for _, access in reads)


def _computed(lookup: Scalar, graph: Graph, held: Collection[Tensor], depth: int) -> Scalar:
    """A lookup in a map, as lookups in what that reads, if its indices allow."""
    access: Access = lookup.detail
    table = graph.producers.get(access.tensor)
    if not lookup.args or not depth or access.tensor in held or table is None:
        return lookup
    data, axes = dict(zip(access.lookups, lookup.args)), dict(enumerate(access.indices))
    if table.kind is not Kind.MAP or table.may_fail or any(a.lookups for a in table.reads):
        return lookup
    for node in table.nodes:
        addresses = node.detail.indices if node.op == "read" else ()
        steps = [index.stride(n) for index in addresses for n in index.axes & data.keys()]
        others = node.indices[len(addresses) :]
        if any(x.axes & data.keys() for x in others) or not all(x and x.constant for x in steps):
            return lookup

    def moved(node: Scalar) -> Scalar:
        if node.op != "read" or node.detail.axes.isdisjoint(data):
            return scalar.substitute(node, axes) if node.indices and not node.args else node
        positions = {
            dim: [at * (index.stride(n) or ZERO).hint for n, at in data.items() if n in index.axes]
            for dim, index in enumerate(node.detail.indices)
            if index.axes & data.keys()
        }
        inner = node.detail.map_indices(lambda index: index.substitute(axes))
        sums = (sum(each[1:], each[0]) for each in positions.values())
        read = scalar.load(replace(inner, lookups=tuple(positions)), *sums)
        return _computed(read, graph, held, depth - 1)

    value = scalar.rewrite(table.term.narrow(access.tensor.dtype), moved)
    return scalar.protected(value, access.guards)
