"""The table from torch ops to their lowerings, and the decorators that fill it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index
from npucc.dialects.tensor import Shape
from npucc.passes.lowering.array import Array, as_array

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Out:
    """What torch says that an op returns: the shape and the dtype of each result."""

    shapes: tuple[Shape, ...]
    dtypes: tuple[DType, ...]

    @property
    def dtype(self) -> DType:
        return self.dtypes[0]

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
    One from outside npucc replaces the op's earlier lowering.
    """

    def register(function: Function) -> Function:
        _add(names, function, function)
        return function

    return register


def elementwise(*names: str, rounds_numbers: bool = True) -> Callable[[Function], Function]:
    """Register `function(*arguments)`, whose operands are first converted to the result's dtype.

    Python numbers other than the first argument stay numbers, so that it can specialize on them.
    Unless `rounds_numbers`, those and tensors of rank 0 are not rounded to 16 bits, as in eager.
    """

    def register(function: Function) -> Function:
        def promoted(out: Out, first: Any, *rest: Any) -> Array:
            is_exact = out.dtype.is_float and not rounds_numbers
            others = (
                _converted(x, out.dtype.compute if is_exact and _is_single(x) else out.dtype)
                for x in rest
            )
            result = function(as_array(_converted(first, out.dtype), out.dtype.compute), *others)
            return result.broadcast(out.shape)

        _add(names, promoted, function)
        return function

    return register


def _is_single(value: Any) -> bool:
    return not (isinstance(value, Array) and value.rank)


def _converted(value: Any, dtype: DType) -> Any:
    if isinstance(value, Array | Index):
        return as_array(value, dtype)
    if dtype.is_float and dtype.bits == 16 and type(value) in (int, float):
        return _in_16_bits(value, dtype)
    return dtype.wrap(value) if dtype.is_integer and type(value) is int else value


def _in_16_bits(value: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        single = np.float32(value)
        if dtype is DType.F16:
            return float(np.float16(single))
    fraction, exponent = np.frexp(float(single))
    return float(np.ldexp(np.round(fraction * 2**8), exponent - 8))


def _add(names: tuple[str, ...], function: Callable[..., Any], source: Callable[..., Any]) -> None:
    for name in names:
        key = name.replace("::", ".") if "::" in name else f"aten.{name}"
        is_ours = source.__module__.startswith(f"{__package__}.")
        assert not (is_ours and key in LOWERINGS), f"{key} has two lowerings"
        LOWERINGS[key] = Lowering(function, family=source.__module__.rpartition(".")[2])
