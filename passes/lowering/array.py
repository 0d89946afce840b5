"""Whole tensors with NumPy-like operators, in which lowerings are written.

An `Array` is only an expression for its elements. A stage appears when one is reduced, is
`stored()`, or is broadcast: so what is computed once per row is a stage of that small shape.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, ZERO, Index, axes_of, conditions, dot, product, unflatten
from npucc.dialects.operators import Operators, binary, unary
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.tensor import Shape, Tensor, dense_strides

Int = Index | int
Dims = int | Sequence[int] | None

_COMPUTE_TYPES = [DType.BOOL, DType.I32, DType.I64, DType.F32, DType.F64]
_stages: ContextVar[list[Any]] = ContextVar("stages")


@contextmanager
def recording(stages: list[Any]) -> Iterator[None]:
    """Append the stages that arrays make to `stages`."""
    token = _stages.set(stages)
    try:
        yield
    finally:
        _stages.reset(token)


def recorded() -> list[Any]:
    """The stages so far, and the control ops among them."""
    return _stages.get()


def emit(kind: Kind, shape: Shape, dtype: DType, *values: Scalar, **fields: Any) -> Array:
    """`fields` are the stage's, and its result's `name`."""
    stage = Stage(kind, Tensor(shape, dtype, name=fields.pop("name", None)), values, **fields)
    recorded().append(stage)
    return Array.reading(stage.result)


@dataclass(frozen=True, eq=False)
class Array(Operators):
    """`value` is the element at `axes`. Arithmetic gives compute types, and never rounds."""

    shape: Shape
    dtype: DType
    value: Scalar

    @staticmethod
    def of(shape: Iterable[Int], value: Scalar) -> Array:
        return Array(as_shape(shape), value.dtype, value)

    @staticmethod
    def reading(tensor: Tensor) -> Array:
        return Array(tensor.shape, tensor.dtype, scalar.read(tensor, axes_of(tensor.shape)))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def axes(self) -> tuple[Index, ...]:
        return axes_of(self.shape)

    @cached_property
    def tensor(self) -> Tensor | None:
        """The tensor that this is exactly, if there is one."""
        if self.value.op != "read":
            return None
        tensor = self.value.detail.tensor
        same = (tensor.shape, tensor.dtype) == (self.shape, self.dtype)
        return tensor if same and self.value is Array.reading(tensor).value else None

    @property
    def formula(self) -> Index | None:
        """The index that gives its elements, if one does, as for an `arange`."""
        steps = (step for step in reversed(recorded()) if isinstance(step, Stage))
        source = next((step for step in steps if step.result is self.tensor), None)
        value = source.term if source and source.kind is Kind.MAP else self.value
        value = value.args[0] if value.op == "cast" and value.dtype is DType.I64 else value
        is_index = value.op in ("index", "const") and value.dtype.is_integer
        return Index.of(value.detail) if is_index else None

    @property
    def is_free(self) -> bool:
        """Whether this is a view or a constant, which cost nothing to use many times."""
        return self.value.op in ("read", "const", "index") and not self.value.args

    def __getitem__(self, indices: Sequence[Index]) -> Scalar:
        pairs = enumerate(zip(self.axes, indices, strict=True))
        moved = {position: new for position, (old, new) in pairs if old != new and old != 0}
        return scalar.substitute(self.value, moved) if moved else self.value

    def stored(self) -> Array:
        """The same values from a stage of their own, so that several readers share the work."""
        return self if self.tensor else emit(Kind.MAP, self.shape, self.dtype, self.unrounded)

    @property
    def unrounded(self) -> Scalar:
        """`value` without a last rounding that storing it would repeat."""
        rounds = self.value.op == "narrow" and self.value.detail is self.dtype
        return self.value.args[0] if rounds else self.value

    def cast(self, dtype: DType) -> Array:
        return self if dtype is self.dtype else Array(self.shape, dtype, self.value.cast(dtype))

    def dims(self, dims: Dims = None) -> list[int]:
        """Sorted and not negative. As in torch, None and an empty list mean all of them."""
        listed = [dims] if isinstance(dims, int) else dims or range(self.rank)
        return sorted({dim % self.rank for dim in listed}) if self.rank else []

    def count(self, dims: Dims = None) -> Index:
        return product(self.shape[dim] for dim in self.dims(dims))

    # Views

    def view(self, shape: Iterable[Int], source: Callable[..., Sequence[Index]]) -> Array:
        """The array whose element at `i, j...` is this one's at `source(i, j...)`."""
        shape = as_shape(shape)
        at = source(*axes_of(shape))
        value = self[at]
        if scalar.is_tangled(value) and not self.tensor:
            value = self.stored()[at]
        return Array(shape, self.dtype, value)

    def along(self, dim: int, extent: Int, source: Callable[[Index], Index]) -> Array:
        """A view that changes one dimension."""
        shape = replaced(self.shape, dim, extent)
        return self.view(shape, lambda *at: replaced(at, dim, source(at[dim])))

    def permute(self, order: Sequence[int]) -> Array:
        order = [dim % self.rank for dim in order]
        shape = [self.shape[dim] for dim in order]
        return self.view(shape, lambda *at: [at[order.index(dim)] for dim in range(self.rank)])

    def unsqueeze(self, dim: int) -> Array:
        dim %= self.rank + 1
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def reshape(self, extents: Iterable[Int]) -> Array:
        shape = as_shape(extents)
        if 0 in shape:
            return Array(shape, self.dtype, scalar.const(0, self.dtype))
        return self.view(shape, lambda *at: _reshaped(at, shape, self.shape))

    def broadcast(self, shape: Shape) -> Array:
        if shape == self.shape:
            return self
        source = self
        if not self.is_free and product(shape) != self.count():
            reads = any(node.op == "read" for node in scalar.walk(self.value))
            source = self.stored() if reads else self
        return source.view(shape, lambda *at: at[len(at) - self.rank :])

    # Reductions, which keep the reduced dimensions with size one

    def reduce(self, combiner: Combiner, dims: Dims = None) -> Array:
        reduced = self.dims(dims)
        kept = [dim for dim in range(self.rank) if dim not in reduced]
        moved = self.permute(kept + reduced)
        result = reduce(combiner, moved.shape[: len(kept)], moved.shape[len(kept) :], moved.value)
        return result.reshape(1 if dim in reduced else n for dim, n in enumerate(self.shape))

    def sum(self, dims: Dims = None) -> Array:
        return self.reduce(Combiner.SUM, dims)

    def max(self, dims: Dims = None) -> Array:
        return self.reduce(Combiner.MAX, dims)

    def mean(self, dims: Dims = None) -> Array:
        return self.sum(dims) / self.count(dims)

    # Arithmetic

    @staticmethod
    def applied(op: str, *operands: Operand) -> Array:
        return apply(op, *operands)

    maximum, minimum = binary("max"), binary("min")
    sqrt, exp, expm1 = unary("sqrt"), unary("exp"), unary("expm1")
    log, log1p = unary("log"), unary("log1p")

    def __invert__(self) -> Array:
        return Array.of(self.shape, ~self.value)

    def __bool__(self) -> bool:
        raise TypeError("an Array has no value while compiling: use where")

    def isnan(self) -> Array:
        return self.ne(self) if self.dtype.is_float else as_array(False).broadcast(self.shape)


