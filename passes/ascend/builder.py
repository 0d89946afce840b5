"""Builds a function of the `ascend` dialect: its loops, its scalar arithmetic and its views."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from torch_mlir import ir
from torch_mlir.dialects.arith import CmpIPredicate

from npucc.dialects import arithmetic
from npucc.dialects.ascend.chip import MemorySpace
from npucc.dialects.attributes import integer
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Axis, Quotient, Size
from npucc.dialects.index_walk import IndexWalk
from npucc.dialects.tensor import Tensor

Number: TypeAlias = int | ir.Value
"""An index that is known now, or one that the scalar unit computes."""

T = TypeVar("T")

STORED_AS = {
    DType.BOOL: "ui8",  # every byte but 0 is true
    DType.U8: "ui8",
    DType.I8: "i8",
    DType.U16: "i16",
    DType.I16: "i16",
    DType.U32: "i32",
    DType.I32: "i32",
    DType.U64: "i64",
    DType.I64: "i64",
    DType.F16: "f16",
    DType.BF16: "bf16",
    DType.F32: "f32",
}

# A memref of static size is passed as a bare pointer, so a dynamic one declares a bound.
_ANY_LENGTH = 2**40

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "floordivsi": operator.floordiv,
    "minsi": min,
    "maxsi": max,
}
_NEUTRAL = {"addi": 0, "subi": 0, "muli": 1, "floordivsi": 1}


@dataclass(frozen=True, eq=False)
class ChipBuffer:
    memref: ir.Value
    element: str
    length: int
    space: MemorySpace = MemorySpace.UNIFIED
    base: Number = 0
    """Where views count from: in a workspace, the start of the block's own part."""


@dataclass
class _Scope:
    """A block that is being filled. `known` holds what it has computed already."""

    terminator: ir.Operation
    known: dict[Hashable, Any] = field(default_factory=dict)


def memref_type(
    shape: Sequence[int], element: str, space: MemorySpace, layout: ir.Attribute | None = None
) -> ir.Type:
    return ir.MemRefType.get(list(shape), ir.Type.parse(element), layout, ir.StringAttr.get(space))


