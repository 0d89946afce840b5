"""Emits one instruction of a matrix unit: the real one if the chip has it, or what it means."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from npucc.dialects import scalar
from npucc.dialects.dot_products import DOT_PRODUCTS
from npucc.dialects.dtypes import DType
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import Index, axis
from npucc.dialects.scalar import Scalar
from npucc.dialects.targets import TARGETS, Target
from npucc.dialects.tensor import Access
from npucc.passes.analysis.unpacking import NIBBLE, nibble_of, short_of
from npucc.passes.cpu import elements
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import BodyEmitter, given
from npucc.passes.cpu.indices import LANE, at_lane
from npucc.passes.cpu.memory import flat_access

OTHER_SIGN = {DType.I8: DType.U8, DType.U8: DType.I8}


def feature_for(unit: MatrixUnit, target: Target) -> str | None:
    """The feature that a dot product's instruction needs; None if plain code stands in for it."""
    row, size = DOT_PRODUCTS.get(unit.name), target.core.vector_bytes
    if row is None or target.plain_units or size not in row.intrinsics:
        return None
    widest = next(each for each in TARGETS.values() if each.chip == target.chip).core.vector_bytes
    return row.features.get(target.chip) if size <= widest else None


def adds_integers_apart(unit: MatrixUnit) -> bool:
    """If so, LLVM would reorder the additions of unrolled steps, and run out of registers."""
    row = DOT_PRODUCTS.get(unit.name)
    return unit.sums.is_integer and not (row and (row.accumulates or row.nibbles))


@dataclass(frozen=True)
class MultiplyAdd:
    """A unit that takes one element of the depth at a time, in the type of its sums."""

    evaluator: BodyEmitter

    def left(self, factor: Scalar, present: Sequence[Index]) -> Value:
        """What all the lanes of a row share."""
        return self.evaluator.value(factor)

    def right(self, factor: Scalar, present: Sequence[Index]) -> Value:
        """A vector of columns, which `factor` runs through with `LANE`."""
        return self.evaluator.value(factor)

    def add(self, sums: Value, left: Value, right: Value) -> Value:
        return self.evaluator.value(scalar.apply("fma", given(left), given(right), given(sums)))


