"""The `pin-size` pass."""

from dataclasses import dataclass, replace

from torch_mlir import ir

from npucc.dialects.attributes import read_sizes, write_sizes
from npucc.passes.base import Pass
from npucc.passes.levels import TORCH


@dataclass(frozen=True)
class PinSize(Pass):
    """Narrows the range of the dynamic size with this number to the one value 1.

        npu.sizes = [array<i64: 16, 2047>]   ->   npu.sizes = [array<i64: 1, 1, 1>]

    Such a size is read as a constant, so the passes after this make kernels for one token.
    """

    takes = (TORCH,)
    number: int = 0

    def run(self, module: ir.Module) -> None:
        sizes = list(read_sizes(module.operation))
        sizes[self.number] = replace(sizes[self.number], hint=1, limit=1, least=1)
        write_sizes(module.operation, sizes)
