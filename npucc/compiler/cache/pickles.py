"""Pickles that may hold IR, and functions that were made while compiling."""

import io
import pickle
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from npucc.dialects.scalar import Scalar

Function = TypeVar("Function", bound=Callable[..., Any])
Reduce = Callable[[Any], Any]
"""Like `__reduce__`, or else it gives NotImplemented."""

# Not an attribute, which `functools.wraps` would hand on to a function that does something else.
_recipes: WeakKeyDictionary[Callable[..., Any], tuple[Any, ...]] = WeakKeyDictionary()


def made_by(function: Function, make: Callable[..., Any], *arguments: Any) -> Function:
    """Have a closure or a method pickled as `make(*arguments)`. No other is ever pickled."""
    _recipes[function] = make, arguments
    return function


def dumps(value: Any, reduce: Reduce | None = None) -> bytes:
    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Scalar):  # equal ones must be one object where they are read too
                return Scalar, (value.op, value.dtype, value.args, value.detail)
            if isinstance(value, FunctionType | MethodType) and value in _recipes:
                return _recipes[value]
            if isinstance(value, MethodType):
                raise pickle.PicklingError(f"nothing says how to make {value.__qualname__}")
            return NotImplemented if reduce is None else reduce(value)

    Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()
