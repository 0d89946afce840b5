"""The `double-buffer` pass."""

from dataclasses import dataclass

from torch_mlir import ir

from npucc.dialects.ascend import ops
from npucc.dialects.ascend.footprint import allocation_of, buffer_bytes, nested_ops
from npucc.dialects.targets import Target
from npucc.passes.base import Pass


@dataclass(frozen=True)
class DoubleBuffer(Pass):
    """Mark the buffers that a loop loads or stores, so that DMA overlaps the next tile's work.

        scf.for ... {
          %tile = memref.alloc() : memref<512xf32, "ub">
          "ascend.load"(%x, %c0, %tile)

    becomes

        scf.for ... {
          %tile = memref.alloc() : memref<512xf32, "ub">
          "ascend.double_buffer"(%tile)
          "ascend.load"(%x, %c0, %tile)

    A buffer of more than a quarter of its memory, such as a whole long row, keeps one copy.
    """

    target: Target

    def run(self, module: ir.Module) -> None:
        moved = [
            allocation_of(op.source if isinstance(op, ops.Store) else op.destination)
            for op in nested_ops(module.body)
            if isinstance(op, ops.Load | ops.LoadMatrix | ops.Store)
        ]
        for buffer in dict.fromkeys(moved):
            capacity = self.target.memory(ops.space_of(buffer) or "").capacity
            if buffer.owner.parent.name == "scf.for" and 4 * buffer_bytes(buffer) <= capacity:
                with ir.InsertionPoint.after(buffer.owner):
                    ops.DoubleBuffer(buffer)
