"""The `legalize` pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch_mlir import ir

from npucc.dialects.ascend.ops import ascend_context
from npucc.dialects.index import bounds
from npucc.dialects.reader import read_module
from npucc.dialects.targets import Target
from npucc.dialects.tile import Loop, Statement, TileKernel, TileOp
from npucc.passes.ascend.builder import Builder
from npucc.passes.ascend.cube_ops import CubeOps
from npucc.passes.ascend.tile_ops import is_on_cube
from npucc.passes.ascend.vector_ops import VectorOps
from npucc.passes.base import Pass
from npucc.passes.levels import TILES


@dataclass(frozen=True)
class Legalize(Pass):
    """Turn each tile kernel into `ascend` ops.

        map %y[8 * d0 + d1, d2] <8x77> { exp(%box[d1, d2]) }

    becomes

        %e = memref.alloc() : memref<640xf32, "ub">                  // rows padded to 80
        "ascend.unary"(%box, %e) {function = "exp"}
        %from = memref.reinterpret_cast %e to offset: [0], sizes: [8, 77], strides: [80, 1]
        %to = memref.reinterpret_cast %y to offset: [%at], sizes: [8, 77], strides: [77, 1]
        "ascend.store"(%from, %to)

    `load-matrices`, `select-instructions` and `insert-dma` come first.
    """

    takes = (TILES,)
    target: Target

    def run(self, module: ir.Module) -> None:
        kernels = read_module(module)
        for op in list(module.body):
            op.erase()
        for name in list(module.operation.attributes):
            del module.operation.attributes[name]
        for kernel in kernels:
            assert isinstance(kernel, TileKernel), "legalize takes tile kernels"
            self.add(module, kernel)

    def add(self, module: ir.Module, kernel: TileKernel) -> None:
        kind = self.target.kind("cube" if any(map(is_on_cube, kernel.ops)) else "vector")
        with ascend_context():
            builder = Builder(module, kernel.name)
            arguments = {tensor: builder.argument(tensor) for tensor in kernel.arguments}
            cube, vector = CubeOps(builder, arguments), VectorOps(builder, kernel, arguments)

            def lower(op: TileOp) -> None:
                (cube if is_on_cube(op) else vector).lower(op)

            with vector.reporting(kind.count), builder.grid(kernel.grid, kind.count) as cores:
                _statements(builder, kernel.body, len(kernel.grid), lower)
            builder.finish(kind.name, cores, kernel.messages)


def _statements(
    builder: Builder, body: Iterable[Statement], depth: int, lower: Callable[[TileOp], None]
) -> None:
    for statement in body:
        if not isinstance(statement, Loop):
            lower(statement)
            continue
        starts, stops = bounds(statement.where, depth)
        first = builder.fold("maxsi", [*map(builder.index, starts), 0])
        last = builder.fold("minsi", [*map(builder.index, (*stops, statement.count))])
        with builder.loop(first, last) as builder.axes[depth]:
            _statements(builder, statement.body, depth + 1, lower)
