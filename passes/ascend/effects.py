"""What an op of a legalized kernel reads and writes."""

from collections.abc import Iterator

from torch_mlir import ir

from npucc.dialects.ascend import memrefs, ops
from npucc.dialects.ascend.footprint import VIEWS, allocation_of, nested_ops


def is_pure(op: ir.OpView) -> bool:
    return op.name in VIEWS or op.name.startswith("arith.")


def blocks_of(op: ir.OpView) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def with_nested(op: ir.OpView) -> Iterator[ir.OpView]:
    yield op
    for block in blocks_of(op):
        yield from nested_ops(block)


def buffers_of(op: ir.OpView) -> list[ir.Value]:
    return [allocation_of(each) for each in op.operands if memrefs.is_buffer(each)]


def written_by(op: ir.OpView) -> Iterator[ir.Value]:
    """Each buffer, once for each op in `op` that writes it."""
    for each in with_nested(op):
        writes = isinstance(each, ops.Transfer | ops.VectorInstruction | ops.Matmul)
        if writes or each.name == "memref.store":
            yield buffers_of(each)[-1]