Operand = Array | Index | float


def as_shape(extents: Iterable[Int]) -> Shape:
    return tuple(map(Index.of, extents))


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    position %= len(items)
    return (*items[:position], item, *items[position + 1 :])


def as_array(value: Operand, dtype: DType | None = None) -> Array:
    if isinstance(value, Index):
        value = Array.of((), scalar.index_value(value))
    if isinstance(value, Array):
        return value.cast(dtype or value.dtype)
    dtype = dtype or _least_type(value)
    return Array((), dtype, scalar.const(value, dtype).narrow(dtype))


def positions(shape: Shape, index: Index) -> Array:
    """The value of an index over the axes of `shape`, in i32 if it fits."""
    return Array.of(shape, scalar.index_value(index))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((ONE,) * (rank - len(shape)) + shape for shape in shapes))
    return tuple(next((extent for extent in column if extent != 1), ONE) for column in columns)


def apply(op: str, *operands: Operand) -> Array:
    """The scalar op called `op`, on operands that are broadcast and promoted to one type."""
    arrays = _promoted(operands)
    shape = broadcast_shapes(*(array.shape for array in arrays))
    return Array.of(shape, scalar.apply(op, *(array.broadcast(shape).value for array in arrays)))


def where(condition: Array, chosen: Operand, otherwise: Operand) -> Array:
    arrays = condition.cast(DType.BOOL), *_promoted((chosen, otherwise))
    shape = broadcast_shapes(*(array.shape for array in arrays))
    return Array.of(shape, scalar.select(*(array.broadcast(shape).value for array in arrays)))


