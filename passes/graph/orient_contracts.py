"""The `orient-contracts` pass."""

from __future__ import annotations

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import product
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.passes.analysis.constants import made_of_weights, made_on_the_way
from npucc.passes.analysis.locality import sliding_axes, walk_of
from npucc.passes.analysis.roles import operands_of, slowest_first, unit_of
from npucc.passes.base import GraphPass
from npucc.passes.graph.reshaping import Replacements
from npucc.passes.graph.store_operands import zero_padded
from npucc.passes.graph.unroll_windows import is_small

_FEWEST_COLUMNS = 4  # fewer would leave most of every vector empty
_LARGE_MATRIX = 1 << 12  # elements
_SWAP_HANDICAP = 1.2  # the second operand is the weights, which are the ones to pack


@dataclass(frozen=True)
class OrientContracts(GraphPass):
    """Chooses the axis that is each contraction's columns, and makes it the fastest dim.

        contract<64x7x7> over 32 {               contract<64x7x7 strides (1, 448, 64)> over 32 {
          %x[d3, d1, d2], %w[d0, d3] }      ->     %x[d3, d1, d2], %w[d0, d3] }

    So convolutions are channels-last. One that reuses neither operand, such as a matrix-vector
    product or a depthwise convolution, becomes a plain sum. But a large matrix among the constant
    inputs, whose positions are `weights`, stays in a product: it then has one layout for any rows.
    """

    target: Target
    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        replacements, constant = Replacements(), made_of_weights(graph, self.weights)
        # Levels are stored once they are packed again.
        levels = {x for x in made_on_the_way(graph, self.weights) if x.dtype.is_integer}
        large = {each for each in constant | levels if each.volume.hint >= _LARGE_MATRIX}
        stages: list[Stage] = []
        for stage in graph.stages:
            matrices = large if self.weights and stage.result not in constant else set()
            stages += self._oriented(replacements.update(stage), matrices, replacements)
        return replacements.finish(graph, stages)

    def _oriented(
        self, stage: Stage, matrices: Set[Tensor], replacements: Replacements
    ) -> Iterator[Stage]:
        result = stage.result
        if stage.kind is not Kind.CONTRACT:
            yield stage
        elif (order := self._order(stage, matrices)) is None:
            yield self._as_sum(stage)
        elif result.strides is None:
            yield replacements.restride(stage, dense_strides(result.shape, order))
        elif result.strides[order[-1]] == 1:
            yield stage
        else:
            turned = Tensor(result.shape, result.dtype, dense_strides(result.shape, order))
            copy = scalar.read(turned, stage.write.indices)
            yield replace(stage, result=turned)
            yield Stage(Kind.MAP, result, (copy,), origins=stage.origins)

    def _as_sum(self, stage: Stage) -> Stage:
        """Taps that are unrolled or held in registers share a window that is padded with zeros."""
        total = replace(stage, kind=Kind.REDUCE, values=(stage.term,))
        core = self.target.core
        is_padded = stage.where and (core.registers or is_small(total, core.window_taps))
        if is_padded and (operands := zero_padded(stage)):
            return replace(total, values=(operands[0] * operands[1],), where=())
        return total

    def _order(self, stage: Stage, matrices: Set[Tensor]) -> list[int] | None:
        """The result's dims, slowest first, if the stage is a product of matrices."""
        operands, unit = operands_of(stage), unit_of(stage, self.target)
        if operands is None or unit is None:
            return None
        first, second = operands
        if unit.panels and sliding_axes(stage, [second]) and not sliding_axes(stage, [first]):
            first, second = second, first  # an image would be packed again for each tap
        dims = range(stage.result.rank)
        choices = [
            (self._cost(stage, dim, unit) * handicap, dim, right, left)
            for right, left, handicap in ((second, first, 1), (first, second, _SWAP_HANDICAP))
            if right.tensor in matrices or _is_reused(stage, right, left)
            for dim in reversed(dims)
            if dim in right.axes - left.axes
            and (stage.extents[dim].constant or _FEWEST_COLUMNS) >= _FEWEST_COLUMNS
        ]
        if not choices:
            return None
        # An operand that is unpacked in registers is unpacked a vector at a time only on the right.
        unpacked = [x for x in choices if scalar.load(x[2]) not in stage.values[:2]]
        _, vector, right, left = min(unpacked or choices, key=lambda choice: choice[0])
        columns = [dim for dim in dims if dim in right.axes - left.axes and dim != vector]
        others = slowest_first((dim for dim in dims if dim not in (*columns, vector)), left)
        others.sort(key=lambda dim: _is_group(stage, dim, right, left))
        return [*others, *columns, vector]

    def _cost(self, stage: Stage, vector: int, unit: MatrixUnit) -> float:
        """Cycles for each element of the result, counting idle lanes and turning it round."""
        lanes, strides = unit.n, stage.result.strides
        columns = max(1, stage.extents[vector].hint)
        padded = math.ceil(columns / lanes) * lanes / columns
        turned = strides is not None and strides[vector] != 1
        multiplying = product(stage.reduced).hint * unit.cycles_per_product
        return multiplying * padded + turned * unit.sums.bytes / self.target.bytes_per_cycle


def _is_reused(stage: Stage, right: Access, left: Access) -> bool:
    """Whether there are rows; for windows of a single channel, enough to repay packing them."""
    rows = [stage.extents[n] for n in left.axes - right.axes if n < stage.result.rank]
    depth = {n for n in right.axes if n >= stage.result.rank}
    # Runs that do not overlap, such as the parts of attention's keys, are read only once.
    overlaps = product(stage.extents[n] for n in right.axes).hint >= 2 * right.tensor.volume.hint
    is_filter = bool(depth) and depth <= sliding_axes(stage, [right]) and overlaps
    return bool(rows) and (not is_filter or product(rows).hint > _FEWEST_COLUMNS)


def _is_group(stage: Stage, dim: int, right: Access, left: Access) -> bool:
    """Whether a dim belongs beside the columns, as groups of channels and attention heads do."""
    rank, walked = stage.result.rank, walk_of(right.address).axes
    if dim not in walked:
        return False
    return bool(sliding_axes(stage, [left])) or any(
        position >= rank for position in walked[walked.index(dim) :]
    )
