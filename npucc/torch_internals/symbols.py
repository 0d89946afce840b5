"""Symbolic numbers."""

import sympy
import torch

from npucc.torch_internals import relying_on

with relying_on("symbolic numbers"):
    from torch.utils._sympy.printers import PythonPrinter

__all__ = ["PythonPrinter", "is_ragged", "spellings"]


def spellings(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> tuple[sympy.Basic, ...]:
    """The number's expression now, and before torch learned that some symbols are equal."""
    return number.node.expr, number.node._expr


def is_ragged(size: torch.SymInt) -> bool:
    """Whether the size stands for all the lengths of a jagged tensor, and so is no number."""
    return size.node.is_nested_int()
