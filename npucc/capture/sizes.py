"""torch's symbolic sizes as the `Size`s and `Index`es of the npu dialect."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph

from npucc.capture import control, nodes
from npucc.capture.numbers import DataSymbols, is_data
from npucc.dialects.index import Index, Size, product, total
from npucc.torch_internals.size_expressions import (
    FloorDiv,
    Max,
    Mod,
    PythonMod,
    Symbols,
    expression_of,
)
from npucc.torch_internals.symbols import PythonPrinter

_GUESS = 256  # the hint for a size that depends on data
_MOST_DIVISIONS = 4  # the host computes a size with more, so that chains of reshapes stay small


@dataclass(frozen=True)
class SizeSource:
    """Where the host gets a `Size`: from the caller, or by an expression of earlier ones."""

    symbol: str
    lower: int
    upper: int | None
    expression: str | None


class SizeTable:
    """A graph's free symbols come first, and then what an `Index` cannot express of them."""

    def __init__(self, graph: Graph, data: DataSymbols) -> None:
        self.sizes: list[Size] = []
        self.sources: list[SizeSource] = []
        self._known: dict[sympy.Expr, Index] = {}
        self.data = data
        """The symbols that are no sizes."""
        numbers = [each for each in _symbolic_sizes(graph) if not is_data(each, self.data)]
        self._symbols: Symbols = Symbols(numbers[0]) if numbers else None  # type: ignore[assignment]
        found = dict.fromkeys(
            symbol
            for expression in dict.fromkeys(map(expression_of, numbers))
            for symbol in _unknowns(expression)
        )
        self.free_symbols = tuple(found)
        self._names = {s: sympy.Symbol(f"s{k}", integer=True) for k, s in enumerate(found)}
        for symbol in found:
            size = self._add(symbol, expression=None)
            if self._is_nonnegative(symbol):
                self._known[symbol] = size

    def index(self, number: Any) -> Index:
        """The index for an int, a `SymInt` or a sympy expression."""
        if isinstance(number, int | sympy.Integer):
            return Index.of(int(number))
        expression = expression_of(number)
        if expression not in self._known:
            self._known[expression] = self._translate(expression)
        return self._known[expression]

    def truth(self, condition: torch.SymBool) -> Index:
        """1 where a condition on the sizes holds, and else 0."""
        number = sympy.Piecewise((1, expression_of(condition)), (0, True))
        if number.is_Integer or number in self._known:
            return self.index(number)
        self._known[number] = self._add(number, f"int({self.expression(condition)})")
        return self._known[number]

    def stride(self, number: Any) -> Index:
        """Without the `Max(1, size)` that torch puts in strides, which only empty tensors need."""
        if isinstance(number, torch.SymInt):
            number = expression_of(number).replace(_is_at_least_one, lambda part: part.args[1])
        return self.index(number)

    def expression(self, number: Any) -> str:
        """Python text for a number, over the free sizes s0, s1..."""
        return str(_Printer().doprint(expression_of(number).xreplace(self._names)))

    def _translate(self, expression: sympy.Expr) -> Index:
        parts = expression.args
        if expression.is_Integer:
            return Index.of(int(expression))
        # torch has broadcast, squeezed or skipped a size that it found to be 1 or 0, and guards
        # that it stays so. Lowerings do the same for an extent that is that constant.
        example = expression.xreplace(self._symbols.examples)
        if example in (0, 1) and self._symbols.is_known_to_equal(expression, int(example)):
            return Index.of(int(example))
        if (expression.is_Add or expression.is_Mul) and all(part.is_integer for part in parts):
            return (total if expression.is_Add else product)(map(self.index, parts))
        if expression.is_Pow and parts[1].is_Integer and parts[1] > 0:
            return product([self.index(parts[0])] * int(parts[1]))
        is_shallow = len(expression.atoms(FloorDiv, Mod, PythonMod)) <= _MOST_DIVISIONS
        is_division = isinstance(expression, FloorDiv | Mod | PythonMod)
        if is_division and is_shallow and self._is_nonnegative(parts[1]):
            dividend, divisor = map(self.index, parts)
            return dividend // divisor if isinstance(expression, FloorDiv) else dividend % divisor
        if self._is_nonnegative(expression):
            return self._add(expression, self.expression(expression))
        # A Size is never negative, so a number that may be is the difference of two.
        above, below = Max(expression, 0), Max(-expression, 0)
        return self._add(above, self.expression(above)) - self._add(below, self.expression(below))

    def _is_nonnegative(self, expression: sympy.Expr) -> bool:
        return bool(self._symbols.bounds(expression)[0] >= 0)

    def _add(self, value: sympy.Expr, expression: str | None) -> Index:
        least, most = self._symbols.bounds(value)
        lower = int(least) if least.is_Integer else -(2**63)
        upper = int(most) if most.is_Integer else None
        known = self._symbols.examples
        hint = value.xreplace({symbol: known.get(symbol, _GUESS) for symbol in value.free_symbols})
        hint = max(int(hint), lower, 0)
        self.sizes.append(Size(len(self.sizes), hint if upper is None else min(hint, upper), upper))
        self.sources.append(SizeSource(str(value), lower, upper, expression))
        return Index.of(self.sizes[-1])


class _Printer(PythonPrinter):
    def _print_ToFloat(self, expression: sympy.Expr) -> str:
        return f"(1.0 * ({self._print(expression.args[0])}))"

    def _print_OpaqueUnaryFn_sqrt(self, expression: sympy.Expr) -> str:
        return f"math.sqrt({self._print(expression.args[0])})"


def _is_at_least_one(expression: sympy.Expr) -> bool:
    is_max = isinstance(expression, Max | sympy.Max)
    return is_max and len(expression.args) == 2 and expression.args[0] == 1


def _unknowns(expression: sympy.Expr) -> list[sympy.Expr]:
    """Its symbols. Sizes are integers, so what is rounded from a float symbol counts as one."""
    symbols = sorted(expression.free_symbols, key=str)
    if all(symbol.is_integer for symbol in symbols):
        return symbols
    if expression.is_Boolean or all(part.is_integer for part in expression.args):
        return [unknown for part in expression.args for unknown in _unknowns(part)]
    return [expression]


def _symbolic_sizes(graph: Graph) -> Iterator[torch.SymInt | torch.SymBool]:
    for node in control.all_nodes(graph):
        for leaf in nodes.leaves(nodes.value(node)):
            numbers = (*leaf.shape, *leaf.stride()) if isinstance(leaf, torch.Tensor) else (leaf,)
            yield from (number for number in numbers if isinstance(number, torch.SymInt))
        if control.is_control(node):
            given = nodes.leaves(nodes.values(node.args))
            yield from (each for each in given if isinstance(each, torch.SymBool))
