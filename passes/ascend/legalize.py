"""The `legalize` pass."""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir

from npucc.dialects.ascend.ops import ascend_context
from npucc.dialects.graph import Graph
from npucc.dialects.reader import read_module
from npucc.dialects.targets import Target
from npucc.dialects.tile import TileKernel
from npucc.passes.ascend.builder import Builder
from npucc.passes.ascend.cube import lower_cube_kernel
from npucc.passes.ascend.vector_kernel import VectorKernel
from npucc.passes.base import Pass


@dataclass(frozen=True)
class Legalize(Pass):
    """Turn each tile kernel, and each kernel that is one matrix product, into `ascend` ops.

        map %y[8 * d0 + d1, d2] <8x77> { exp(%box[d1, d2]) }

    becomes

        %e = memref.alloc() : memref<640xf32, "ub">                  // rows padded to 80
        "ascend.unary"(%box, %e) {function = "exp"}
        %from = memref.reinterpret_cast %e to offset: [0], sizes: [8, 77], strides: [80, 1]
        %to = memref.reinterpret_cast %y to offset: [%at], sizes: [8, 77], strides: [77, 1]
        "ascend.store"(%from, %to)

    `select-instructions` and `insert-dma` come first.
    """

    target: Target

    def run(self, module: ir.Module) -> None:
        kernels = read_module(module)
        for op in list(module.body):
            op.erase()
        for name in list(module.operation.attributes):
            del module.operation.attributes[name]
        for kernel in kernels:
            assert isinstance(kernel, Graph | TileKernel), "legalize takes kernels, not launches"
            self.add(module, kernel)

    def add(self, module: ir.Module, kernel: Graph | TileKernel) -> None:
        with ascend_context():
            builder = Builder(module, kernel.name)
            if isinstance(kernel, TileKernel):
                VectorKernel(builder, kernel).lower(self.target.cores)
            else:
                lower_cube_kernel(builder, kernel, self.target)
