"""A kernel's LLVM function: `i32 (ptr buffers, ptr sizes, i64 begin, i64 end, ptr scratch)`."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir.dialects.llvm import FunctionType

from npucc.dialects.dtypes import DType
from npucc.passes.cpu.builder import Value


def declare(module: ir.Module, name: str) -> ir.Operation:
    for dialect in ("cf", "llvm", "scf", "vector"):
        ir.Context.current.get_dialect_descriptor(dialect)  # which loads it
    signature = ir.Type.parse("!llvm.func<i32 (ptr, ptr, i64, i64, ptr)>")
    attributes = {"sym_name": ir.StringAttr.get(name), "function_type": ir.TypeAttr.get(signature)}
    with ir.InsertionPoint(module.body):
        return ir.Operation.create("llvm.func", attributes=attributes, regions=1)


def define(
    module: ir.Module, name: str, chip: str, features: Sequence[str]
) -> tuple[ir.Block, list[Value]]:
    """An empty function's body and arguments."""
    function = declare(module, name)
    # With no list at all, LLVM would take this machine's features and not the named CPU's.
    baseline = "sse2" if chip.startswith("x86") else "neon"
    listed = ", ".join(f'"+{each}"' for each in (baseline, *features))
    function.attributes["target_cpu"] = ir.StringAttr.get(chip)
    function.attributes["target_features"] = ir.Attribute.parse(
        f"#llvm.target_features<[{listed}]>"
    )
    signature = FunctionType(function.attributes["function_type"].value)
    block = ir.Block.create_at_start(function.regions[0], signature.inputs)
    dtypes = None, None, DType.I64, DType.I64, None
    return block, [Value(handle, dtype, 0, 0) for handle, dtype in zip(block.arguments, dtypes)]
