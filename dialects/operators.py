"""Python's operators, as the names of scalar ops. A `Scalar` and an `Array` both have them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound="Operators")


def binary(op: str, swapped: bool = False) -> Callable[[T, Any], T]:
    if swapped:
        return lambda self, other: self.applied(op, other, self)
    return lambda self, other: self.applied(op, self, other)


def unary(op: str) -> Callable[[T], T]:
    return lambda self: self.applied(op, self)


class Operators:
    """`==` stays identity: compare values with `eq` and `ne`."""

    @staticmethod
    def applied(op: str, *operands: Any) -> Any:
        """The scalar op called `op`, on operands of which at least one has this class."""
        raise NotImplementedError

    __add__, __radd__ = binary("add"), binary("add", swapped=True)
    __sub__, __rsub__ = binary("sub"), binary("sub", swapped=True)
    __mul__, __rmul__ = binary("mul"), binary("mul", swapped=True)
    __truediv__, __rtruediv__ = binary("div"), binary("div", swapped=True)
    __and__, __or__, __xor__ = binary("and"), binary("or"), binary("xor")
    __lshift__, __rshift__ = binary("shl"), binary("shr")
    __lt__, __gt__ = binary("lt"), binary("lt", swapped=True)
    __le__, __ge__ = binary("le"), binary("le", swapped=True)
    eq, ne = binary("eq"), binary("ne")
    __neg__, __abs__ = unary("neg"), unary("abs")
