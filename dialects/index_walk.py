"""Turns an `Index` into something else: a number, text, or a back end's instructions."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from npucc.dialects.index import Atom, Axis, Index, Quotient, Size

T = TypeVar("T")


class IndexWalk(ABC, Generic[T]):
    """The one walk over an index. Each kind of output says what its atoms and operations are."""

    def index(self, index: Index) -> T:
        return self.sum(self.products(index), index.offset)

    def products(self, index: Index) -> list[T]:
        """The terms, less the constant one."""
        return [self.product([*map(self.atom, atoms)], n) for atoms, n in index.terms if atoms]

    def atom(self, atom: Atom) -> T:
        return atom.visit(self)

    @abstractmethod
    def axis(self, atom: Axis) -> T: ...

    @abstractmethod
    def size(self, atom: Size) -> T: ...

    @abstractmethod
    def quotient(self, atom: Quotient) -> T:
        """An empty tensor's divisor is zero. The result is then unused, but must not trap."""

    @abstractmethod
    def product(self, factors: list[T], scale: int) -> T: ...

    @abstractmethod
    def sum(self, terms: list[T], offset: int) -> T: ...


@dataclass
class IndexValue(IndexWalk[Any]):
    sizes: Sequence[int] | None
    axes: Sequence[Any]

    def axis(self, atom: Axis) -> Any:
        return self.axes[atom.position]

    def size(self, atom: Size) -> int:
        return atom.hint if self.sizes is None else self.sizes[atom.number]

    def quotient(self, atom: Quotient) -> Any:
        return self.index(atom.dividend) // (self.index(atom.divisor) or 1)

    def product(self, factors: list[Any], scale: int) -> Any:
        return math.prod(factors, start=scale)

    def sum(self, terms: list[Any], offset: int) -> Any:
        return sum(terms, offset)


class IndexText(IndexWalk[str]):
    def axis(self, atom: Axis) -> str:
        return f"d{atom.position}"

    def size(self, atom: Size) -> str:
        return f"s{atom.number}"

    def quotient(self, atom: Quotient) -> str:
        return f"(({atom.dividend}) // ({atom.divisor}))"

    def product(self, factors: list[str], scale: int) -> str:
        return "*".join([str(scale)] * (scale != 1) + factors)

    def sum(self, terms: list[str], offset: int) -> str:
        return " + ".join(terms + [str(offset)] * (offset != 0)).replace("+ -", "- ") or "0"
