"""The `pack-weights` pass."""

from __future__ import annotations

import math
from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO, Axis, Index, Quotient, Size, dot, product, unflatten
from npucc.dialects.index_walk import IndexWalk
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.passes.analysis.constants import made_of_weights, made_on_the_way
from npucc.passes.analysis.quantization import Dequantizations
from npucc.passes.analysis.roles import packed_width, product_of, slowest_first, with_value
from npucc.passes.analysis.unpacking import NIBBLE, nibbles_in
from npucc.passes.base import GraphPass
from npucc.passes.cpu.products.panels import PanelMaker, Panels, factors_of


@dataclass(frozen=True)
class PackWeights(GraphPass):
    """Packs constant operands in a stage of their own, which is then computed at compile time.

        contract<9x32> over 8 {             %p = map<2x8x16> { %w[16 * d0 + d2, d1] }
          %x[d0, d2], %w[d1, d2] }     ->   contract<9x32> over 8 {
                                              %x[d0, d2], %p[d1 floordiv 16, d2, d1 mod 16] }

    `weights` are the positions of the inputs that never change. Nibbles are packed two to a byte,
    and scales get panels too. A table that is also looked up is looked up in its panels, so that a
    program holds it once.
    """

    target: Target
    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        constant, known = made_of_weights(graph, self.weights), Dequantizations(graph)
        unpacked = made_on_the_way(graph, self.weights)
        tables = {a.tensor for stage in graph.stages for a in stage.reads if a.lookups}
        moved: dict[Tensor, _Packing] = {}
        stages: list[Stage] = []
        for stage in graph.stages:
            wanted = () if stage.result in constant else self._packings(stage, constant, unpacked)
            for packing in wanted:
                if packing.source.tensor in tables - moved.keys() and packing.is_whole(known):
                    moved[packing.source.tensor] = packing
                stages.append(packing.stage)
                stage = with_value(stage, packing.value, packing.place)
            stages.append(stage)
        if not moved:
            return graph.with_stages(stages)

        # The panels of a table, and what they are made from, come before its lookups.
        graph = graph.with_stages(stages)
        early = graph.sources_of(packing.stage for packing in moved.values())

        def looked_up(node: Scalar) -> Scalar:
            packing = moved.get(node.detail.tensor) if node.op == "read" and node.args else None
            return packing.read(node) if packing else node

        return graph.with_stages(
            stage
            if stage.result in early or moved.keys().isdisjoint(stage.operands)
            else stage.map_values(lambda value: scalar.rewrite(value, looked_up))
            for stage in sorted(graph.stages, key=lambda stage: stage.result not in early)
        )

    def _packings(
        self, stage: Stage, constant: set[Tensor], unpacked: set[Tensor]
    ) -> list[_Packing]:
        if (found := product_of(stage, self.target)) is None or packed_width(*found):
            return []
        roles, unit = found
        maker = PanelMaker(roles, unit, stage.where, slowest_first(roles.depth, roles.left))
        whole = scalar.load(roles.right)
        nibbles = [x for x in nibbles_in(roles.factors[1]) if whole in scalar.walk(x)]
        if nibbles and roles.right.tensor in unpacked and roles.right.axes & {*maker.depth[-1:]}:
            parts = [(roles.right, nibbles[0], maker.of_nibbles(nibbles[0]))]
        elif roles.right.tensor in constant:
            parts = [(roles.right, whole, maker.of_operand(whole))]
        else:
            return []
        factors = (access for access in factors_of(stage, roles) if access.tensor in constant)
        parts += [(access, scalar.load(access), maker.of_factor(access)) for access in factors]
        if any(extent.constant is None for *_, panels in parts for extent in panels.shape):
            return []
        return [_Packing.of(stage, *part) for part in parts]


@dataclass(frozen=True)
class _Packing:
    product: Stage
    stage: Stage
    source: Access
    value: Scalar
    """What the product takes from the source: an element, or a nibble of it."""
    place: Scalar
    """The same, from the panels."""

    @staticmethod
    def of(product: Stage, source: Access, value: Scalar, panels: Panels) -> _Packing:
        packed = Tensor(panels.shape, source.tensor.dtype, dense_strides(panels.shape))
        padded = scalar.guarded(panels.where, panels.value, 0)
        copy = Stage(Kind.MAP, packed, (padded,), origins=product.origins)
        return _Packing(product, copy, source, value, panels.read(packed))

    def is_whole(self, known: Dequantizations) -> bool:
        """Whether the panels hold all of every element, and each dim has axes of its own."""
        source, element = self.source, scalar.load(self.source)
        if self.value is not element:
            low, high = known.limits(element)
            if self.value is not element & NIBBLE or low < 0 or high > NIBBLE:
                return False
        axes = [position for index in source.indices for position in index.axes]
        dims = zip(source.indices, source.tensor.shape)
        is_dense = all(self._digits(index, extent) is not None for index, extent in dims)
        return is_dense and len({*axes}) == len(axes) and not self.product.where

    def read(self, lookup: Scalar) -> Scalar:
        """What a read of the source gives, from the panels."""
        access: Access = lookup.detail
        own, axes = self.source.indices, dict[int, Index]()
        if any(own[dim].as_axis is None for dim in access.lookups):
            return lookup
        for index, extent, at in zip(own, access.tensor.shape, access.indices):
            digits = self._digits(index, extent) or {}
            axes |= zip(digits, unflatten(at, list(digits.values())))
        data = {
            own[dim].as_axis: at + scalar.index_value(access.indices[dim], at.dtype)
            for dim, at in zip(access.lookups, lookup.args)
        }

        def placed(index: Index) -> Index | Scalar:
            if index.axes & data.keys():
                return _OnData(data[min(index.axes)]).index(index)
            return index.substitute(axes)

        def moved(node: Scalar) -> Scalar:
            if node.op == "read":
                return scalar.read(node.detail.tensor, list(map(placed, node.detail.indices)))
            if node.op != "index":
                return node
            at = placed(node.detail)
            return (at if isinstance(at, Scalar) else scalar.index_value(at)).cast(node.dtype)

        return scalar.protected(scalar.rewrite(self.place, moved), access.guards)

    def _digits(self, index: Index, extent: Index) -> dict[int, Index] | None:
        """The axes that count through a whole dim, slowest first, with their extents."""
        order = sorted(index.axes, key=lambda position: -(index.stride(position) or ZERO).hint)
        extents = [self.product.extents[position] for position in order]
        counted = dot((self.product.axes[position] for position in order), dense_strides(extents))
        return dict(zip(order, extents)) if (counted, product(extents)) == (index, extent) else None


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
