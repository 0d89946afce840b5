"""The `mark-short-weights` pass."""

from __future__ import annotations

from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.stage import Stage
from npucc.dialects.targets import Target
from npucc.passes.analysis.quantization import Dequantizations
from npucc.passes.analysis.roles import plain_operands, roles_of, unit_of, with_value
from npucc.passes.analysis.unpacking import SHORT
from npucc.passes.base import GraphPass


@dataclass(frozen=True)
class MarkShortWeights(GraphPass):
    """Marks a right operand that is known to have seven bits, if a faster unit takes only those.

        %w = map<4x16xi8> { min(max(..., -64), 64) }      contract<8x16> over 4 {
        contract<8x16> over 4 {                       ->    %x[d0, d2],
          %x[d0, d2], %w[d2, d1] }                          bounded(%w[d2, d1], 64) }

    The mark costs nothing. It lets the product's kernel show by itself that nothing saturates.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        known = Dequantizations(graph)
        return graph.with_stages(self._marked(stage, known) for stage in graph.stages)

    def _marked(self, stage: Stage, known: Dequantizations) -> Stage:
        roles = roles_of(stage) if plain_operands(stage) else None
        if roles is None or roles.right.tensor.dtype is not DType.I8:
            return stage
        right = scalar.load(roles.right)
        low, high = known.limits(right)
        marked = with_value(stage, right, scalar.bounded(right, SHORT))
        return marked if max(-low, high) <= SHORT and unit_of(marked, self.target) else stage
