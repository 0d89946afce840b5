"""Sees a contraction as a matrix product: which axes are its rows, its columns and its depth."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import ZERO, Index, axis
from npucc.dialects.scalar import Scalar, is_plain
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, dense_strides
from npucc.dialects.tile import TileOp
from npucc.passes.analysis.locality import walk_of
from npucc.passes.analysis.unpacking import is_group, nibble_of, short_of, stored_operand

Op = TypeVar("Op", Stage, TileOp)


@dataclass(frozen=True)
class Roles:
    """Each list of axes is slowest first, and has none of one element."""

    left: Access
    right: Access
    """The operand that has the columns, along the last of which the result is contiguous."""
    factors: tuple[Scalar, Scalar]
    """What is multiplied: those two reads, or what each is unpacked to."""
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
    return operands_of(op) if not op.is_scaled and all(map(is_plain, op.values)) else None


def operands_of(op: Stage | TileOp) -> list[Access] | None:
    """The two operands of a contraction, if each is a read or is unpacked from one."""
    if op.kind is not Kind.CONTRACT:
        return None
    first, second = (stored_operand(value, op.is_scaled) for value in op.values[:2])
    return [first, second] if first and second else None


def roles_of(op: Stage | TileOp) -> Roles | None:
    """None unless the result is contiguous along an axis that just one operand uses."""
    if (operands := operands_of(op)) is None:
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
        (op.values[left is not operands[0]], op.values[left is operands[0]]),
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
    return op.map_accesses(lambda access: new if access == old else access)


def with_value(op: Op, old: Scalar, new: Scalar) -> Op:
    return op.map_values(lambda value: scalar.rewrite(value, lambda x: new if x is old else x))


def unit_of(op: Stage | TileOp, target: Target) -> MatrixUnit | None:
    """The matrix unit that takes a contraction's operands as they are, if the target has one."""
    if (operands := operands_of(op)) is None:
        return None
    dtypes = [access.tensor.dtype for access in operands]
    if not op.is_scaled:
        short = any(map(short_of, op.values))
        unit = target.unit(dtypes, op.result.dtype, short=short)
        is_taken = unit and (unit.short if short else unit.unpacks or plain_operands(op))
        return unit if is_taken else None
    nibbles = any(nibble_of(v) and dtype.is_unsigned for v, dtype in zip(op.values, dtypes))
    unit, group = target.unit(dtypes, DType.I32, nibbles), op.reduced and op.reduced[-1].constant
    return unit.scaling(group) if unit and group and group <= unit.longest_group else None


def product_of(op: Stage | TileOp, target: Target) -> tuple[Roles, MatrixUnit] | None:
    """The roles and the unit of a contraction that one of the target's units computes."""
    if (roles := roles_of(op)) is None or not roles.is_rectangular(op.where):
        return None
    if op.is_scaled and not (roles.depth and is_group(op, roles.inner)):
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
