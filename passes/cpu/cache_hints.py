"""Which kernels move more than the caches hold, and which of their outputs go past the caches."""

from __future__ import annotations

from npucc.dialects.scalar import is_plain
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Space, Tensor
from npucc.dialects.tile import TileKernel, TileOp

_USABLE = 7 / 8  # of a cache, beside code, stacks and whatever else runs
_LARGE = 1 / 8  # of a cache: a smaller output pushes out little, and is soon read


def overflows_caches(kernel: TileKernel, target: Target) -> bool:
    """Tables and tied tensors are not counted, since a kernel may touch little of them."""
    accesses = (access for op in kernel.ops for access in (*op.reads, op.write))
    walked = {a.tensor for a in accesses if a.tensor.space is Space.GLOBAL and not a.lookups}
    nbytes = sum(tensor.typical_bytes for tensor in walked if not tensor.tied)
    return nbytes >= _USABLE * target.memories[-1].capacity


def uncached_outputs(kernel: TileKernel, target: Target) -> set[Tensor]:
    """Those that would be pushed out of the caches before anything could read them there."""
    if not overflows_caches(kernel, target):
        return set()
    fresh = (op.result for op in kernel.ops if op.result.space is Space.GLOBAL)
    least = _LARGE * target.memories[-1].capacity
    return {tensor for tensor in fresh if not tensor.tied and tensor.typical_bytes >= least}


def streamed_outputs(kernel: TileKernel, target: Target) -> set[Tensor]:
    """The uncached outputs that nothing reads, and that are written in whole lines."""
    cached = {tensor for op in kernel.ops for tensor in op.operands}
    cached |= {op.result for op in kernel.ops if not (is_copy_out(op) or is_aligned(op, target))}
    return uncached_outputs(kernel, target) - cached


def is_aligned(op: TileOp, target: Target) -> bool:
    """Whether it is a map that writes whole aligned vectors."""
    lanes = target.core.vector_bytes // 4
    return op.kind is Kind.MAP and all(x == 1 or x % lanes == 0 for x in op.result.layout)


def is_copy_out(op: TileOp) -> bool:
    """Whether it only moves bytes from the scratchpad to global memory."""
    if op.kind is not Kind.MAP or op.result.space is not Space.GLOBAL or not is_plain(op.term):
        return False
    source = op.term.detail.tensor
    return source.space is Space.SCRATCH and source.dtype is op.result.dtype
