"""The `flip-signs` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import axes_of
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor, dense_strides
from npucc.passes.analysis.roles import Roles, plain_operands, roles_of, unit_of, with_operand
from npucc.passes.base import GraphPass
from npucc.passes.cpu.products.instructions import OTHER_SIGN
from npucc.passes.graph.inline_maps import InlineMaps
from npucc.passes.graph.operand_copies import dense_copy, edges_of


@dataclass(frozen=True)
class FlipSigns(GraphPass):
    """Moves a left operand of bytes into the range of the other sign, if a faster unit takes that.

        %y = contract<8x16> over 4 {         %u = map<8x4xu8> { %x[d0, d1] + 128 }
          %x[d0, d2], %w[d2, d1] }      ->   %s = contract<8x16> over 4 { %u[d0, d2], %w[d2, d1] }
                                             %t = reduce<16> sum over 4 { %w[d1, d0] }
                                             %y = map<8x16> { %s[d0, d1] - 128 * %t[d1] }

    Integers wrap, so this is exact. A weight's sums are computed at compile time.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        stages = [new for stage in graph.stages for new in self._flipped(stage) or [stage]]
        if len(stages) == len(graph.stages):
            return graph
        return InlineMaps().transform(graph.with_stages(stages))

    def _flipped(self, stage: Stage) -> list[Stage] | None:
        if (roles := roles_of(stage)) is None or roles.left.tensor.dtype not in OTHER_SIGN:
            return None
        if not plain_operands(stage):
            return None
        left, result = roles.left, stage.result
        dtype = OTHER_SIGN[left.tensor.dtype]
        before = unit_of(stage, self.target)
        after = self.target.unit([dtype, roles.right.tensor.dtype], result.dtype)
        if not before or not after or after.cycles_per_product >= before.cycles_per_product:
            return None
        edges = edges_of(stage, roles.rows)
        where = tuple(condition for condition in stage.where if condition not in edges)
        if not roles.is_rectangular(where) or not (found := dense_copy(stage, left, edges, dtype)):
            return None
        (copy, access), shift = found, dtype.lowest - left.tensor.dtype.lowest
        product = replace(
            with_operand(stage, left, access), result=replace(result, name=None), where=where
        )
        sums, total = _column_sums(product, roles)
        exact = scalar.load(product.write) - shift * total
        return [
            sums,
            copy.map_values(lambda value: value + shift),
            product,
            Stage(Kind.MAP, result, (exact,), origins=stage.origins),
        ]


def _column_sums(stage: Stage, roles: Roles) -> tuple[Stage, scalar.Scalar]:
    """The sums of the right operand over the depth, and their read at each of the results."""
    kept = [*roles.batch, *roles.columns]
    shape = tuple(stage.extents[position] for position in kept)
    positions = [*kept, *range(stage.result.rank, len(stage.extents))]
    axes = dict(zip(positions, axes_of((*shape, *stage.reduced))))
    result = Tensor(shape, stage.result.dtype, dense_strides(shape))
    sums = replace(stage, kind=Kind.REDUCE, values=(scalar.load(roles.right),)).substitute(axes)
    return replace(sums, result=result), scalar.read(result, [stage.axes[n] for n in kept])
