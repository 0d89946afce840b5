"""Symbolic numbers, and the questions that torch answers about them."""

import sympy
import torch

from npucc.torch_internals import relying_on

with relying_on("symbolic numbers"):
    from torch.fx.experimental.symbolic_shapes import (
        GuardOnDataDependentSymNode,
        free_symbols,
        free_unbacked_symbols,
        guard_or_false,
        guard_scalar,
        has_free_symbols,
        has_free_unbacked_symbols,
        statically_known_true,
        sym_eq,
    )
    from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "GuardOnDataDependentSymNode",
    "PythonPrinter",
    "free_symbols",
    "free_unbacked_symbols",
    "guard_or_false",
    "guard_scalar",
    "has_free_symbols",
    "has_free_unbacked_symbols",
    "is_ragged",
    "spellings",
    "statically_known_true",
    "sym_eq",
]


def spellings(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> tuple[sympy.Basic, ...]:
    """The number's expression now, and before torch learned that some symbols are equal."""
    return number.node.expr, number.node._expr


def is_ragged(size: torch.SymInt) -> bool:
    """Whether the size stands for all the lengths of a jagged tensor, and so is no number."""
    return size.node.is_nested_int()
