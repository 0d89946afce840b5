"""Sums a narrow matrix's rows against a vector with a dot product, where both run along the depth.

Such a product reuses nothing, so it is a plain sum and packing would not pay. Each lane takes one
group of the depth, straight from the operands.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import axis
from npucc.dialects.scalar import Scalar, is_plain
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access
from npucc.dialects.tile import TileOp
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import BodyEmitter
from npucc.passes.cpu.indices import LANE
from npucc.passes.cpu.products.instructions import OTHER_SIGN, GroupedMultiplyAdd
from npucc.passes.cpu.products.words import emit_alone, flat_view

_SIGN_BITS = 0x80808080


@dataclass(frozen=True)
class MatrixVector:
    op: TileOp
    """The sum, with one point for each group."""
    unit: MatrixUnit
    operands: tuple[Access, Access]
    """Each at the first element of a group."""
    flips: bool
    """Whether the unit takes the first only in the range of the other sign."""

    def emit(self, evaluator: BodyEmitter) -> None:
        k, sums = self.unit.k, self.unit.sums

        def words(access: Access) -> Scalar:
            view = flat_view(evaluator.memory, access.tensor, sums)
            return scalar.read(view, [access.address // k])

        first, second = self.operands
        if not self.flips:
            term = scalar.apply("dot", words(first), words(second))
        else:  # (a + c) b - c b
            term = scalar.apply("dot", words(first) ^ _SIGN_BITS, words(second))
            term -= scalar.apply("dot", _SIGN_BITS, words(second))
        instruction = GroupedMultiplyAdd(evaluator, self.unit, second.tensor.dtype.is_unsigned)
        emit_alone(replace(self.op, values=(term,)), _DotEvaluator(instruction))


class _DotEvaluator(BodyEmitter):
    """Knows one more op: `dot`, the sum of the products of two groups."""

    def __init__(self, instruction: GroupedMultiplyAdd) -> None:
        base, self.instruction = instruction.evaluator, instruction
        super().__init__(base.memory, base.status, base.messages, base.target)

    def _compute(self, node: Scalar, args: list[Value]) -> Value:
        if node.op != "dot":
            return super()._compute(node, args)
        builder = self.builder
        vectors = [builder.broadcast(value, self.lanes) for value in args]
        result = self.instruction.add(builder.constant((0,) * self.lanes, node.dtype), *vectors)
        return result if any(value.lanes for value in args) else builder.extract(result, 0)


def matrix_vector_of(op: TileOp, target: Target) -> MatrixVector | None:
    """None unless a unit takes the operands as they lie, in whole groups."""
    if op.kind is not Kind.REDUCE or op.combiner is not Combiner.SUM or op.term.op != "mul":
        return None
    if not all(map(is_plain, op.term.args)):
        return None
    matrix, vector = sorted((arg.detail for arg in op.term.args), key=lambda x: -len(x.axes))
    if matrix.axes == vector.axes or matrix.tensor.dtype.bits != vector.tensor.dtype.bits:
        return None
    for first, second, flips in (
        (matrix, vector, False),
        (matrix, vector, True),
        (vector, matrix, True),
    ):
        dtype = OTHER_SIGN.get(first.tensor.dtype) if flips else first.tensor.dtype
        unit = dtype and target.unit([dtype, second.tensor.dtype], op.result.dtype)
        if unit and unit.k > 1 and unit.operands.bits == second.tensor.dtype.bits:
            return _in_groups(MatrixVector(op, unit, (first, second), flips))
    return None


def _in_groups(found: MatrixVector) -> MatrixVector | None:
    """`found`, with an axis of its depth counting groups."""
    op, k = found.op, found.unit.k
    extents = dict(enumerate(op.reduced, op.depth + len(op.parallel)))
    along = (n for n in extents if all(x.address.stride(n) == 1 for x in found.operands))
    if (inner := next(along, None)) is None or extents[inner] % k != 0:
        return None
    extents[inner] //= k
    start = axis(inner, extents[inner]) * k
    first, second = (x.map_indices(lambda i: i.substitute({inner: start})) for x in found.operands)
    anywhere = {inner: start + axis(LANE, k)}
    where = tuple(c.substitute(anywhere) // k if inner in c.axes else c for c in op.where)
    if first.address % k != 0 or second.address % k != 0 or any(LANE in c.axes for c in where):
        return None
    grouped = replace(op, reduced=tuple(extents.values()), where=where)
    return replace(found, op=grouped, operands=(first, second))
