"""Sees a contraction as a matrix product: which axes are its rows, its columns and its depth."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from npucc.dialects import scalar
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import ZERO, Index, axis
from npucc.dialects.scalar import is_plain
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, dense_strides
from npucc.dialects.tile import TileOp
from npucc.passes.analysis.locality import walk_of

Op = TypeVar("Op", Stage, TileOp)


@dataclass(frozen=True)
class Roles:
    """Each list of axes is slowest first, and has none of one element."""

    left: Access
    right: Access
    """The operand that has the columns, along the last of which the result is contiguous."""
    extents: dict[int, Index]
    batch: list[int]
    """The parallel axes that both operands use."""
    rows: list[int]
    """The parallel axes that `right` does not use."""
    columns: list[int]
    """The parallel axes that only `right` uses."""
    depth: list[int]

    @property
    def vector(self) -> int:
        """The column axis along which the result is contiguous."""
        return self.columns[-1]

    @property
    def inner(self) -> int:
        """The axis of the depth along which a unit takes `k` elements at a time."""
        return slowest_first(sorted(self.depth), self.left)[-1]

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
    plain = op.kind is Kind.CONTRACT and all(map(is_plain, op.values))
    return [value.detail for value in op.values] if plain else None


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
    left, right = sorted(operands, key=lambda access: parallel[-1] in access.axes)
    if parallel[-1] not in right.axes - left.axes:
        return None
    return Roles(
        left,
        right,
        extents,
        batch=[n for n in parallel if n in right.axes & left.axes],
        rows=[n for n in parallel if n not in right.axes],
        columns=[n for n in parallel if n in right.axes - left.axes],
        depth=slowest_first(depth, right),
    )


def slowest_first(positions: Iterable[int], access: Access) -> list[int]:
    """The axes in the order in which `access` holds them, after those that it does not use."""
    walked = walk_of(access.address).axes
    return sorted(positions, key=lambda n: -walked.index(n) if n in walked else -len(walked))


def with_operand(op: Op, old: Access, new: Access) -> Op:
    values = (scalar.load(new) if value.detail == old else value for value in op.values)
    return replace(op, values=tuple(values))


def unit_of(op: Stage | TileOp, target: Target) -> MatrixUnit | None:
    """The matrix unit for a contraction of plain operands, if the target has one."""
    return target.unit([access.tensor.dtype for access in op.reads], op.result.dtype)


def product_of(op: Stage | TileOp, target: Target) -> tuple[Roles, MatrixUnit] | None:
    """The roles and the unit of a contraction that one of the target's units computes."""
    if (roles := roles_of(op)) is None or not roles.is_rectangular(op.where):
        return None
    unit = unit_of(op, target)
    return (
        None if unit is None or (unit.panels and unit.k > 1 and not roles.depth) else (roles, unit)
    )


def panel_axes(roles: Roles, unit: MatrixUnit, width: int) -> dict[int, int]:
    """The axes that a panel's last dims hold runs of, with their lengths."""
    return {roles.vector: width} | ({roles.inner: unit.k} if unit.k > 1 else {})


def packed_width(roles: Roles, unit: MatrixUnit) -> int | None:
    """The width of the panels that the right operand lies in, if it does."""
    tensor, indices, split = roles.right.tensor, roles.right.indices, -1 - (unit.k > 1)
    width = tensor.shape[split].constant if tensor.rank >= -split else None
    if not width or width != unit.width(width):
        return None
    runs = panel_axes(roles, unit, width)
    firsts = {position: roles.axis(position) // run * run for position, run in runs.items()}
    shape = tuple(map(Index.of, runs.values()))
    is_packed = (
        all(index.substitute(firsts) == index for index in indices[:split])
        and indices[split:] == tuple(roles.axis(position) % run for position, run in runs.items())
        and (tensor.shape[split:], tensor.layout[split:]) == (shape, dense_strides(shape))
    )
    return width if is_packed else None
