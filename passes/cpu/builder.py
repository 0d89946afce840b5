"""Builds loops and scalar or vector ops, each pure op once and outside every loop that it can be.

That stands in for LLVM's middle end, which would take longer than all the rest of a compile.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch_mlir import ir

from npucc.dialects import arithmetic
from npucc.dialects.attributes import element_type, integer
from npucc.dialects.dtypes import DType

Attributes = Mapping[str, ir.Attribute]
_ANY_ORDER: tuple[int, ...] = ()  # of a vector whose lanes are all the same


@dataclass(frozen=True, eq=False)
class Value:
    """`dtype` is None for a pointer, `lanes` is zero for a scalar, `depth` is its scope's."""

    handle: ir.Value
    dtype: DType | None
    lanes: int
    depth: int


@dataclass
class _Scope:
    cursor: ir.InsertionPoint
    keys: list[Hashable]


class LlvmBuilder:
    def __init__(self, block: ir.Block) -> None:
        self._scopes = [_Scope(ir.InsertionPoint(block), [])]
        self._known: dict[Hashable, Value] = {}
        self._orders: dict[Value, tuple[int, ...]] = {}
        self._sources: dict[Value, Value] = {}
        self._epochs = itertools.count()
        self.load_floor, self.epoch = 0, next(self._epochs)
        self._work_floor = 0
        self.type = cache(_type)

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def remembered(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The value that `make` gave for `key`, for as long as that is in scope."""
        if (value := self._known.get(key)) is None:
            value = self._known[key] = make()
            self._scopes[value.depth].keys.append(key)
        return value

    def pure(
        self,
        name: str,
        dtype: DType | None,
        lanes: int,
        operands: Sequence[Value],
        attributes: Attributes | None = None,
    ) -> Value:
        key = name, dtype, lanes, *operands, *(attributes or {}).values()
        return self.remembered(
            key, lambda: self._place(name, dtype, lanes, operands, attributes, 0)
        )

    def load(self, name: str, dtype: DType | None, lanes: int, *operands: Value) -> Value:
        """A load moves out of loops only as far as the nearest `loads_stay_inside`."""
        alignment = {"alignment": _alignment(name, dtype)}
        return self.remembered(
            (name, dtype, lanes, *operands, self.epoch),
            lambda: self._place(name, dtype, lanes, operands, alignment, self.load_floor),
        )

    def store(self, name: str, value: Value, *operands: Value) -> None:
        self.effect(name, [value, *operands], {"alignment": _alignment(name, value.dtype)})

    def stream(self, value: Value, pointer: Value) -> None:
        """Store an aligned vector past the caches, so that its line is not read first."""
        assert value.dtype is not None
        alignment = integer(value.lanes * value.dtype.bytes)
        self.effect(
            "llvm.store",
            [value, pointer],
            {"alignment": alignment, "nontemporal": ir.UnitAttr.get()},
        )

    def copy(self, destination: Value, source: Value, nbytes: Value) -> None:
        plain = {"isVolatile": ir.BoolAttr.get(False)}
        self.effect("llvm.intr.memcpy", [destination, source, nbytes], plain)

    def prefetch(self, pointer: Value, level: int) -> None:
        """Ask for a line of memory in the cache of this level. It need not be mapped."""
        hints = {"rw": 0, "hint": 4 - level, "cache": 1}
        attributes = {name: integer(value, 32) for name, value in hints.items()}
        self.effect("llvm.intr.prefetch", [pointer], attributes)

    def call(self, symbol: str, result: DType, *operands: Value) -> Value:
        attributes = {
            "callee": ir.FlatSymbolRefAttr.get(symbol),
            "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
        }
        return self._place("llvm.call", result, 0, operands, attributes, self.depth)

    def effect(
        self, name: str, operands: Sequence[Value], attributes: Attributes | None = None
    ) -> None:
        handles = [operand.handle for operand in operands]
        ir.Operation.create(name, [], handles, dict(attributes or {}), ip=self._scopes[-1].cursor)

    @contextmanager
    def loads_stay_inside(self) -> Iterator[None]:
        """Within this, memory that is loaded does not change, and earlier loads are stale."""
        outer = self.load_floor, self.epoch
        self.load_floor, self.epoch = self.depth, next(self._epochs)
        yield
        self.load_floor, self.epoch = outer

    @contextmanager
    def work_stays_inside(self) -> Iterator[None]:
        """Within this, only what is the same throughout the function is computed further out."""
        outer, self._work_floor = self._work_floor, self.depth
        yield
        self._work_floor = outer

    def constant(self, value: Any, dtype: DType = DType.I64) -> Value:
        """A scalar from a number, or a vector from a tuple."""

        def make() -> Value:
            lanes = len(value) if isinstance(value, tuple) else 0
            element = self.type(dtype, 0)
            numbers = [arithmetic.constant(x, element) for x in (value if lanes else [value])]
            dense = ir.DenseElementsAttr.get(numbers, self.type(dtype, lanes)) if lanes else None
            attributes = {"value": numbers[0] if dense is None else dense}
            return self._place("arith.constant", dtype, lanes, (), attributes, 0)

        return self.remembered((repr(value), dtype), make)

    def elementwise(
        self,
        name: str,
        *operands: Value | int,
        dtype: DType | None = None,
        attributes: Attributes | None = None,
    ) -> Value:
        """An op on scalars, or on vectors if any operand is one. Ints take the others' type."""
        given = [operand for operand in operands if isinstance(operand, Value)]
        like, lanes = given[-1].dtype, max(value.lanes for value in given)
        values = (
            x if isinstance(x, Value) else self.constant(x, like or DType.I64) for x in operands
        )
        spread = [self.broadcast(value, lanes) for value in values]
        orders = {self._orders.get(value) for value in spread} - {_ANY_ORDER}
        order = orders.pop() if len(orders) == 1 else None
        if order is None:
            return self.pure(name, dtype or like, lanes, spread, attributes)
        sources = [self._sources.get(value, value) for value in spread]
        return self.reordered(self.pure(name, dtype or like, lanes, sources, attributes), order)

    def reordered(self, value: Value, order: tuple[int, ...]) -> Value:
        """A shuffle that moves past elementwise ops, so that many operands need only one."""
        result = self.shuffle(value, value, order)
        self._orders[result], self._sources[result] = order, value
        return result

    def compare(self, predicate: int, left: Value, right: Value | int) -> Value:
        name = "arith.cmpf" if left.dtype and left.dtype.is_float else "arith.cmpi"
        attributes = {"predicate": integer(int(predicate))}
        return self.elementwise(name, left, right, dtype=DType.BOOL, attributes=attributes)

    def stack(self, count: int, dtype: DType | None, lanes: int = 0) -> Value:
        """Room for `count` values, which lasts as long as the function."""
        kind = {"elem_type": ir.TypeAttr.get(self.type(dtype, lanes))}
        return self._place("llvm.alloca", None, 0, [self.constant(count)], kind, 0)

    def reloaded(self, constant: Value) -> Value:
        """`constant`, loaded from the stack at this very point."""

        def slot() -> Value:
            pointer = self.stack(1, constant.dtype, constant.lanes)
            handles = [constant.handle, pointer.handle]
            ir.Operation.create("llvm.store", [], handles, ip=self._scopes[0].cursor)
            return pointer

        pointer, volatile = (
            self.remembered(("slot", constant), slot),
            {"volatile_": ir.UnitAttr.get()},
        )
        result = self._place(
            "llvm.load", constant.dtype, constant.lanes, [pointer], volatile, self.depth
        )
        self._orders[result] = _ANY_ORDER
        return result

    def broadcast(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        result = self.pure("vector.broadcast", value.dtype, lanes, [value])
        self._orders[result] = _ANY_ORDER
        return result

    def shuffle(self, first: Value, second: Value, picks: Sequence[int]) -> Value:
        mask = {"mask": ir.DenseI64ArrayAttr.get(list(picks))}
        return self.pure("vector.shuffle", first.dtype, len(picks), [first, second], mask)

    def extract(self, value: Value, lane: int) -> Value:
        if not value.lanes:
            return value
        position = {"static_position": ir.DenseI64ArrayAttr.get([lane])}
        return self.pure("vector.extract", value.dtype, 0, [value], position)

    def offset(self, pointer: Value, count: Value, dtype: DType) -> Value:
        """`pointer`, moved by `count` elements of `dtype`."""
        attributes = {
            "elem_type": ir.TypeAttr.get(self.type(dtype, 0)),
            "rawConstantIndices": ir.DenseI32ArrayAttr.get([-(2**31)]),  # marks an operand
        }
        return self.pure("llvm.getelementptr", None, 0, [pointer, count], attributes)

    def loop(
        self,
        start: Value,
        stop: Value,
        step: int,
        state: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        op = self._structured("scf.for", [start, stop, self.constant(step), *state], state, 1)
        with self._inside(op, 0, [start, *state]) as (counter, *carried):
            self.effect("scf.yield", body(counter, carried))
        return self._wrap(op.results, state)

    def branch(
        self,
        condition: Value,
        state: Sequence[Value],
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]] | None = None,
    ) -> list[Value]:
        """Each arm gives values like `state`, which a missing arm leaves as they are."""
        op = self._structured("scf.if", [condition], state, 2)
        for region, arm in enumerate((then, otherwise or (lambda: state))):
            with self._inside(op, region, []), self.loads_stay_inside():
                self.effect("scf.yield", arm())
        return self._wrap(op.results, state)

    def unless_failed(
        self,
        passed: Value,
        status: Value,
        pointer: Value,
        usual: Sequence[Value],
        spare: Sequence[Value],
    ) -> list[Value]:
        """`usual`, at no cost. After a failure, which stores `status`, it is `spare` instead."""
        op = self._structured("scf.execute_region", [], usual, 1)
        blocks, locations = op.regions[0].blocks, [ir.Location.current] * len(usual)
        test, report = blocks.append(), blocks.append()
        end = blocks.append(*(x.handle.type for x in usual), arg_locs=locations)
        odds = {"branch_weights": ir.DenseI32ArrayAttr.get([2000, 1])}
        odds["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([1, len(usual), 0])
        with ir.InsertionPoint(test):
            handles = [x.handle for x in (passed, *usual)]
            ir.Operation.create("cf.cond_br", [], handles, odds, [end, report])
        with ir.InsertionPoint(report):
            ir.Operation.create("llvm.store", [], [status.handle, pointer.handle])
            ir.Operation.create("cf.br", [], [x.handle for x in spare], successors=[end])
        ir.Operation.create("scf.yield", [], list(end.arguments), ip=ir.InsertionPoint(end))
        return self._wrap(op.results, usual)

    def _structured(
        self, name: str, operands: Sequence[Value], results: Sequence[Value], regions: int
    ) -> ir.Operation:
        types, handles = [x.handle.type for x in results], [x.handle for x in operands]
        return ir.Operation.create(
            name, types, handles, regions=regions, ip=self._scopes[-1].cursor
        )

    @contextmanager
    def _inside(
        self, op: ir.Operation, region: int, like: Sequence[Value]
    ) -> Iterator[list[Value]]:
        block = ir.Block.create_at_start(op.regions[region], [value.handle.type for value in like])
        parent = self._scopes[-1]
        cursor, parent.cursor = parent.cursor, ir.InsertionPoint(op)
        self._scopes.append(_Scope(ir.InsertionPoint(block), []))
        yield self._wrap(block.arguments, like)
        for key in self._scopes.pop().keys:
            self._known.pop(key, None)
        parent.cursor = cursor

    def _wrap(self, handles: Sequence[ir.Value], like: Sequence[Value]) -> list[Value]:
        return [Value(h, x.dtype, x.lanes, self.depth) for h, x in zip(handles, like, strict=True)]

    def _place(
        self,
        name: str,
        dtype: DType | None,
        lanes: int,
        operands: Sequence[Value],
        attributes: Attributes | None,
        floor: int,
    ) -> Value:
        depth = max([floor, *(operand.depth for operand in operands)])
        depth = depth and max(depth, self._work_floor)
        handles, cursor = [operand.handle for operand in operands], self._scopes[depth].cursor
        types = [self.type(dtype, lanes)]
        op = ir.Operation.create(name, types, handles, dict(attributes or {}), ip=cursor)
        return Value(op.result, dtype, lanes, depth)


def _type(dtype: DType | None, lanes: int) -> ir.Type:
    if dtype is None:
        return ir.Type.parse("!llvm.ptr")
    element = element_type(dtype)
    return ir.VectorType.get([lanes], element) if lanes else element


def _alignment(op: str, dtype: DType | None) -> ir.Attribute:
    return integer(8 if dtype is None else dtype.bytes, 32 if "masked" in op else 64)