class Builder(IndexWalk[Number]):
    """Arguments are added as they are asked for, and sizes only if they are used."""

    def __init__(self, module: ir.Module, name: str) -> None:
        self.function = ir.Operation.create(
            "func.func",
            attributes={"sym_name": ir.StringAttr.get(name)},
            regions=1,
            ip=ir.InsertionPoint(module.body),
        )
        self._entry = ir.Block.create_at_start(self.function.regions[0], [])
        end = ir.Operation.create("func.return", ip=ir.InsertionPoint(self._entry))
        self._scopes = [_Scope(end)]
        self._sizes: dict[int, ir.Value] = {}
        self.axes: dict[int, Number] = {}
        self.tile_nesting = 0
        """How many loops are around one tile."""

    def finish(self, core_type: str, cores: int, messages: Sequence[str] = ()) -> None:
        signature = ir.FunctionType.get([argument.type for argument in self._entry.arguments], [])
        attributes = self.function.attributes
        attributes["function_type"] = ir.TypeAttr.get(signature)
        attributes["ascend.core_type"] = ir.StringAttr.get(core_type)
        attributes["ascend.cores"] = integer(cores)
        attributes["ascend.size_arguments"] = ir.ArrayAttr.get(list(map(integer, self._sizes)))
        attributes["ascend.messages"] = ir.ArrayAttr.get(list(map(ir.StringAttr.get, messages)))

    def argument(self, tensor: Tensor) -> ChipBuffer:
        length = 0 if tensor.volume == 0 else tensor.span.constant or _ANY_LENGTH
        element = STORED_AS[tensor.dtype]
        value = self.add_argument(memref_type([length], element, MemorySpace.GLOBAL))
        return ChipBuffer(value, element, length, MemorySpace.GLOBAL)

    def add_argument(self, type_: ir.Type) -> ir.Value:
        return self._entry.add_argument(type_, ir.Location.current)

    def size_argument(self, number: int) -> ir.Value:
        if number not in self._sizes:
            self._sizes[number] = self.add_argument(ir.IntegerType.get_signless(64))
        return self._sizes[number]

    def adopt(self, op: ir.OpView) -> None:
        """Move an op here from elsewhere."""
        op.move_before(self._scopes[-1].terminator)

    def emit(
        self, name: str, *operands: Number, result: ir.Type | None = None, **attributes: Any
    ) -> ir.Value:
        """Add an op. Ints become index constants among its operands, and attributes elsewhere."""
        op = self._create(name, operands, [result] if result else [], attributes)
        return op.result if result else op

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The result of `compute`, which runs unless a block around this one has run it."""
        for scope in self._scopes:
            if key in scope.known:
                return scope.known[key]
        value = self._scopes[-1].known[key] = compute()
        return value

    @contextmanager
    def outside_loops(self, keep: int = 0) -> Iterator[None]:
        """Add ops before every open loop and branch but the outermost `keep`."""
        scopes = self._scopes
        if len(scopes) > keep + 1:
            self._scopes = [*scopes[:keep], _Scope(scopes[keep + 1].terminator.parent)]
            self._scopes[-1].known = scopes[keep].known
        yield
        self._scopes = scopes

    def constant(self, value: float, element: str = "index") -> ir.Value:
        def create() -> ir.Value:
            type_ = ir.Type.parse(element)
            attribute = arithmetic.constant(value, type_)
            return self.emit("arith.constant", result=type_, value=attribute)

        with self.outside_loops():
            return self.remember((repr(value), element), create)

    def arith(self, name: str, lhs: Number, rhs: Number) -> Number:
        if isinstance(lhs, int) and isinstance(rhs, int):
            return _FOLDS[name](lhs, rhs)
        if isinstance(lhs, int) and name in ("addi", "muli"):
            lhs, rhs = rhs, lhs
        if isinstance(rhs, int) and rhs == _NEUTRAL.get(name):
            return lhs
        return self.remember(
            (name, lhs, rhs),
            lambda: self.emit(f"arith.{name}", lhs, rhs, result=ir.IndexType.get()),
        )

    def fold(self, name: str, numbers: Sequence[Number]) -> Number:
        return functools.reduce(functools.partial(self.arith, name), numbers)

    def axis(self, atom: Axis) -> Number:
        return self.axes[atom.position]

    def size(self, atom: Size) -> Number:
        with self.outside_loops():
            argument = self.size_argument(atom.number)
            return self.remember(argument, lambda: self.to_index(argument))

    def quotient(self, atom: Quotient) -> Number:
        divisor = self.arith("maxsi", self.index(atom.divisor), 1)
        return self.arith("floordivsi", self.index(atom.dividend), divisor)

    def product(self, factors: list[Number], scale: int) -> Number:
        return self.fold("muli", [*factors, scale])

    def sum(self, terms: list[Number], offset: int) -> Number:
        return self.fold("addi", [*terms, offset])

    def at_most(self, lhs: Number, rhs: Number) -> ir.Value:
        predicate, bit = int(CmpIPredicate.sle), ir.IntegerType.get_signless(1)
        return self.emit("arith.cmpi", lhs, rhs, result=bit, predicate=predicate)

    def to_index(self, value: ir.Value) -> ir.Value:
        return self.emit("arith.index_cast", value, result=ir.IndexType.get())

    def core(self) -> ir.Value:
        def create() -> ir.Value:
            number = self.emit("ascend.core_id", result=ir.IntegerType.get_signless(64))
            return self.to_index(number)

        with self.outside_loops():
            return self.remember("core", create)

    @contextmanager
    def loop(self, start: Number, end: Number, step: Number = 1) -> Iterator[ir.Value]:
        op = self._create("scf.for", (start, end, step), [], {}, regions=1)
        with self._inside(op, [ir.IndexType.get()]) as block:
            yield block.arguments[0]

    @contextmanager
    def each_half(self) -> Iterator[ir.Value]:
        """Add ops that both vector cores of a block run, and yield which of them does."""
        op = self._create("ascend.each_half", (), [], {}, regions=1)
        with self._inside(op, [ir.IndexType.get()]) as block:
            end = self._scopes[-1].terminator
            yield block.arguments[0]
        end.erase()  # the region has no terminator

    @contextmanager
    def when(self, margins: Sequence[Number], unlikely: bool = False) -> Iterator[None]:
        """Add ops that run only if none of `margins` is negative."""
        unknown = [margin for margin in margins if not isinstance(margin, int) or margin < 0]
        if not unknown:
            yield
            return
        condition = self.at_most(0, self.fold("minsi", unknown))
        marks = {"unlikely": ir.UnitAttr.get()} if unlikely else {}
        with self._inside(self._create("scf.if", (condition,), [], marks, regions=2), []):
            yield

    def alloc(
        self, element: str, *shape: int, space: MemorySpace = MemorySpace.UNIFIED
    ) -> ChipBuffer:
        segments = ir.DenseI32ArrayAttr.get([0, 0])
        type_ = memref_type(shape, element, space)
        value = self.emit("memref.alloc", result=type_, operandSegmentSizes=segments)
        return ChipBuffer(value, element, math.prod(shape), space)

    def view(
        self,
        buffer: ChipBuffer,
        sizes: Sequence[Number],
        strides: Sequence[Number] = (1,),
        offset: Number = 0,
    ) -> ir.Value:
        """Any strided part of a flat buffer."""
        offset = self.arith("addi", offset, buffer.base)
        if _static([offset, *sizes, *strides]) == [0, buffer.length, 1]:
            return buffer.memref
        layout = ir.StridedLayoutAttr.get(*_static([offset]), _static(strides))
        return self._slice("memref.reinterpret_cast", buffer, [offset], sizes, strides, layout)

    def part(
        self, matrix: ChipBuffer, corner: Sequence[Number], sizes: Sequence[Number]
    ) -> ir.Value:
        pitch, (row, column) = matrix.memref.type.shape[1], corner
        offset = self.arith("addi", self.arith("muli", row, pitch), column)
        layout = ir.StridedLayoutAttr.get(*_static([offset]), [pitch, 1])
        return self._slice("memref.subview", matrix, corner, sizes, [1, 1], layout)

    def _slice(
        self,
        name: str,
        buffer: ChipBuffer,
        offsets: Sequence[Number],
        sizes: Sequence[Number],
        strides: Sequence[Number],
        layout: ir.Attribute,
    ) -> ir.Value:
        parts = {"offsets": offsets, "sizes": sizes, "strides": strides}
        dynamic = [[n for n in part if not isinstance(n, int)] for part in parts.values()]
        return self.remember(
            (buffer, *map(tuple, parts.values())),
            lambda: self.emit(
                name,
                buffer.memref,
                *(value for part in dynamic for value in part),
                result=memref_type(_static(sizes), buffer.element, buffer.space, layout),
                operandSegmentSizes=ir.DenseI32ArrayAttr.get([1, *map(len, dynamic)]),
                **{f"static_{k}": ir.DenseI64ArrayAttr.get(_static(v)) for k, v in parts.items()},
            ),
        )

    def _create(
        self,
        name: str,
        operands: Sequence[Number],
        results: list[ir.Type],
        attributes: dict[str, Any],
        regions: int = 0,
    ) -> ir.Operation:
        values = [self.constant(n) if isinstance(n, int) else n for n in operands]
        spelled = {key: _attribute(value) for key, value in attributes.items()}
        place = ir.InsertionPoint(self._scopes[-1].terminator)
        return ir.Operation.create(name, results, values, spelled, regions=regions, ip=place)

    @contextmanager
    def _inside(self, op: ir.Operation, arguments: list[ir.Type]) -> Iterator[ir.Block]:
        block = ir.Block.create_at_start(op.regions[0], arguments)
        self._scopes.append(_Scope(ir.Operation.create("scf.yield", ip=ir.InsertionPoint(block))))
        yield block
        self._scopes.pop()


def _static(numbers: Sequence[Number]) -> list[int]:
    return [n if isinstance(n, int) else ir.ShapedType.get_dynamic_size() for n in numbers]


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    return integer(value) if isinstance(value, int) else value
