"""The forms in which a contraction takes levels that are stored in bytes, or two to a byte."""

from __future__ import annotations

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index
from npucc.dialects.scalar import Scalar, is_plain
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Access, Tensor
from npucc.dialects.tile import TileOp

NIBBLE = 15
"""The mask of four bits."""

SHORT = 64
"""The greatest magnitude of which two products with unsigned bytes fit 16 bits."""


def stored_operand(factor: Scalar, is_scaled: bool) -> Access | None:
    """The read that a factor of a contraction comes from, if registers can do all the rest.

    With scales, that is taking a nibble, and other integers may be bounded. A float may be any
    function of a byte and of smaller tensors, such as its zero point and its scale.
    """
    if is_plain(factor):
        return factor.detail
    if is_scaled:
        return nibble[0] if (nibble := nibble_of(factor)) else None
    if not factor.dtype.is_float:
        return short_of(factor)
    nodes = scalar.walk(factor)
    reads = [node for node in nodes if node.op == "read"]
    if not reads or not all(map(is_plain, reads)) or any(node.op == "check" for node in nodes):
        return None
    main = max((x.detail for x in reads), key=lambda x: (len(x.axes), x.tensor.volume.hint))
    return main if _is_byte(main) and scalar.axes_used(nodes) <= main.axes else None


def unpacks(stage: Stage, levels: Tensor) -> bool:
    """Whether the stage is a contraction that makes one of its factors from these levels."""
    factors = stage.values[:2] if stage.kind is Kind.CONTRACT else ()
    reads = (stored_operand(x, stage.is_scaled) for x in factors if not is_plain(x))
    return any(access and access.tensor is levels for access in reads)


def nibble_of(value: Scalar) -> tuple[Access, Index] | None:
    """The byte and the shift in `byte >> shift & 15`, where that is 0 or 4."""
    if value.op != "and" or value.args[1] is not scalar.const(NIBBLE, value.dtype):
        return None
    byte, shift = value.args[0], ZERO
    if byte.op == "shr" and byte.args[1].op in ("index", "const"):
        byte, shift = byte.args[0], Index.of(byte.args[1].detail)
    is_nibble = is_plain(byte) and _is_byte(byte.detail) and shift % 4 == 0 and shift // 8 == 0
    return (byte.detail, shift) if is_nibble else None


def short_of(value: Scalar) -> Access | None:
    """The signed byte that `value` promises to be within `SHORT`."""
    if value.op != "bounded" or value.detail > SHORT or not is_plain(byte := value.args[0]):
        return None
    return byte.detail if byte.detail.tensor.dtype is DType.I8 else None


def nibbles_in(value: Scalar) -> list[Scalar]:
    return [node for node in scalar.walk(value) if nibble_of(node)]


def is_group(op: Stage | TileOp, position: int) -> bool:
    """Whether this is the last axis of a contraction with scales, and runs through one group."""
    *_, start, scale = op.values
    later = scalar.substitute(start, {position: op.axes[-1] + 1})
    is_even = position not in scalar.axes_used(scalar.walk(scale))
    return op.axes[-1].as_axis == position and is_even and later is scalar.const(0, start.dtype)


def _is_byte(access: Access) -> bool:
    return access.tensor.dtype.is_integer and access.tensor.dtype.bytes == 1
