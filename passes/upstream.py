"""MLIR's own `canonicalize` and `cse`. They go by the effects in `dialects/effects.py`."""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from npucc.passes.base import Pass


@dataclass(frozen=True)
class Canonicalize(Pass):
    """MLIR's pass: folds arithmetic, and drops what is unused and has no effect.

    map<8> { %x[d0] * (2.0 + 1.0) }   ->   map<8> { %x[d0] * 3.0 }
    """

    takes = None

    def run(self, module: ir.Module) -> None:
        PassManager.parse("builtin.module(canonicalize)").run(module.operation)


@dataclass(frozen=True)
class Cse(Pass):
    """MLIR's pass: computes equal scalars, and equal stages, once.

    %a = map<8> { exp(%x[d0]) }            %a = map<8> { exp(%x[d0]) }
    %b = map<8> { exp(%x[d0]) }       ->   %c = map<8> { %a[d0] + %a[d0] }
    %c = map<8> { %a[d0] + %b[d0] }
    """

    takes = None

    def run(self, module: ir.Module) -> None:
        PassManager.parse("builtin.module(cse)").run(module.operation)
