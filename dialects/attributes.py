"""How indices, tensors and origins are spelled as MLIR attributes, types and locations.

An index is a result of an affine map: `d0, d1...` are the axes in scope and `s0, s1...` are the
module's dynamic sizes. Indices that are all constant are a plain list.

A tensor's strides are its type's encoding: `tensor<4x8xf32, [1, 4]>`. With a symbolic shape, that
is a dictionary of `shape` and `strides`. A buffer always has a layout, and omits a row-major one.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import Any

from torch_mlir import ir

from npucc.dialects.dtypes import DType
from npucc.dialects.index import Axis, Index, Quotient, Size, axis
from npucc.dialects.index_walk import IndexWalk
from npucc.dialects.stage import Origin
from npucc.dialects.tensor import Shape, Space, Tensor, dense_strides

SIZES = "npu.sizes"
WRITES = "npu.writes"
BUFFER = "npu_tile.buffer"
_BINARY = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: Index.ceil_div,
}


def element_type(dtype: DType) -> ir.Type:
    floats = {DType.F16: ir.F16Type, DType.BF16: ir.BF16Type, DType.F32: ir.F32Type}
    if dtype.is_float:
        return floats.get(dtype, ir.F64Type).get()
    if dtype.is_unsigned:
        return ir.IntegerType.get_unsigned(dtype.bits)
    return ir.IntegerType.get_signless(1 if dtype is DType.BOOL else dtype.bits)


def integer(value: int, bits: int = 64) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), value)


def integers(values: Iterable[int]) -> ir.Attribute:
    return ir.ArrayAttr.get(list(map(integer, values)))


def read_integers(attribute: ir.Attribute) -> tuple[int, ...]:
    listed = isinstance(attribute, ir.ArrayAttr | ir.DenseI64ArrayAttr)
    if not listed or not all(isinstance(each, int | ir.IntegerAttr) for each in attribute):
        raise ValueError(f"{attribute} is not a list of integers")
    return tuple(map(int, attribute))


def read_sizes(module: ir.Operation) -> tuple[Size, ...]:
    """The module's dynamic sizes, each `array<i64: hint, limit, least>` or a start of that."""
    stored = module.attributes.get(SIZES, ())
    return tuple(Size(number, *values) for number, values in enumerate(stored))


def write_sizes(module: ir.Operation, sizes: Sequence[Size]) -> None:
    if sizes:
        rows = [
            [s.hint] if s.limit is None else [s.hint, s.limit, *filter(None, [s.least])]
            for s in sizes
        ]
        module.attributes[SIZES] = ir.ArrayAttr.get([ir.DenseI64ArrayAttr.get(r) for r in rows])


def read_writes(function: ir.Operation) -> tuple[tuple[int, int], ...]:
    """`npu.writes` has for each result the number of the argument that it replaces, or -1."""
    numbers = enumerate(function.attributes.get(WRITES, ()))
    return tuple((output, written) for output, written in numbers if written >= 0)


def write_writes(function: ir.Operation, writes: Iterable[tuple[int, int]]) -> None:
    if written := dict(writes):
        numbers = [written.get(output, -1) for output in range(max(written) + 1)]
        function.attributes[WRITES] = ir.DenseI64ArrayAttr.get(numbers)


def write_origins(origins: Iterable[Origin], name: str | None = None) -> ir.Location:
    """Each origin is `"op"("module"(file:line))`; the name of a value is fused in as metadata."""
    places = [
        ir.Location.name(o.op, ir.Location.name(o.module, ir.Location.file(o.file, o.line, 0)))
        for o in origins
    ]
    return ir.Location.fused(places, None if name is None else ir.StringAttr.get(name))


def read_origins(location: ir.Location) -> tuple[tuple[Origin, ...], str | None]:
    places, name = [location], None
    if isinstance(location, ir.FusedLoc):
        places = list(location.locations)
        name = None if location.metadata is None else ir.StringAttr(location.metadata).value
    origins = []
    for place in places:
        if isinstance(place, ir.NameLoc) and isinstance(module := place.child_loc, ir.NameLoc):
            line = module.child_loc
            origins.append(Origin(place.name_str, module.name_str, line.filename, line.start_line))
    return tuple(origins), name


