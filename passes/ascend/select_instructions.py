"""The `select-instructions` pass."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from npucc.dialects import arithmetic, scalar
from npucc.dialects.attributes import element_type
from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar, select
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.tile import Statement, TileKernel, TileOp, replace_ops
from npucc.passes.ascend.bytes_as_floats import is_rounded_to_bytes
from npucc.passes.ascend.tile_ops import in_two_steps, is_on_cube, ragged_edges
from npucc.passes.base import TilePass


@dataclass(frozen=True)
class SelectInstructions(TilePass):
    """Rewrite the scalar ops that the vector unit lacks with those that it has.

        %c = arith.cmpi sle, %a, %b : i32

    becomes

        %m = arith.maxsi %a, %b : i32
        %c = arith.cmpi eq, %m, %b : i32
    """

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        return replace_ops(
            kernel.body, lambda op: [op] if is_on_cube(op) else map(_selected, _counting(op))
        )


def _counting(op: TileOp) -> list[TileOp]:
    """A count on one tile fits an i32, which keeps it on the vector unit."""
    term = op.values[0]
    counts = term.op == "cast" and term.args[0].dtype is DType.BOOL and term.dtype is DType.I64
    if op.kind is not Kind.REDUCE or op.combiner is not Combiner.SUM or op.resume or not counts:
        return [op]
    return list(in_two_steps(op, term.args[0].cast(DType.I32), lambda n: n.cast(DType.I64)))


def _selected(op: TileOp) -> TileOp:
    if op.kind is Kind.CONTRACT:
        op = replace(op, kind=Kind.REDUCE, values=(op.term,))
    if 0 in op.reduced:
        start = op.values[0] if op.kind is Kind.SCATTER else op.combiner.identity(op.result.dtype)
        where = ragged_edges(op)
        op = replace(op, kind=Kind.MAP, values=(start,), reduced=(), where=where, along=())
    wraps = op.result.dtype.is_integer and not is_rounded_to_bytes(op.values[0], op.result.dtype)
    if op.kind is Kind.MAP and wraps:
        op = op.map_values(lambda value: value.narrow(op.result.dtype))
    return op.map_values(lambda value: scalar.rewrite(value, _native))


def _native(node: Scalar) -> Scalar:
    if not node.args or node.op in ("read", "check"):
        return node
    source = node.args[-1].dtype
    rule = _on_bools if source is DType.BOOL else _on_floats if source.is_float else _on_integers
    match node.op, node.args:
        case "ne", [a, b]:
            return ~_native(a.eq(b))
        case "neg", [a]:
            return a * -1
        case "fma", [a, b, c]:
            return a * b + c
        case "xor", [a, b] if not _is_ones(b):
            return (a | b) & ~(a & b)
    return rule(node)


def _is_ones(node: Scalar) -> bool:
    return node is scalar.const(-1, node.dtype)


def _is_small(node: Scalar) -> bool:
    """Whether it is a constant to which no other integer rounds in f32."""
    return node.op == "const" and abs(node.detail) < 2**24


def _on_floats(node: Scalar) -> Scalar:
    match node.op, node.args:
        case "sub", [a, b] if a.op == "const":
            return b * -1 + a
        case "narrow", [a] if a.op == "const" and node.detail in (DType.F16, DType.BF16):
            rounded = arithmetic.constant(a.detail, element_type(node.detail))
            return scalar.const(rounded.value, node.dtype)
        case "div", [a, b] if b.op == "const" and abs(math.frexp(b.detail)[0]) == 0.5:
            return a * (1 / b.detail) if 2**-126 <= abs(b.detail) <= 2**126 else node
    return node


def _on_bools(node: Scalar) -> Scalar:
    match node.op, node.args:
        case "eq", [a, b]:
            return (a & b) | ~(a | b)
        case "lt", [a, b]:
            return ~a & b
        case "le", [a, b]:
            return ~a | b
        case "select", [condition, a, b]:
            return (condition & a) | (~condition & b)
        case "cast", [a]:
            return select(a, scalar.const(1, node.dtype), 0)
    return node


def _on_integers(node: Scalar) -> Scalar:
    match node.op, node.args:
        case "abs", [a]:
            return scalar.apply("max", a, a * -1)
        case "lt" | "le", [a, b] if _is_small(a) or _is_small(b):
            return scalar.apply(node.op, a.cast(DType.F32), b.cast(DType.F32))
        case "eq", [a, b] if a.dtype is DType.I64 and (_is_small(a) or _is_small(b)):
            return a.cast(DType.F32).eq(b.cast(DType.F32))
        case "lt", [a, b]:
            return ~_on_integers(b <= a)
        case "le", [a, b]:
            return _on_integers(scalar.apply("max", a, b).eq(b))
        case "eq", [a, b] if a.dtype is DType.I64:
            return (a - b).cast(DType.F32).eq(0)
        case "div" | "rem", [a, b]:
            divisor = b if b.op == "const" else select(_on_integers(b.eq(0)), 1, b)
            if node.op == "rem":
                return scalar.apply("rem", a, divisor)
            return (a.cast(DType.I64) / divisor.cast(DType.I64)).cast(node.dtype)
        case "narrow", [a] if node.detail.is_unsigned:
            return a & node.detail.highest
        case "narrow", [a]:
            spare = a.dtype.bits - node.detail.bits
            return a << spare >> spare
    return node