def checked(condition: Array, message: str) -> Array:
    """`condition`, which fails the kernel with `message` wherever it is false."""
    return Array.of(condition.shape, scalar.check(condition.value, message))


def loops(shape: Shape, reduced: Iterable[Int]) -> tuple[tuple[Index, ...], tuple[Index, ...]]:
    """The axes for the body of `reduce` or `contract`: the result's, and the reduced ones."""
    return axes_of(shape), axes_of(reduced, first=len(shape))


def reduce(
    combiner: Combiner,
    shape: Shape,
    reduced: Iterable[Int],
    value: Scalar,
    where: Iterable[Index] = (),
) -> Array:
    """Combine `value` over the reduced axes, at the points where no condition is negative."""
    fields = {"reduced": as_shape(reduced), "combiner": combiner, "where": conditions(where)}
    return emit(Kind.REDUCE, shape, value.dtype, value, **fields)


def contract(
    shape: Shape, reduced: Iterable[Int], left: Scalar, right: Scalar, where: Iterable[Index] = ()
) -> Array:
    """The sum of `left * right` in their compute type. What they read chooses the matrix unit."""
    fields = {"reduced": as_shape(reduced), "where": conditions(where)}
    return emit(Kind.CONTRACT, shape, left.dtype, left, right, **fields)


def _least_type(value: Operand) -> DType:
    if isinstance(value, Array):
        return value.dtype.compute
    if isinstance(value, Index):
        return scalar.index_value(value).dtype
    if isinstance(value, int):
        small = DType.I32.lowest <= value <= DType.I32.highest
        return DType.BOOL if isinstance(value, bool) else DType.I32 if small else DType.I64
    return DType.F32


def _promoted(operands: Sequence[Operand]) -> list[Array]:
    dtype = max(map(_least_type, operands), key=_COMPUTE_TYPES.index)
    return [as_array(operand, dtype) for operand in operands]


def _reshaped(at: Sequence[Index], new: Shape, old: Shape) -> list[Index]:
    """Where `at` lies in the old shape. Only dimensions that really merge or split are mixed."""
    result = [ZERO] * len(old)
    olds, news = ([dim for dim, n in enumerate(shape) if n != 1] for shape in (old, new))
    while olds and news:
        merged, split = [olds.pop()], [news.pop()]
        while olds or news:
            before, after = product(old[d] for d in merged), product(new[d] for d in split)
            if before == after:
                break
            if olds and (before.hint <= after.hint or not news):
                merged.insert(0, olds.pop())
            else:
                split.insert(0, news.pop())
        flat = dot((at[dim] for dim in split), dense_strides([new[dim] for dim in split]))
        for dim, index in zip(merged, unflatten(flat, [old[dim] for dim in merged])):
            result[dim] = index
    return result
