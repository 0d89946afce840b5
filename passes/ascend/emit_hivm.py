"""The `emit-hivm` pass."""

from dataclasses import dataclass

from torch_mlir import ir

from npucc.dialects.ascend import ops
from npucc.dialects.ascend.chip import FRACTAL, Space
from npucc.dialects.ascend.footprint import nested_ops
from npucc.dialects.ascend.instructions import per_block
from npucc.passes.base import Pass

_SPACES = {Space.GLOBAL: "gm", Space.UNIFIED: "ub", Space.L1: "cbuf", Space.ACCUMULATOR: "cc"}
_CORE_TYPES = {"vector": "AIV", "cube": "AIC"}

Spelling = tuple[str, dict[str, ir.Attribute]]


@dataclass(frozen=True)
class EmitHivm(Pass):
    """Spell each `ascend` op as the one op of Huawei's HIVM dialect that it stands for.

        "ascend.binary"(%a, %b, %c) {function = "add"} : (memref<64xf32, "ub">, ...) -> ()

    becomes

        "hivm.hir.vadd"(%a, %b, %c) {...} : (memref<64xf32, #hivm.address_space<ub>>, ...) -> ()
    """

    def run(self, module: ir.Module) -> None:
        module.context.allow_unregistered_dialects = True
        for function in module.body:
            body = function.regions[0].blocks[0]
            for op in list(nested_ops(body)):
                if isinstance(op, ops.Instruction):
                    _respell(op)
            results = [result for op in nested_ops(body) for result in op.results]
            for value in filter(ops.is_buffer, [*body.arguments, *results]):
                value.set_type(_in_vendor_space(value))
            _mark_entry(function, body)


def _opaque(dialect: str, name: str, value: str) -> ir.Attribute:
    return ir.OpaqueAttr.get(dialect, f"{name}<{value}>".encode(), ir.NoneType.get())


def _segments(*counts: int) -> dict[str, ir.Attribute]:
    return {"operandSegmentSizes": ir.DenseI32ArrayAttr.get(list(counts))}


def _dims(dims: list[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get(dims)


def _in_vendor_space(value: ir.Value) -> ir.Type:
    """Unchecked, because MLIR refuses a memory space from a dialect that it does not know."""
    type_, space = value.type, _SPACES[Space(ops.space_of(value) or "")]
    attribute = _opaque("hivm", "address_space", space)
    shape, layout = type_.shape, type_.layout
    if ops.space_of(value) == Space.L1:  # a matrix lies there as columns of fractals
        (rows, columns), width = shape, per_block(ops.element_of(value))
        shape, layout = [columns // width, rows // FRACTAL, FRACTAL, width], None
    return ir.MemRefType.get_unchecked(shape, type_.element_type, layout, attribute)


def _mark_entry(function: ir.OpView, body: ir.Block) -> None:
    attributes = function.attributes
    core_type = _CORE_TYPES[attributes["ascend.core_type"].value]
    for name in [name for name in attributes if name.startswith("ascend.")]:
        del attributes[name]
    signature = ir.FunctionType.get([argument.type for argument in body.arguments], [])
    attributes["function_type"] = ir.TypeAttr.get(signature)
    attributes["hacc.entry"] = ir.UnitAttr.get()
    attributes["hacc.function_kind"] = _opaque("hacc", "function_kind", "DEVICE")
    attributes["hivm.func_core_type"] = _opaque("hivm", "func_core_type", core_type)


def _respell(op: ir.OpView) -> None:
    name, attributes = _spelling(op)
    operands = list(op.operands)
    if isinstance(op, ops.Arange):
        operands = [op.destination, op.start, op.step]
    elif isinstance(op, ops.Load):
        operands = [op.source, op.destination, op.padding]
    types = [result.type for result in op.results]
    new = ir.Operation.create(name, types, operands, attributes, ip=ir.InsertionPoint(op))
    for old, result in zip(op.results, new.results):
        old.replace_all_uses_with(result)
    op.erase()


def _spelling(op: ir.OpView) -> Spelling:
    match op:
        case ops.CoreId():
            return "hivm.hir.get_block_idx", {}
        case ops.DoubleBuffer():
            copies = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 2)
            return "annotation.mark", {"hivm.multi_buffer": copies}
        case ops.Bitcast() | ops.Store() | ops.Copy():
            return op.name.replace("ascend.", "hivm.hir."), {}
        case ops.Load():
            return "hivm.hir.load", _segments(1, 1, 0, 1, 0, 0)
        case ops.LoadMatrix():
            return "hivm.hir.nd2nz", _segments(1, 1, 0, 0) | {"dst_continuous": ir.UnitAttr.get()}
        case ops.Fixpipe():
            rows = _opaque("hivm", "dma_mode", "nz2nd")
            return "hivm.hir.fixpipe", _segments(1, 1, 0, 0) | {"dma_mode": rows}
        case ops.Unary():
            return f"hivm.hir.v{op.function.value}", _segments(1, 1, 0)
        case ops.Binary():
            dims = ops.broadcast_dims(op.lhs, op.destination)
            dims += ops.broadcast_dims(op.rhs, op.destination)
            counts = (2, 1) if op.function.value == "mod" else (2, 1, 0)
            return f"hivm.hir.v{op.function.value}", _segments(*counts) | {"broadcast": _dims(dims)}
        case ops.Compare():
            mode = _opaque("hivm", "compare_mode", op.function.value)
            return "hivm.hir.vcmp", _segments(2, 1) | {"compare_mode": mode}
        case ops.Select():
            return "hivm.hir.vsel", _segments(3, 1, 0)
        case ops.Cast():
            return "hivm.hir.vcast", _segments(1, 1, 0) | _cast_modes(op)
        case ops.Broadcast():
            dims = ops.broadcast_dims(op.source, op.destination)
            return "hivm.hir.vbrc", {"broadcast_dims": _dims(dims)}
        case ops.Arange():
            return "hivm.hir.varange", _segments(1, 1, 1)
        case ops.Gather():
            return "hivm.hir.vgather", {}
        case ops.Reduce():
            function, dims = _opaque("hivm", "reduce_op", op.function.value), _dims([op.dim.value])
            return "hivm.hir.vreduce", _segments(1, 1, 0, 0) | {
                "arith": function,
                "reduce_dims": dims,
            }
        case ops.Scan():
            forward = {"cum_dims": _dims([op.dim.value]), "reverse": ir.BoolAttr.get(False)}
            return f"hivm.hir.vcum{op.function.value}", forward
    return "hivm.hir.mmadL1", _segments(1, 1, 1, 1, 1, 1, 1, 0, 0, 0) | _matmul_modes(op)


def _cast_modes(op: ops.Cast) -> dict[str, ir.Attribute]:
    rounding = "truncwithoverflow" if op.rounding.value == "wrap" else op.rounding.value
    unsigned = "ui8" in (ops.element_of(op.source), ops.element_of(op.destination))
    return {
        "round_mode": _opaque("hivm", "round_mode", rounding),
        "cast": _opaque("hivm", "cast", "cast_unsigned" if unsigned else "cast_signed"),
    }


def _matmul_modes(op: ops.Matmul) -> dict[str, ir.Attribute]:
    flags = zip(("a_transpose", "b_transpose"), op.transposed)
    modes = {name: ir.UnitAttr.get() for name, flag in flags if flag.value}
    # Without this the vendor's pipeline tries to add a fixpipe of its own, and crashes on memrefs.
    return modes | {"fixpipe_for_result_already_inserted": ir.BoolAttr.get(True)}
