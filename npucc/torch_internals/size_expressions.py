"""The sympy expressions behind torch's symbolic numbers, and what tracing has learnt of them."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch

from npucc.torch_internals import relying_on

with relying_on("symbolic arithmetic"):
    from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
    from torch.utils._sympy.functions import FloorDiv, Max, Mod, PythonMod

    symbolic_sqrt: Any = torch._sym_sqrt  # type: ignore[attr-defined]

__all__ = ["FloorDiv", "Max", "Mod", "PythonMod"]

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
Values = Mapping[sympy.Expr, sympy.Expr]
"""A value for each of some symbols."""


def expression_of(number: Any) -> Any:
    """For a symbolic number or a Python one."""
    return number.node.expr if isinstance(number, Symbolic) else sympy.sympify(number)


def hint_of(number: Symbolic) -> Any:
    """Its value in the call that is traced, or None if it depends on data."""
    return number.node.hint


def has_dynamic_layout(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


class Symbols:
    """All the symbols of the trace that made `number`."""

    def __init__(self, number: Symbolic) -> None:
        self._environment: ShapeEnv = number.node.shape_env

    @property
    def examples(self) -> Values:
        """Their values in the example call. One that depends on data has none."""
        return self._environment.backed_var_to_val

    @property
    def guards(self) -> list[Any]:
        """What tracing found true of the example, and then relied on."""
        return [self._environment.replace(guard.expr) for guard in self._environment.guards]

    def at(self, changed: Values) -> Values:
        """The examples with some changed, and with them those that tracing has tied to them."""
        values = {**self.examples, **changed}
        return {symbol: self._environment.replace(symbol).xreplace(values) for symbol in values}

    def keep_only_symbols(self) -> None:
        """Loading a program lists sizes like `s0 + 1` among them, which tracing it cannot bear."""
        ranges, examples = self._environment.var_to_range, self._environment.backed_var_to_val
        for expression in [each for each in ranges if not each.is_Symbol]:
            del ranges[expression]
        for expression in [each for each in examples if not each.is_Symbol]:
            example, unknown = examples.pop(expression), expression.free_symbols - set(examples)
            if len(unknown) == 1 and expression.is_polynomial():
                (examples[unknown.pop()],) = sympy.solve(expression.xreplace(examples) - example)

    def bounds(self, expression: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
        found = self._environment.bound_sympy(expression)
        return found.lower, found.upper

    def is_known_to_equal(self, expression: sympy.Expr, value: int) -> bool:
        """By a guard that exists already. This adds none."""
        number = self._environment.create_symintnode(expression, hint=value)
        if statically_known_true(number == value):
            return True
        differences = (each.lhs - each.rhs for each in self.guards if isinstance(each, sympy.Eq))
        return any(each in (expression - value, value - expression) for each in differences)