@dataclass(frozen=True)
class GroupedMultiplyAdd:
    """A unit that takes a group of `k` elements of the depth in each lane.

    `LANE` runs through the group in the left operand, and in `present`, which is negative for the
    elements that a ragged group lacks. Both operands are zero there, since either may hold a NaN.
    """

    evaluator: BodyEmitter
    unit: MatrixUnit
    is_right_unsigned: bool

    def left(self, factor: Scalar, present: Sequence[Index]) -> Value:
        builder, k, (access, shift) = self.evaluator.builder, self.unit.k, _stored(factor)
        tensor, address = access.tensor, access.address
        if not present and address.stride(LANE) == 1 and tensor.dtype.bytes * k == DType.I32.bytes:
            pointer = self.evaluator.memory.pointer(tensor, at_lane(address, 0))
            word = builder.load("llvm.load", DType.I32, 0, pointer)
        else:
            group = self._load(Access(tensor, access.indices, tuple(present)), k)
            word = builder.extract(self._as_words(builder.broadcast(group, k)), 0)
            word = self._masked(word, present)
        return builder.broadcast(self._unpacked(word, shift), self.evaluator.lanes)

    def right(self, factor: Scalar, present: Sequence[Index]) -> Value:
        count, (access, shift) = self.evaluator.lanes * self.unit.k, _stored(factor)
        first = at_lane(access.address, 0)
        groups = self._load(flat_access(access.tensor, first + axis(LANE, count)), count)
        return self._unpacked(self._masked(self._as_words(groups), present), shift)

    def add(self, sums: Value, left: Value, right: Value) -> Value:
        first, second = (right, left) if self.is_right_unsigned else (left, right)
        return (self._native if self._is_native else self._plain)(sums, first, second)

    def begin(self, start: Value) -> Value:
        """The sums of a group, before its first products."""
        builder, lanes = self.evaluator.builder, self.evaluator.lanes
        if self._sums_halves:
            return builder.constant((0,) * 2 * lanes, DType.I16)
        return builder.broadcast(start, lanes)

    def end(self, sums: Value, start: Value) -> Value:
        """The sums of a whole group, in 32 bits."""
        if not self._sums_halves:
            return sums
        return self.evaluator.builder.elementwise("arith.addi", self._widened(sums), start)

    def _widened(self, halves: Value) -> Value:
        ones = self.evaluator.builder.constant((1,) * halves.lanes, DType.I16)
        return self._call("pmaddwd", self.unit.sums, self.evaluator.lanes, [halves, ones])

    @property
    def _is_native(self) -> bool:
        return feature_for(self.unit, self.evaluator.target) is not None

    @property
    def _sums_halves(self) -> bool:
        return self.unit.nibbles and self._is_native

    def _unpacked(self, words: Value, shift: Index | None) -> Value:
        """The same nibble of each element."""
        if shift is None:
            return words
        bits = self.unit.operands.bits
        mask = sum(NIBBLE << bits * member for member in range(self.unit.k))
        return self.evaluator.value(given(words) >> scalar.index_value(shift, DType.I32) & mask)

    def _load(self, access: Access, count: int) -> Value:
        """The bits of `count` elements, each as wide as the unit's."""
        raw = self.evaluator.memory.load_bits(access, (), count)
        wanted = elements.in_memory(self.unit.operands)
        if raw.dtype is wanted:
            return raw
        name = "arith.extui" if access.tensor.dtype.is_unsigned else "arith.extsi"
        return self.evaluator.builder.elementwise(name, raw, dtype=wanted)

    def _as_words(self, groups: Value) -> Value:
        lanes = groups.lanes // self.unit.k
        return self.evaluator.builder.pure("vector.bitcast", DType.I32, lanes, [groups])

    def _masked(self, words: Value, present: Sequence[Index]) -> Value:
        if not present:
            return words
        builder, dtype = self.evaluator.builder, elements.in_memory(self.unit.operands)
        kept = builder.broadcast(self.evaluator.indices.holds(present), self.unit.k)
        mask = self._as_words(builder.elementwise("arith.extsi", kept, dtype=dtype))
        return builder.elementwise("arith.andi", words, builder.extract(mask, 0))

    def _native(self, sums: Value, *words: Value) -> Value:
        builder, unit, row = self.evaluator.builder, self.unit, DOT_PRODUCTS[self.unit.name]
        operands = [sums] * row.accumulates + [
            builder.pure("vector.bitcast", unit.operands, each.lanes * unit.k, [each])
            for each in words
        ]
        if row.short:
            result = self._widened(self._call(unit.name, DType.I16, 2 * sums.lanes, operands))
        else:
            result = self._call(unit.name, sums.dtype, sums.lanes, operands)
        return result if row.accumulates else builder.elementwise("arith.addi", sums, result)

    def _call(self, row: str, dtype: DType | None, lanes: int, operands: list[Value]) -> Value:
        name = DOT_PRODUCTS[row].intrinsics[self.evaluator.target.core.vector_bytes]
        attributes = {
            "intrin": ir.StringAttr.get(f"llvm.{name}"),
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
            "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        }
        return self.evaluator.builder.pure(
            "llvm.call_intrinsic", dtype, lanes, operands, attributes
        )

    def _plain(self, sums: Value, first: Value, second: Value) -> Value:
        dtype, total = self.unit.operands, given(sums)

        def member(words: Value, number: int, is_unsigned: bool) -> Scalar:
            bits = given(words).bitcast(DType.I32)
            on_top, rest = bits << (32 - dtype.bits * (number + 1)), 32 - dtype.bits
            if dtype.is_float:
                return (on_top & -(2**rest)).bitcast(self.unit.sums)
            return (on_top >> rest) & (2**dtype.bits - 1 if is_unsigned else -1)

        for number in range(self.unit.k):
            factors = member(first, number, self.unit.mixed_signs), member(second, number, False)
            total = scalar.apply("fma", *factors, total)
        return self.evaluator.value(total)


def _stored(factor: Scalar) -> tuple[Access, Index | None]:
    """The read of an operand, and the shift that brings its nibble down if it is one."""
    return nibble_of(factor) or (short_of(factor) or factor.detail, None)
