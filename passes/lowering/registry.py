"""The table from torch ops to their lowerings, and the decorators that fill it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index
from npucc.dialects.tensor import Shape
from npucc.passes.lowering.array import Array, as_array

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Out:
    """What torch says that an op returns: the shape of each result, and the first one's dtype."""

    shapes: tuple[Shape, ...]
    dtype: DType

    @property
    def shape(self) -> Shape:
        return self.shapes[0]


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    family: str


LOWERINGS: dict[str, Lowering] = {}


def lowering(*names: str) -> Callable[[Function], Function]:
    """Register `function(out, *arguments)` for ops such as `sum.dim_IntList` or `prims::iota`.

    The arguments come in the order of the op's schema: an `Array` for a tensor, an `Index` for a
    dynamic size, and otherwise Python values. It returns an `Array` for each result. The pass
    converts those to the declared dtype, and drops or broadcasts their dimensions of size one.
    """

    def register(function: Function) -> Function:
        _add(names, function, function)
        return function

    return register


def elementwise(*names: str) -> Callable[[Function], Function]:
    """Register `function(*arguments)`, whose tensors are first promoted to the result's dtype.

    Python numbers other than the first argument stay numbers, so that it can specialize on them.
    """

    def register(function: Function) -> Function:
        def promoted(out: Out, first: Any, *rest: Any) -> Array:
            first, *others = (promote(x, out.dtype) for x in (first, *rest))
            result = function(as_array(first, out.dtype.compute), *others)
            return result.broadcast(out.shape)

        _add(names, promoted, function)
        return function

    return register


def promote(value: Any, dtype: DType) -> Any:
    """As in eager, a number or a tensor of rank 0 is not rounded to 16 bits on the way in."""
    if isinstance(value, Array | Index):
        exact = dtype.is_float and not (isinstance(value, Array) and value.rank)
        return as_array(value, dtype.compute if exact else dtype)
    return dtype.wrap(value) if dtype.is_integer and type(value) is int else value


def _add(names: tuple[str, ...], function: Callable[..., Any], source: Callable[..., Any]) -> None:
    for name in names:
        key = name.replace("::", ".") if "::" in name else f"aten.{name}"
        assert key not in LOWERINGS, f"{key} has two lowerings"
        LOWERINGS[key] = Lowering(function, family=source.__module__.rpartition(".")[2])
