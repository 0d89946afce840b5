"""The `copy-operands` pass."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import Index, product
from npucc.dialects.stage import Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access
from npucc.passes.analysis.roles import Roles, roles_of, unit_of, with_operand
from npucc.passes.base import GraphPass
from npucc.passes.graph.operand_copies import dense_copy, edges_of

_MANY_COLUMNS = 32  # from here on, an element is used often enough to repay transposing it


@dataclass(frozen=True)
class CopyOperands(GraphPass):
    """Pads, widens or transposes a contraction's operand once, so that its inner loop need not.

    contract<8x16> over 4x3                       %p = map<10x4> { %x[d1, d0 - 1] or zero }
      where 0 <= d0 + d3 - 1 < 8 {           ->   contract<8x16> over 4x3 {
      %x[d2, d0 + d3 - 1], %w[d1, d2, d3] }         %p[d0 + d3, d2], %w[d1, d2, d3] }
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        stages: list[Stage] = []
        copies: dict[Hashable, Stage] = {}
        for stage in graph.stages:
            in_groups = (unit := unit_of(stage, self.target)) is not None and unit.k > 1
            for access, edges, dtype in self._wanted(stage):
                if (found := dense_copy(stage, access, edges, dtype, not in_groups)) is not None:
                    copy, read = found
                    known = copies.setdefault((copy.values, copy.extents, dtype), copy)
                    stages += [copy] * (known is copy)
                    stage = with_operand(stage, access, replace(read, tensor=known.result))
                    stage = replace(stage, where=tuple(c for c in stage.where if c not in edges))
            stages.append(stage)
        return graph.with_stages(stages)

    def _wanted(self, stage: Stage) -> list[tuple[Access, list[Index], DType]]:
        """The operands to copy, with the conditions that padding replaces and the copy's dtype."""
        if (roles := roles_of(stage)) is None or (unit := unit_of(stage, self.target)) is None:
            return []
        left, right = roles.left, roles.right
        rows, columns = edges_of(stage, roles.rows), edges_of(stage, roles.columns)
        dtype = left.tensor.dtype if unit.mixed_signs else unit.operands
        is_slow = left.tensor.dtype is not dtype or _is_worth_transposing(roles, unit)
        wanted = [(left, rows, dtype)] if rows or is_slow else []
        wanted += [(right, columns, right.tensor.dtype)] * bool(columns)
        # Levels that are unpacked in registers cannot be padded with zeros, nor widened.
        return [each for each in wanted if scalar.load(each[0]) in roles.factors]


def _is_worth_transposing(roles: Roles, unit: MatrixUnit) -> bool:
    steps = [roles.left.address.stride(position) for position in roles.depth]
    if unit.k > 1:
        return 1 not in steps
    if any(roles.left.address.stride(position) == 1 for position in roles.rows[-1:]):
        return False  # the rows of a register block are neighbours already
    columns = product(roles.extents[position] for position in roles.columns)
    return 1 not in steps and -1 not in steps and columns.hint >= _MANY_COLUMNS
