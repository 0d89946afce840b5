"""What a matrix unit can do to its sums by itself, on their way out."""

from __future__ import annotations

from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.scalar import Scalar, is_plain
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Access
from npucc.dialects.tile import TileOp
from npucc.passes.analysis.roles import Roles


@dataclass(frozen=True)
class Finish:
    """The sums start from `bias`, and are rounded as they are stored."""

    bias: Access | None
    relu: bool


def finish_of(op: Stage | TileOp, sums: Access, roles: Roles, unit: MatrixUnit) -> Finish | None:
    """How the unit computes `op`, a map on the product's own axes that reads it at `sums`."""
    finish = finish_if_upright(op, sums, roles, unit)
    return finish if finish and (finish.bias is None or is_upright(roles)) else None


def finish_if_upright(
    op: Stage | TileOp, sums: Access, roles: Roles, unit: MatrixUnit
) -> Finish | None:
    """The same, if the operands can still be laid out to suit."""
    dtype, address = op.result.dtype, op.write.address
    in_rows = address.stride(roles.vector) == 1 and not address.quotients
    if op.kind is not Kind.MAP or dtype not in unit.stores or not in_rows:
        return None

    def unrounded(value: Scalar) -> Scalar:
        return value.args[0] if value.op == "narrow" and value.detail is dtype else value

    value = unrounded(op.term)
    relu = unit.relu and value.op == "max" and value.args[1] is scalar.const(0, value.dtype)
    value = unrounded(value.args[0]) if relu else value
    if value is scalar.load(sums):
        return Finish(None, relu)
    if value.op != "add" or value.args[0] is not scalar.load(sums) or not is_plain(value.args[1]):
        return None
    bias = value.args[1].detail
    own = bias.axes & roles.extents.keys()
    by_column = own == {*roles.columns} == {roles.vector} and bias.address.stride(roles.vector) == 1
    takes = unit.bias_columns and bias.tensor.dtype in unit.biases
    return Finish(bias, relu) if takes and by_column else None


def is_upright(roles: Roles) -> bool:
    """Whether neither operand is the transpose of the matrix that is multiplied."""
    left, right = roles.left.address, roles.right.address
    return bool(roles.depth) and left.stride(roles.depth[-1]) == right.stride(roles.vector) == 1
