"""The `prepare-contracts` pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import axes_of, product, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor, dense_strides
from npucc.passes.analysis.locality import walk_of
from npucc.passes.ascend.matrices import Roles, fastest_first
from npucc.passes.base import GraphPass

_NARROWEST = 4  # rows or columns; the cube would spend a whole fractal on fewer
_FEWEST_PRODUCTS = 512


@dataclass(frozen=True)
class PrepareContracts(GraphPass):
    """Leave only the contractions of plain matrices, which is what the cube unit takes.

        %y = contract<8x30> over 4x3 { %x[d2, d1 + d3], %w[d0, d2, d3] }

    becomes

        %c = map<30x4x3> { %x[d1, d0 + d2] }
        %y = contract<8x30> over 4x3 { %c[d1, d2, d3], %w[d0, d2, d3] }

    One that is too thin to be worth it, such as a depthwise convolution, becomes a sum.
    """

    def transform(self, graph: Graph) -> Graph:
        stages = (_prepared(s) if s.kind is Kind.CONTRACT else [s] for s in graph.stages)
        return graph.with_stages(stage for group in stages for stage in group)


def _prepared(stage: Stage) -> list[Stage]:
    operands = _guarded(stage)
    roles = Roles.of(stage, [_axes(operand) for operand in operands]) if operands else None
    if roles is None or not _pays(roles):
        return [replace(stage, kind=Kind.REDUCE, values=(stage.term,))]
    return list(_on_matrices(roles, operands))


def _axes(value: Scalar) -> frozenset[int]:
    return scalar.axes_used(scalar.walk(value))


def _guarded(stage: Stage) -> list[Scalar]:
    """The operands, zero where a condition fails; none if they cannot be read on their own."""
    used = list(map(_axes, stage.values))
    guards = [[c for c in stage.where if c.axes <= axes] for axes in used]
    operands = [scalar.guarded(own, value, 0) for own, value in zip(guards, stage.values)]
    unsafe = (
        within(index, extent)
        for node in scalar.walk(*operands)
        if node.op == "read" and stage.where and not node.detail.guards
        for index, extent in zip(node.detail.indices, node.detail.tensor.shape)
    )
    return [] if any(unsafe) or {*stage.where} - {*guards[0], *guards[1]} else operands


def _pays(roles: Roles) -> bool:
    m, n, k = (roles.extent(run).hint for run in (roles.rows, roles.columns, roles.depth))
    return min(m, n) >= _NARROWEST and k > 1 and m * n * k >= _FEWEST_PRODUCTS


def _stored_as(value: Scalar) -> DType:
    """The smallest float type that is known to hold `value` exactly."""
    if value.op == "select" and value.args[2] is scalar.const(0, value.dtype):
        return _stored_as(value.args[1])
    if value.op == "read":
        return value.detail.tensor.dtype
    return value.detail if value.op == "narrow" else value.dtype


def _on_matrices(roles: Roles, operands: Sequence[Scalar]) -> Iterator[Stage]:
    stage, dtypes = roles.stage, set(map(_stored_as, operands))
    dtype = dtypes.pop() if len(dtypes) == 1 else DType.F32
    runs = [roles.rows, roles.columns][:: 1 - 2 * roles.left]
    depth, values = list(reversed(roles.depth)), list(operands)

    def is_ready(n: int, depth: Sequence[int]) -> bool:
        access = values[n].detail
        plain = values[n].op == "read" and not access.guards and not access.lookups
        return (
            plain
            and access.tensor.dtype is dtype
            and roles.is_matrix(access.address, runs[n], depth)
        )

    for n, value in enumerate(values):
        if value.op == "read" and is_ready(n, order := fastest_first(value.detail.address, depth)):
            depth = order
    for n, value in enumerate(values):
        if not is_ready(n, depth):
            matrix, values[n] = _laid_out(stage, value, dtype, runs[n], depth)
            yield matrix
    contract = replace(stage, values=tuple(values), where=())
    if (points := product(stage.reduced) - 1).nonnegative:
        yield contract
        return
    # A sum of nothing is zero, but the cube writes its result only once it has multiplied.
    result = replace(stage.result, name=None)
    yield replace(contract, result=result)
    total = scalar.select(scalar.holds(points), scalar.read(result, stage.write.indices), 0)
    yield Stage(Kind.MAP, stage.result, (total,), origins=stage.origins)


def _laid_out(
    stage: Stage, value: Scalar, dtype: DType, across: Sequence[int], depth: Sequence[int]
) -> tuple[Stage, Scalar]:
    """A map that writes `value` as a batch of matrices, and the read that takes its place."""
    walks = [walk_of(node.detail.address).axes for node in scalar.walk(value) if node.op == "read"]
    source = max(walks, key=len, default=[])
    along_depth = depth[0] in source[:1] and across[0] not in source[:1]
    matrix = [*depth, *across] if along_depth else [*across, *depth]
    positions = [*sorted(_axes(value) - {*matrix}), *reversed(matrix)]
    shape = tuple(stage.extents[position] for position in positions)
    result = Tensor(shape, dtype, dense_strides(shape))
    moved = scalar.substitute(value, dict(zip(positions, axes_of(shape))))
    read = scalar.read(result, [stage.axes[position] for position in positions])
    return Stage(Kind.MAP, result, (moved,), origins=stage.origins), read
