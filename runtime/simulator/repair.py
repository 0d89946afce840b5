"""Mends the cube kernels of format 1 that can overrun L0B."""

from torch_mlir import ir

from npucc.dialects.ascend.footprint import nested_ops


def with_whole_columns(source: str) -> str:
    """The kernel with each product over all of its right tile's columns, and the same lines."""
    # The `ascend` dialect stays unloaded, since its verifier refuses the kernel as it is.
    with ir.Context(load_on_create_dialects=["arith"]) as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(source)
        for op in list(nested_ops(module.body)):
            if op.name == "ascend.matmul":
                index, (columns, _) = ir.IndexType.get(), op.operands[1].type.shape
                op.operands[5] = ir.Operation.create(
                    "arith.constant",
                    [index],
                    attributes={"value": ir.IntegerAttr.get(index, columns)},
                    loc=op.location,
                    ip=ir.InsertionPoint(op),
                ).result
        return module.operation.get_asm(enable_debug_info=True)
