"""What an import gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch_mlir import ir

from npucc.capture.sizes import SizeSource


@dataclass(frozen=True)
class Captured:
    """`@main` takes the graph's tensor placeholders and returns its tensor outputs, in order."""

    module: ir.Module
    sizes: tuple[SizeSource, ...]
    free_symbols: tuple[sympy.Symbol, ...]
    expression: Callable[[Any], str]
    """Python text for a symbolic number, over the free sizes s0, s1..."""
    float_dtype: torch.dtype
    """Of the tensors in which it takes Python floats that vary."""
