"""The `pack-weights` pass."""

from __future__ import annotations

from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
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

    `weights` are the positions of the inputs that never change.
    """

    target: Target
    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        constant = made_of_weights(graph, self.weights)
        stages: list[Stage] = []
        for stage in graph.stages:
            stages += [stage] if stage.result in constant else self._packed(stage, constant)
        return graph.with_stages(stages)

    def _packed(self, stage: Stage, constant: set[Tensor]) -> list[Stage]:
        found = product_of(stage, self.target)
        if found is None or found[0].right.tensor not in constant:
            return [stage]
        roles, unit = found
        panels = panels_of(roles, unit, stage.where, slowest_first(roles.depth, roles.left))
        if any(extent.constant is None for extent in panels.shape):
            return [stage]
        packed = Tensor(panels.shape, roles.right.tensor.dtype, dense_strides(panels.shape))
        value = scalar.guarded(panels.where, panels.value, 0)
        return [
            Stage(Kind.MAP, packed, (value,), origins=stage.origins),
            with_operand(stage, roles.right, Access(packed, panels.indices)),
        ]
