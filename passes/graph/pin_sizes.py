"""The `pin-sizes` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import (
    ONE,
    Axis,
    Index,
    Quotient,
    Size,
    axis,
    conditions,
    product,
    total,
)
from npucc.dialects.index_walk import IndexWalk
from npucc.dialects.stage import Stage
from npucc.dialects.tensor import Tensor
from npucc.passes.base import GraphPass


@dataclass(frozen=True)
class PinSizes(GraphPass):
    """Takes the dynamic sizes with these numbers as one.

        contract<s0x32> over 8 { %x[d0, d2], %w }   ->   contract<1x32> over 8 { %x[0, d2], %w }

    The passes after it then make the kernels that suit one token.
    """

    numbers: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        pinned = cache(Pinning(self.numbers).index)

        @cache
        def tensor(old: Tensor) -> Tensor:
            strides = old.strides and tuple(map(pinned, old.strides))
            return replace(old, shape=tuple(map(pinned, old.shape)), strides=strides)

        def stage(old: Stage) -> Stage:
            new = old.map_values(lambda value: scalar.map_indices(value, pinned))
            new = new.map_accesses(lambda access: replace(access, tensor=tensor(access.tensor)))
            reduced, where = tuple(map(pinned, old.reduced)), conditions(map(pinned, old.where))
            return replace(new, result=tensor(old.result), reduced=reduced, where=where)

        inputs, outputs = (tuple(map(tensor, each)) for each in (graph.inputs, graph.outputs))
        return replace(graph, inputs=inputs, outputs=outputs).with_stages(map(stage, graph.stages))


@dataclass(frozen=True)
class Pinning(IndexWalk[Index]):
    numbers: tuple[int, ...]

    def axis(self, atom: Axis) -> Index:
        return axis(atom.position, self.index(atom.extent))

    def size(self, atom: Size) -> Index:
        return ONE if atom.number in self.numbers else Index.of(atom)

    def quotient(self, atom: Quotient) -> Index:
        return self.index(atom.dividend) // self.index(atom.divisor)

    def product(self, factors: list[Index], scale: int) -> Index:
        return product([*factors, scale])

    def sum(self, terms: list[Index], offset: int) -> Index:
        return total([*terms, offset])
