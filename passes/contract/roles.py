"""Sees a contraction as a matrix product: which axes are its rows, its columns and its depth."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index, axis
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access
from npucc.dialects.tile import TileOp
from npucc.passes.analysis.locality import walk_of

BLOCK_ROWS = 6
"""Rows in a register block. They fill three quarters of the registers with accumulators."""

Op = TypeVar("Op", Stage, TileOp)


@dataclass(frozen=True)
class Roles:
    """Each list of axes is slowest first, and has none of one element."""

    broadcast: Access
    """The operand that is read one element at a time."""
    streamed: Access
    """The operand that is read a vector at a time."""
    extents: dict[int, Index]
    batch: list[int]
    """The parallel axes that both operands use."""
    rows: list[int]
    """The parallel axes that `streamed` does not use."""
    columns: list[int]
    """The parallel axes that only `streamed` uses."""
    depth: list[int]

    @property
    def vector(self) -> int:
        """The column axis along which the result is contiguous."""
        return self.columns[-1]

    def axis(self, position: int) -> Index:
        return axis(position, self.extents[position])

    def is_rectangular(self, where: Iterable[Index]) -> bool:
        """Whether every row and column of a batch sums over the same ranges of the depth."""
        sides = {*self.rows, *self.columns}
        return all(
            condition.axes.isdisjoint(sides) and (condition.stride(position) or ZERO).constant
            for condition in where
            for position in condition.axes.intersection(self.depth)
        )


def plain_operands(op: Stage | TileOp) -> list[Access] | None:
    """The two operands of a contraction, if both are nothing more than reads."""
    plain = all(v.op == "read" and not v.args and not v.detail.guards for v in op.values)
    return [value.detail for value in op.values] if op.kind is Kind.CONTRACT and plain else None


def roles_of(op: Stage | TileOp) -> Roles | None:
    """None unless the result is contiguous along an axis that just one operand uses."""
    if (operands := plain_operands(op)) is None:
        return None
    first = op.depth if isinstance(op, TileOp) else 0
    extents = {n: extent for n, extent in enumerate(op.extents, first) if extent != 1}
    depth = [n for n in extents if n >= first + len(op.extents) - len(op.reduced)]
    parallel = slowest_first([n for n in extents if n not in depth], op.write)
    if not parallel or op.write.address.stride(parallel[-1]) != 1:
        return None
    broadcast, streamed = sorted(operands, key=lambda access: parallel[-1] in access.axes)
    if parallel[-1] not in streamed.axes - broadcast.axes:
        return None
    return Roles(
        broadcast,
        streamed,
        extents,
        batch=[n for n in parallel if n in streamed.axes & broadcast.axes],
        rows=[n for n in parallel if n not in streamed.axes],
        columns=[n for n in parallel if n in streamed.axes - broadcast.axes],
        depth=slowest_first(depth, streamed),
    )


def matrix_roles(op: Stage | TileOp) -> Roles | None:
    """The roles of a contraction that a microkernel can compute, once it is packed."""
    roles = roles_of(op)
    return roles if roles is not None and roles.is_rectangular(op.where) else None


def slowest_first(positions: Iterable[int], access: Access) -> list[int]:
    """The axes in the order in which `access` holds them, after those that it does not use."""
    walked = walk_of(access.address).axes
    return sorted(positions, key=lambda n: -walked.index(n) if n in walked else -len(walked))


def with_operand(op: Op, old: Access, new: Access) -> Op:
    values = (scalar.load(new) if value.detail == old else value for value in op.values)
    return replace(op, values=tuple(values))


def lanes_of(target: Target) -> int:
    return target.vector_bytes // 4


def panel_width(columns: Index, dtype: DType, target: Target) -> int:
    """The columns in a register block: an eighth of the registers, or the vectors there are."""
    lanes = lanes_of(target)
    widest = max(1, target.registers // 8 * 4 // dtype.bytes)
    return lanes * min(widest, max(1, -(-(columns.constant or widest * lanes) // lanes)))


def packed_width(roles: Roles, target: Target) -> int | None:
    """The width of the panels that the streamed operand lies in, if it does."""
    tensor, column = roles.streamed.tensor, roles.axis(roles.vector)
    *outer, inner = roles.streamed.indices
    width = tensor.shape[-1].constant
    if not width or width != panel_width(tensor.shape[-1], tensor.dtype.compute, target):
        return None
    first_of_panel = {roles.vector: column // width * width}
    whole = all(index.substitute(first_of_panel) == index for index in outer)
    return width if whole and inner == column % width and tensor.layout[-1] == 1 else None
