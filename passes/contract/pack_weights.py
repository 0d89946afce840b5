"""The `pack-weights` pass."""

from __future__ import annotations

from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.passes.base import GraphPass
from npucc.passes.contract.panels import panels_of
from npucc.passes.contract.roles import matrix_roles, panel_width, slowest_first, with_operand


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
        constant = {graph.inputs[position] for position in self.weights}
        stages: list[Stage] = []
        for stage in graph.stages:
            if constant.issuperset(stage.operands):
                constant.add(stage.result)
            stages += [stage] if stage.result in constant else self._packed(stage, constant)
        return graph.with_stages(stages)

    def _packed(self, stage: Stage, constant: set[Tensor]) -> list[Stage]:
        roles = matrix_roles(stage)
        if roles is None or roles.streamed.tensor not in constant:
            return [stage]
        width = panel_width(roles.extents[roles.vector], stage.result.dtype, self.target)
        panels = panels_of(roles, stage.where, slowest_first(roles.depth, roles.broadcast), width)
        if any(extent.constant is None for extent in panels.shape):
            return [stage]
        packed = Tensor(panels.shape, roles.streamed.tensor.dtype, dense_strides(panels.shape))
        value = scalar.guarded(panels.where, panels.value, 0)
        return [
            Stage(Kind.MAP, packed, (value,), origins=stage.origins),
            with_operand(stage, roles.streamed, Access(packed, panels.indices)),
        ]
