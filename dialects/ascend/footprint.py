"""How much on-chip memory a kernel needs, with what Huawei's compiler adds for itself."""

import math
from collections import Counter
from collections.abc import Iterator

from torch_mlir import ir

from npucc.dialects.ascend import memrefs, ops
from npucc.dialects.ascend.chip import BLOCK, REPEAT, MemorySpace
from npucc.dialects.ascend.instructions import ELEMENT_BITS

VIEWS = ("memref.reinterpret_cast", "memref.subview", "ascend.bitcast")


def nested_ops(block: ir.Block) -> Iterator[ir.OpView]:
    """Every op in program order, each before those inside it."""
    for op in block.operations:
        yield op
        for region in op.regions:
            for inner in region.blocks:
                yield from nested_ops(inner)


def allocation_of(view: ir.Value) -> ir.Value:
    """The buffer that a view looks into."""
    while isinstance(view, ir.OpResult) and view.owner.name != "memref.alloc":
        view = view.owner.operands[0]
    return view


def blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK) * BLOCK


def buffer_bytes(buffer: ir.Value) -> int:
    bits = math.prod(memrefs.shape_of(buffer)) * ELEMENT_BITS[memrefs.element_of(buffer)]
    return blocks(-(-bits // 8))


def _block_per_row(destination: ir.Value) -> int:
    """A broadcast along rows first spreads each element over a block, eight rows at a time."""
    *outer, _ = memrefs.shape_of(destination)
    return -(-math.prod(outer) // 8) * 8 * BLOCK


def _reduction_scratch(op: ops.Reduce) -> int:
    whole = buffer_bytes(allocation_of(op.source))
    *outer, length = memrefs.shape_of(op.source)
    if op.dim.value < len(outer):
        return whole
    per_row = math.prod(outer) * (REPEAT + BLOCK)
    if memrefs.element_of(op.source) != "f32" or op.function.value == "prod":
        return per_row if length * 4 > REPEAT else 2 * whole
    if ir.ShapedType.is_dynamic_size(length):
        return whole
    return max(whole // 2, per_row) if REPEAT < length * 4 <= 2 * REPEAT else whole // 2


def vendor_scratch(op: ir.OpView) -> int:
    """A bound on the temporary buffer that Huawei's compiler gives this op, in bytes."""
    match op:
        case ops.Reduce():
            return _reduction_scratch(op)
        case ops.Gather():
            return buffer_bytes(allocation_of(op.indices))
        case ops.Scan():
            return buffer_bytes(allocation_of(op.source))
        case ops.Sort():  # its places, and two copies of each element beside its place
            return 5 * buffer_bytes(op.source)
        case ops.Binary() | ops.Broadcast():
            *sources, destination = op.operands
            last = len(memrefs.shape_of(destination)) - 1
            spread = sum(last in memrefs.broadcast_dims(source, destination) for source in sources)
            return BLOCK + spread * _block_per_row(destination)
        case ops.Select():
            return 3 * BLOCK
    return 0


def claims(body: ir.Block) -> Iterator[tuple[ir.OpView, MemorySpace, int]]:
    """Each op that makes the kernel need more of a memory, and how many bytes it then needs.

    Buffers last until a barrier. The vendor's temporaries last for one op, so they share.
    """
    used, scratch = Counter[MemorySpace](), 0
    for op in nested_ops(body):
        if isinstance(op, ops.Barrier):
            used, scratch = Counter(), 0
        elif op.name == "memref.alloc" or isinstance(op, ops.TwoCopies):
            buffer = op.buffer if isinstance(op, ops.TwoCopies) else op.result
            space = MemorySpace(memrefs.space_of(buffer) or "")
            used[space] += buffer_bytes(buffer)
            yield op, space, used[space]
        elif (needed := blocks(vendor_scratch(op))) > scratch:
            used[MemorySpace.UNIFIED] += needed - scratch
            yield op, MemorySpace.UNIFIED, used[MemorySpace.UNIFIED]
            scratch = needed


def footprint(body: ir.Block) -> Counter[MemorySpace]:
    most: Counter[MemorySpace] = Counter()
    for _, space, nbytes in claims(body):
        most[space] = max(most[space], nbytes)
    return most
