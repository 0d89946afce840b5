"""Quantities that depend on a program's dynamic sizes, stored as Python expressions."""

import ast
import functools
import math
from collections.abc import Sequence
from types import CodeType
from typing import Any

Expression = int | str
"""A number, or arithmetic over the sizes s0, s1..., such as `"(s0*s1 + 7) // 8"`."""

_FUNCTIONS = {function.__name__: function for function in (abs, float, int, max, min, round)}
_GLOBALS: dict[str, Any] = {"__builtins__": _FUNCTIONS, "math": math}
_OPERATORS = (ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load)
_COMPOUNDS = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call)


class Evaluator(dict[Expression, Any]):
    """Maps each expression to its value for the given sizes, computing it on first use."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self._names = {f"s{position}": size for position, size in enumerate(sizes)}

    def __missing__(self, expression: Expression) -> Any:
        if isinstance(expression, int):
            return self.setdefault(expression, expression)
        return self.setdefault(expression, eval(_compiled(expression), _GLOBALS, self._names))

    def each(self, expressions: Sequence[Expression]) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, expressions))


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> CodeType:
    tree = ast.parse(text, mode="eval")
    if not all(map(_is_arithmetic, ast.walk(tree))):
        raise ValueError(f"{text!r} is not arithmetic over sizes")
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv):
            # A divisor is zero only for an empty tensor, and then the quotient does not matter.
            node.right = ast.BoolOp(ast.Or(), [node.right, ast.Constant(1)])
    return compile(ast.fix_missing_locations(tree), "<size>", "eval")


def _is_arithmetic(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value):
            return isinstance(value, int | float)
        case ast.Name(name):
            return name in _FUNCTIONS or name == "math" or (name[0] == "s" and name[1:].isdigit())
        case ast.Attribute(ast.Name("math"), name):
            return not name.startswith("_")
    return isinstance(node, _OPERATORS + _COMPOUNDS)