class Spelling:
    """Converts both ways for one module, remembering what it has converted."""

    def __init__(self, sizes: Sequence[Size]) -> None:
        self.sizes = tuple(sizes)
        self.element = cache(element_type)
        self._dtypes = {self.element(dtype): dtype for dtype in DType}
        self._memo: dict[Any, Any] = {}

    def dtype(self, type_: ir.Type) -> DType:
        if type_ not in self._dtypes:
            raise ValueError(f"{type_} is not an element type")
        return self._dtypes[type_]

    def write_indices(self, indices: tuple[Index, ...]) -> ir.Attribute:
        if indices in self._memo:
            return self._memo[indices]
        if all(index.constant is not None for index in indices):
            attribute = integers(index.offset for index in indices)
        else:
            dims = max((max(index.axes) + 1 for index in indices if index.axes), default=0)
            results = list(map(_AffineExprs().index, indices))
            attribute = ir.AffineMapAttr.get(ir.AffineMap.get(dims, len(self.sizes), results))
        return self._memo.setdefault(indices, attribute)

    def read_indices(self, attribute: ir.Attribute, extents: Shape = ()) -> tuple[Index, ...]:
        """`extents` are those of the axes in scope."""
        if (key := (attribute, extents)) not in self._memo:
            if isinstance(attribute, ir.AffineMapAttr):
                indices = [self._read_index(each, extents) for each in attribute.value.results]
            else:
                indices = list(map(Index.of, read_integers(attribute)))
            self._memo[key] = tuple(indices)
        return self._memo[key]

    def write_type(self, tensor: Tensor) -> ir.Type:
        key = tensor.dtype, tensor.shape, tensor.strides, tensor.space, tensor.tied
        if key not in self._memo:
            dynamic = ir.ShapedType.get_dynamic_size()
            shape = [dynamic if size.constant is None else size.constant for size in tensor.shape]
            encoding = self._encoding(tensor, dynamic in shape)
            type_ = ir.RankedTensorType.get(shape, self.element(tensor.dtype), encoding)
            if tensor.space is not None:
                parameters = [ir.StringAttr.get(tensor.space.value), ir.TypeAttr.get(type_)]
                type_ = ir.DynamicType.get(BUFFER, parameters)
            self._memo[key] = type_
        return self._memo[key]

    def read_type(self, type_: ir.Type, name: str | None = None) -> Tensor:
        """A new tensor of this type."""
        if type_ not in self._memo:
            self._memo[type_] = self._read_type(type_)
        return replace(self._memo[type_], name=name)

    def _encoding(self, tensor: Tensor, dynamic: bool) -> ir.Attribute | None:
        fields = {"shape": self.write_indices(tensor.shape)} if dynamic else {}
        implied = None if tensor.space is None else dense_strides(tensor.shape)
        if tensor.strides is not None and tensor.strides != implied:
            fields["strides"] = self.write_indices(tensor.strides)
        if tensor.tied:
            fields["tied"] = ir.UnitAttr.get()
        return ir.DictAttr.get(fields) if fields.keys() - {"strides"} else fields.get("strides")

    def _read_type(self, type_: ir.Type) -> Tensor:
        if isinstance(type_, ir.DynamicType):
            space, tensor = (parameter.maybe_downcast() for parameter in type_.params)
            return replace(self._read_type(tensor.value), space=Space(space.value))
        if not isinstance(type_, ir.RankedTensorType):
            raise ValueError(f"{type_} is not a ranked tensor")
        encoding = {} if type_.encoding is None else {"strides": type_.encoding}
        if isinstance(type_.encoding, ir.DictAttr):
            encoding = {field.name: field.attr for field in type_.encoding}
        fields = {name: self.read_indices(x) for name, x in encoding.items() if name != "tied"}
        if not type_.has_static_shape and "shape" not in fields:
            raise ValueError("a dynamic tensor needs a shape in its encoding")
        if any(len(values) != type_.rank for values in fields.values()):
            raise ValueError("a tensor's shape and strides need one entry for each dim")
        shape = fields.get("shape") or tuple(map(Index.of, type_.shape))
        dtype = self.dtype(type_.element_type)
        return Tensor(shape, dtype, fields.get("strides"), tied="tied" in encoding)

    def _read_index(self, expression: ir.AffineExpr, extents: Shape) -> Index:
        if isinstance(expression, ir.AffineConstantExpr):
            return Index.of(expression.value)
        if isinstance(expression, ir.AffineDimExpr):
            if expression.position >= len(extents):
                raise ValueError(f"axis {expression} is not in scope")
            return axis(expression.position, extents[expression.position])
        if isinstance(expression, ir.AffineSymbolExpr):
            if expression.position >= len(self.sizes):
                raise ValueError(f"size {expression} is not in the module's {SIZES}")
            size = self.sizes[expression.position]
            return Index.of(size.least if size.least == size.limit else size)
        left, right = (self._read_index(side, extents) for side in (expression.lhs, expression.rhs))
        return _BINARY[type(expression)](left, right)


class _AffineExprs(IndexWalk[ir.AffineExpr]):
    def axis(self, atom: Axis) -> ir.AffineExpr:
        return ir.AffineDimExpr.get(atom.position)

    def size(self, atom: Size) -> ir.AffineExpr:
        return ir.AffineSymbolExpr.get(atom.number)

    def quotient(self, atom: Quotient) -> ir.AffineExpr:
        return ir.AffineFloorDivExpr.get(self.index(atom.dividend), self.index(atom.divisor))

    def product(self, factors: list[ir.AffineExpr], scale: int) -> ir.AffineExpr:
        return reduce(operator.mul, factors, ir.AffineConstantExpr.get(scale))

    def sum(self, terms: list[ir.AffineExpr], offset: int) -> ir.AffineExpr:
        return reduce(operator.add, [*terms, ir.AffineConstantExpr.get(offset)])
