"""The `prepare-contracts` pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO, Index, product, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import dense_strides
from npucc.passes.analysis.locality import walk_of
from npucc.passes.analysis.roles import Roles, is_plain, roles_of, slowest_first
from npucc.passes.base import GraphPass
from npucc.passes.graph.store_operands import stored, stored_as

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
    roles, operands = roles_of(stage), _guarded(stage)
    if roles is None or not roles.rows or not operands:
        return [replace(stage, kind=Kind.REDUCE, values=(stage.term,))]
    rows, columns = (_last_run(roles, stage.write.address, x) for x in (roles.rows, roles.columns))
    depth = product(stage.reduced).hint
    size = product(roles.extents[position] for position in (*rows, *columns)).hint * depth
    if depth < 2 or size < _FEWEST_PRODUCTS:
        return [replace(stage, kind=Kind.REDUCE, values=(stage.term,))]
    sides = [rows if value.detail == roles.left else columns for value in stage.values]
    return list(_on_matrices(stage, roles, operands, sides))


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


def _last_run(roles: Roles, address: Index, axes: Sequence[int]) -> list[int]:
    """The last of `axes`, after those that carry on from it in `address` as if they were one."""
    run = list(axes[-1:])
    for position in reversed(axes[:-1]):
        if address.stride(position) != (address.stride(run[0]) or ZERO) * roles.extents[run[0]]:
            break
        run.insert(0, position)
    return run


def _is_matrix(roles: Roles, address: Index, *runs: list[int]) -> bool:
    """Whether `address` steps evenly along both runs, by one element along either."""
    if address.quotients or any(_last_run(roles, address, run) != run for run in runs):
        return False
    steps = [address.stride(run[-1]) or ZERO for run in runs]
    return 1 in steps and all(step.nonnegative and step != 0 for step in steps)


def _on_matrices(
    stage: Stage, roles: Roles, operands: Sequence[Scalar], sides: Sequence[list[int]]
) -> Iterator[Stage]:
    dtypes = set(map(stored_as, operands))
    dtype = dtypes.pop() if len(dtypes) == 1 else stage.result.dtype
    depth, values = sorted(roles.depth), list(operands)

    def is_ready(n: int, depth: list[int]) -> bool:
        access = values[n].detail
        plain = is_plain(values[n]) and access.tensor.dtype is dtype
        return plain and _is_matrix(roles, access.address, sides[n], depth)

    for n, value in enumerate(values):
        if value.op == "read" and is_ready(n, order := slowest_first(depth, value.detail)):
            depth = order
    for n, value in enumerate(values):
        if not is_ready(n, depth):
            matrix, values[n] = _laid_out(stage, value, dtype, sides[n], depth)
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
    along_depth = depth[-1] in source[:1] and across[-1] not in source[:1]
    matrix = [*across, *depth] if along_depth else [*depth, *across]
    positions = [*sorted(_axes(value) - {*matrix}), *matrix]
    strides = dense_strides([stage.extents[position] for position in positions])
    return stored(stage, value, dtype, positions, strides)
