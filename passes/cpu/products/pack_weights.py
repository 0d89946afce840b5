"""The `pack-weights` pass."""

from __future__ import annotations

import math
from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import Axis, Quotient, Size
from npucc.dialects.index_walk import IndexWalk
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.passes.analysis.constants import made_of_weights
from npucc.passes.analysis.roles import product_of, slowest_first, with_operand
from npucc.passes.base import GraphPass
from npucc.passes.cpu.products.panels import panels_of


@dataclass(frozen=True)
class PackWeights(GraphPass):
    """Packs constant operands in a stage of their own, which is then computed at compile time.

        contract<9x32> over 8 {             %p = map<2x8x16> { %w[16 * d0 + d2, d1] }
          %x[d0, d2], %w[d1, d2] }     ->   contract<9x32> over 8 {
                                              %x[d0, d2], %p[d1 floordiv 16, d2, d1 mod 16] }

    `weights` are the positions of the inputs that never change. A table that is also looked up
    is looked up in its panels, so that a program holds it once.
    """

    target: Target
    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        constant = made_of_weights(graph, self.weights)
        tables = {a.tensor for stage in graph.stages for a in stage.reads if a.lookups}
        tables &= {*graph.inputs}
        moved: dict[Tensor, _Packing] = {}
        stages: list[Stage] = []
        for stage in graph.stages:
            if stage.result not in constant and (packing := self._packing(stage, constant)):
                if packing.source.tensor in tables - moved.keys() and packing.is_whole:
                    moved[packing.source.tensor] = packing
                    stages.insert(0, packing.stage)
                else:
                    stages.append(packing.stage)
                stage = with_operand(stage, packing.source, packing.place)
            stages.append(stage)

        def looked_up(node: Scalar) -> Scalar:
            is_moved = node.op == "read" and node.args and node.detail.tensor in moved
            return moved[node.detail.tensor].read(node) if is_moved else node

        return graph.with_stages(
            stage
            if moved.keys().isdisjoint(stage.operands)
            else stage.map_values(lambda value: scalar.rewrite(value, looked_up))
            for stage in stages
        )

    def _packing(self, stage: Stage, constant: set[Tensor]) -> _Packing | None:
        found = product_of(stage, self.target)
        if found is None or found[0].right.tensor not in constant:
            return None
        roles, unit = found
        panels = panels_of(roles, unit, stage.where, slowest_first(roles.depth, roles.left))
        if any(extent.constant is None for extent in panels.shape):
            return None
        packed = Tensor(panels.shape, roles.right.tensor.dtype, dense_strides(panels.shape))
        value = scalar.guarded(panels.where, panels.value, 0)
        copy = Stage(Kind.MAP, packed, (value,), origins=stage.origins)
        is_whole = not stage.where and _covers(roles.right, stage)
        return _Packing(copy, roles.right, Access(packed, panels.indices), is_whole)


@dataclass(frozen=True)
class _Packing:
    stage: Stage
    source: Access
    place: Access
    """Where the element at `source` lies in the panels."""
    is_whole: bool
    """Whether the panels hold every element, and each of the source's dims is one axis."""

    def read(self, lookup: Scalar) -> Scalar:
        """What a read of the source gives, from the panels."""
        access: Access = lookup.detail
        places = {index.as_axis: at for index, at in zip(self.source.indices, access.indices)}
        data = {
            self.source.indices[dim].as_axis: at + scalar.index_value(access.indices[dim], at.dtype)
            for dim, at in zip(access.lookups, lookup.args)
        }
        axes = {position: at for position, at in places.items() if position is not None}
        indices = [
            _OnData(data[min(index.axes)]).index(index)
            if index.axes & data.keys()
            else index.substitute(axes)
            for index in self.place.indices
        ]
        return scalar.protected(scalar.read(self.place.tensor, indices), access.guards)


def _covers(access: Access, stage: Stage) -> bool:
    axes = [index.as_axis for index in access.indices]
    extents = tuple(stage.extents[position] for position in axes if position is not None)
    return len({*axes}) == len(axes) and extents == access.tensor.shape


@dataclass(frozen=True)
class _OnData(IndexWalk[Scalar]):
    """Computes a static index whose one axis is at `position`."""

    position: Scalar

    def axis(self, atom: Axis) -> Scalar:
        return self.position

    def size(self, atom: Size) -> Scalar:
        raise AssertionError("a weight has no dynamic size")

    def quotient(self, atom: Quotient) -> Scalar:
        return scalar.apply("div", self.index(atom.dividend), atom.divisor.offset)

    def product(self, factors: list[Scalar], scale: int) -> Scalar:
        return math.prod(factors, start=scalar.const(scale, self.position.dtype))

    def sum(self, terms: list[Scalar], offset: int) -> Scalar:
        return sum(terms, scalar.const(offset, self.position.dtype))
