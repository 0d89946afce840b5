"""The `double-buffer` pass."""

from dataclasses import dataclass

from torch_mlir import ir

from npucc.dialects.ascend import memrefs, ops
from npucc.dialects.ascend.chip import MemorySpace
from npucc.dialects.ascend.footprint import allocation_of, buffer_bytes, footprint, nested_ops
from npucc.dialects.targets import Target
from npucc.passes.ascend.level import LEGALIZED
from npucc.passes.base import Pass

_OUTWARD = ops.Store | ops.Fixpipe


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

    A buffer of more than a quarter of its memory, such as a whole long row, keeps one copy. The
    cube's sums have a second copy if there is room, so that it need not wait for them to leave.
    """

    takes = (LEGALIZED,)
    target: Target

    def run(self, module: ir.Module) -> None:
        for function in module.body:
            body = function.regions[0].blocks[0]
            moved = [
                allocation_of(op.source if isinstance(op, _OUTWARD) else op.destination)
                for op in nested_ops(body)
                if isinstance(op, ops.Load | ops.LoadMatrix | _OUTWARD)
            ]
            for buffer in dict.fromkeys(moved):
                if _is_in_loop(buffer.owner) and self._has_room(buffer, body):
                    with ir.InsertionPoint.after(buffer.owner):
                        ops.TwoCopies(buffer)

    def _has_room(self, buffer: ir.Value, body: ir.Block) -> bool:
        space = MemorySpace(memrefs.space_of(buffer) or "")
        capacity = self.target.memory(space).capacity
        if space is MemorySpace.ACCUMULATOR:
            return footprint(body)[space] + buffer_bytes(buffer) <= capacity
        return 4 * buffer_bytes(buffer) <= capacity


def _is_in_loop(op: ir.Operation) -> bool:
    if op.parent.name == ops.EachHalf.OPERATION_NAME:
        return _is_in_loop(op.parent)
    return op.parent.name == "scf.for"
