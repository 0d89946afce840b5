"""The `store-operands` pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import axes_of, within
from npucc.dialects.scalar import Scalar, is_plain
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Shape, Tensor
from npucc.passes.analysis.roles import unit_of
from npucc.passes.base import GraphPass


@dataclass(frozen=True)
class StoreOperands(GraphPass):
    """Gives a stage of its own to each operand of a contraction that is more than a read.

        contract<8x16> over 4 {                    %h = map<8x4xf16> { %p[d0, d1] }
          narrow<f16>(%p[d0, d2]), %v[d2, d1] } -> contract<8x16> over 4 { %h[d0, d2], %v[d2, d1] }

    A matrix unit takes its operands from memory, in the narrowest type that holds them. Those
    that a unit of the target unpacks as it loads them stay as they are.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        stages = (_with_operands(stage, self.target) for stage in graph.stages)
        return graph.with_stages(new for each in stages for new in each)


def _with_operands(stage: Stage, target: Target) -> Iterator[Stage]:
    # Where a condition leaves points out, an operand may not be safe to compute at all of them.
    if stage.kind is not Kind.CONTRACT or stage.where or stage.is_scaled or unit_of(stage, target):
        yield stage
        return
    values = list(stage.values)
    for number, value in enumerate(values):
        if not is_plain(value):
            positions = sorted(scalar.axes_used(scalar.walk(value)))
            copy, values[number] = stored(stage, value, stored_as(value), positions)
            yield copy
    yield replace(stage, values=tuple(values))


def zero_padded(stage: Stage) -> list[Scalar]:
    """The operands, zero where a condition fails; none if they cannot be read on their own."""
    used = [scalar.axes_used(scalar.walk(value)) for value in stage.values]
    guards = [[c for c in stage.where if c.axes <= axes] for axes in used]
    operands = [scalar.guarded(own, value, 0) for own, value in zip(guards, stage.values)]
    unsafe = (
        within(index, extent)
        for node in scalar.walk(*operands)
        if node.op == "read" and stage.where and not node.detail.guards
        for index, extent in zip(node.detail.indices, node.detail.tensor.shape)
    )
    return [] if any(unsafe) or {*stage.where} - {*guards[0], *guards[1]} else operands


def stored(
    stage: Stage,
    value: Scalar,
    dtype: DType,
    positions: Sequence[int],
    strides: Shape | None = None,
) -> tuple[Stage, Scalar]:
    """A map that holds `value` over these axes of `stage`, and the read that takes its place."""
    shape = tuple(stage.extents[position] for position in positions)
    result = Tensor(shape, dtype, strides)
    if value.op == "narrow" and value.detail is dtype:
        (value,) = value.args
    moved = scalar.substitute(value, dict(zip(positions, axes_of(shape))))
    read = scalar.read(result, [stage.axes[position] for position in positions])
    return Stage(Kind.MAP, result, (moved,), origins=stage.origins), read


def stored_as(value: Scalar) -> DType:
    """The smallest type that is known to hold `value` exactly."""
    if value.op == "select" and value.args[2] is scalar.const(0, value.dtype):
        return stored_as(value.args[1])
    if value.op == "read":
        return value.detail.tensor.dtype
    return value.detail if value.op == "narrow" else value.dtype
