"""The `emit-hivm` pass."""

from dataclasses import dataclass
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import arith, memref

from npucc.dialects.ascend import memrefs, ops
from npucc.dialects.ascend.chip import FRACTAL, MemorySpace
from npucc.dialects.ascend.footprint import nested_ops
from npucc.dialects.attributes import integer
from npucc.passes.ascend.builder import Number
from npucc.passes.ascend.level import LEGALIZED
from npucc.passes.base import Pass

_SPACES = {
    MemorySpace.GLOBAL: "gm",
    MemorySpace.UNIFIED: "ub",
    MemorySpace.L1: "cbuf",
    MemorySpace.ACCUMULATOR: "cc",
}
_CORE_TYPES = {"vector": "AIV", "cube": "AIC", "mix": "MIX"}
_IN_FRACTALS = (
    MemorySpace.L1,
    MemorySpace.ACCUMULATOR,
)  # a matrix lies there as columns of fractals
_NARROWING = {"f16": "F322F16", "bf16": "F322BF16"}

Spelling = tuple[str, dict[str, ir.Attribute]]


@dataclass(frozen=True)
class EmitHivm(Pass):
    """Spell each `ascend` op as the one op of Huawei's HIVM dialect that it stands for.

        "ascend.binary"(%a, %b, %c) {function = "add"} : (memref<64xf32, "ub">, ...) -> ()

    becomes

        "hivm.hir.vadd"(%a, %b, %c) {...} : (memref<64xf32, #hivm.address_space<ub>>, ...) -> ()
    """

    takes = (LEGALIZED,)

    def run(self, module: ir.Module) -> None:
        module.context.allow_unregistered_dialects = True
        for function in module.body:
            body = function.regions[0].blocks[0]
            for op in list(nested_ops(body)):
                with ir.InsertionPoint(op), op.location:
                    if isinstance(op, ops.EachHalf):
                        _inline(op)
                    elif isinstance(op, ops.Instruction):
                        _respell(op)
            for op in list(nested_ops(body)):
                if op.name == "memref.subview" and memrefs.space_of(op.result) in _IN_FRACTALS:
                    op.erase()  # its users have views of their own by now
            results = [result for op in nested_ops(body) for result in op.results]
            for value in filter(memrefs.is_buffer, [*body.arguments, *results]):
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
    type_, space = value.type, _SPACES[MemorySpace(memrefs.space_of(value) or "")]
    attribute = _opaque("hivm", "address_space", space)
    shape, layout = type_.shape, type_.layout
    is_view = isinstance(layout, ir.StridedLayoutAttr)
    if memrefs.space_of(value) in _IN_FRACTALS and not is_view and not memrefs.is_bias(value):
        (rows, columns), width = shape, memrefs.fractal_width(value)
        shape, layout = [columns // width, rows // FRACTAL, FRACTAL, width], None
    return ir.MemRefType.get_unchecked(shape, type_.element_type, layout, attribute)


def _index(number: Number) -> ir.Value:
    return arith.constant(ir.IndexType.get(), number) if isinstance(number, int) else number


def _sizes(view: ir.Value) -> list[Number]:
    return [
        memref.dim(view, _index(dim)) if ir.ShapedType.is_dynamic_size(size) else size
        for dim, size in enumerate(memrefs.shape_of(view))
    ]


def _view(buffer: ir.Value, offset: Number, sizes: list[Number], strides: list[int]) -> ir.Value:
    unknown, of = ir.ShapedType.get_dynamic_size(), buffer.type
    shape = [size if isinstance(size, int) else unknown for size in sizes]
    layout = ir.StridedLayoutAttr.get(unknown, strides)
    type_ = ir.MemRefType.get(shape, of.element_type, layout, of.memory_space)
    dynamic = [size for size in sizes if not isinstance(size, int)]
    parts: tuple[Any, ...] = [_index(offset)], dynamic, [], [unknown], shape, strides
    return memref.ReinterpretCastOp(type_, buffer, *parts).result


def _fractals_of(part: ir.Value, matrix: ir.Value) -> ir.Value:
    """What a matrix covers of a tile or of its subview. Rows run on from fractal to fractal."""
    if getattr(subview := part.owner, "name", None) != "memref.subview":
        return part
    if not any(starts := subview.attributes["static_offsets"]):
        return subview.operands[0]  # the library takes the sizes from the other operand
    tile, *dynamic = subview.operands
    row, column = (
        dynamic.pop(0) if ir.ShapedType.is_dynamic_size(start) else _index(start)
        for start in starts
    )
    rows, width = memrefs.shape_of(tile)[0], memrefs.fractal_width(tile)
    offset = arith.addi(arith.muli(column, _index(rows)), arith.muli(row, _index(width)))
    down, across = (
        -(-size // side) if isinstance(size, int) else arith.ceildivsi(size, _index(side))
        for size, side in zip(_sizes(matrix), (FRACTAL, width))
    )
    strides = [rows * width, FRACTAL * width, width, 1]
    return _view(tile, offset, [across, down, FRACTAL, width], strides)


def _inline(op: ops.EachHalf) -> None:
    """Huawei's compiler sorts the ops by core again, into a function for each kind."""
    block, i64 = op.body.blocks[0], ir.IntegerType.get_signless(64)
    half = ir.Operation.create("hivm.hir.get_sub_block_idx", [i64]).result
    block.arguments[0].replace_all_uses_with(arith.index_cast(ir.IndexType.get(), half))
    for inner in list(block.operations):
        inner.move_before(op)
    op.erase()


def _mark_entry(function: ir.OpView, body: ir.Block) -> None:
    attributes = function.attributes
    core_type = _CORE_TYPES[attributes["ascend.core_type"].value]
    for name in [name for name in attributes if name.startswith("ascend.")]:
        del attributes[name]
    if core_type == "MIX":
        _add_sync_address(function, body)
    signature = ir.FunctionType.get([argument.type for argument in body.arguments], [])
    attributes["function_type"] = ir.TypeAttr.get(signature)
    attributes["hacc.entry"] = ir.UnitAttr.get()
    attributes["hacc.function_kind"] = _opaque("hacc", "function_kind", "DEVICE")
    attributes["hivm.func_core_type"] = _opaque("hivm", "func_core_type", core_type)


def _add_sync_address(function: ir.OpView, body: ir.Block) -> None:
    """The flags between cores need an address from the runtime, here as the last argument."""
    others = [ir.DictAttr.get({}) for _ in body.arguments]
    body.add_argument(ir.IntegerType.get_signless(64), function.location)
    marked = ir.DictAttr.get({"hacc.arg_type": _opaque("hacc", "arg_type", "ffts_base_address")})
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([*others, marked])


def _respell(op: ir.OpView) -> None:
    name, attributes = _spelling(op)
    operands = list(op.operands)
    if isinstance(op, ops.Arange):
        operands = [op.destination, op.start, op.step]
    elif isinstance(op, ops.Load):
        operands = [op.source, op.destination, op.padding]
    elif isinstance(op, ops.LoadMatrix) and memrefs.is_bias(op.destination):
        pitch = memrefs.shape_of(op.destination)[1]
        operands[1] = _view(op.destination, 0, _sizes(op.source), [pitch, 1])
    elif isinstance(op, ops.LoadMatrix):
        operands[1] = _fractals_of(op.destination, op.source)
    elif isinstance(op, ops.Fixpipe):
        operands[0] = _fractals_of(op.source, op.destination)
    elif isinstance(op, ops.Matmul):
        operands[6:] = reversed(operands[6:])  # the bias comes after the accumulator
    types = [result.type for result in op.results]
    new = ir.Operation.create(name, types, operands, attributes, ip=ir.InsertionPoint(op))
    for old, result in zip(op.results, new.results):
        old.replace_all_uses_with(result)
    op.erase()


def _spelling(op: ir.OpView) -> Spelling:
    match op:
        case ops.CoreId():
            return "hivm.hir.get_block_idx", {}
        case ops.Barrier():
            return "hivm.hir.pipe_barrier", {"pipe": _opaque("hivm", "pipe", "PIPE_ALL")}
        case ops.TwoCopies():
            copies = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 2)
            return "annotation.mark", {"hivm.multi_buffer": copies}
        case ops.Bitcast() | ops.Store() | ops.Copy():
            return op.name.replace("ascend.", "hivm.hir."), {}
        case ops.Load():
            return "hivm.hir.load", _segments(1, 1, 0, 1, 0, 0)
        case ops.LoadMatrix() if memrefs.is_bias(op.destination):
            return "hivm.hir.load", _segments(1, 1, 0, 0, 0, 0)
        case ops.LoadMatrix():
            return "hivm.hir.nd2nz", _segments(1, 1, 0, 0) | {"dst_continuous": ir.UnitAttr.get()}
        case ops.Fixpipe():
            return "hivm.hir.fixpipe", _segments(1, 1, 0, 0) | _fixpipe_modes(op)
        case ops.Unary():
            return f"hivm.hir.v{op.function.value}", _segments(1, 1, 0)
        case ops.Binary():
            dims = memrefs.broadcast_dims(op.lhs, op.destination)
            dims += memrefs.broadcast_dims(op.rhs, op.destination)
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
            dims = memrefs.broadcast_dims(op.source, op.destination)
            return "hivm.hir.vbrc", {"broadcast_dims": _dims(dims)}
        case ops.Arange():
            return "hivm.hir.varange", _segments(1, 1, 1)
        case ops.Gather():
            return "hivm.hir.vgather", {}
        case ops.Transpose():
            return "hivm.hir.vtranspose", {"permutation": _dims([1, 0])}
        case ops.Reduce():
            function, dims = _opaque("hivm", "reduce_op", op.function.value), _dims([op.dim.value])
            return "hivm.hir.vreduce", _segments(1, 1, 0, 0) | {
                "arith": function,
                "reduce_dims": dims,
            }
        case ops.Sort():
            order = {"descending": ir.BoolAttr.get(True), "sort_axis": integer(0)}
            return "hivm.hir.vsort", _segments(1, 1, 0) | order
        case ops.Scan():
            forward = {"cum_dims": _dims([op.dim.value]), "reverse": ir.BoolAttr.get(False)}
            return f"hivm.hir.vcum{op.function.value}", forward
    biases = int(op.product.bias is not None)
    return "hivm.hir.mmadL1", _segments(1, 1, 1, 1, 1, 1, 1, 0, 0, biases) | _matmul_modes(op)


def _fixpipe_modes(op: ops.Fixpipe) -> dict[str, ir.Attribute]:
    modes = {"dma_mode": _opaque("hivm", "dma_mode", "nz2nd")}
    if narrowing := _NARROWING.get(memrefs.element_of(op.destination)):
        modes["pre_quant"] = _opaque("hivm", "fixpipe_pre_quant_mode", narrowing)
    if "relu" in op.attributes:
        modes["pre_relu"] = _opaque("hivm", "fixpipe_pre_relu_mode", "NORMAL_RELU")
    return modes


def _cast_modes(op: ops.Cast) -> dict[str, ir.Attribute]:
    rounding = "truncwithoverflow" if op.rounding.value == "wrap" else op.rounding.value
    unsigned = "ui8" in (memrefs.element_of(op.source), memrefs.element_of(op.destination))
    return {
        "round_mode": _opaque("hivm", "round_mode", rounding),
        "cast": _opaque("hivm", "cast", "cast_unsigned" if unsigned else "cast_signed"),
    }


def _matmul_modes(op: ops.Matmul) -> dict[str, ir.Attribute]:
    flags = zip(("a_transpose", "b_transpose"), op.transposed)
    modes = {name: ir.UnitAttr.get() for name, flag in flags if flag.value}
    # Without this the vendor's pipeline tries to add a fixpipe of its own, and crashes on memrefs.
    return modes | {"fixpipe_for_result_already_inserted": ir.BoolAttr.get(True)}
