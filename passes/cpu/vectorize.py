"""The `vectorize` pass."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from torch_mlir import ir
from torch_mlir.dialects.llvm import AtomicOrdering, FunctionType

from npucc.dialects import scalar
from npucc.dialects.attributes import integer
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index, bounds, product, unflatten
from npucc.dialects.reader import read_module
from npucc.dialects.scalar import Scalar
from npucc.dialects.targets import Target
from npucc.dialects.tile import ANY_COUNT, DataBound, Loop, TileKernel, TileOp
from npucc.dialects.writer import replace_body
from npucc.passes.base import Pass
from npucc.passes.cpu.builder import LlvmBuilder, Value
from npucc.passes.cpu.cache_hints import streamed_outputs
from npucc.passes.cpu.evaluator import BodyEmitter
from npucc.passes.cpu.indices import Indices
from npucc.passes.cpu.loops import NestEmitter
from npucc.passes.cpu.memory import LINE_BYTES, MARGIN_BYTES, MemoryOps
from npucc.passes.cpu.nests import gather
from npucc.passes.cpu.products.matching import PackedProduct, features_used, with_products
from npucc.passes.cpu.products.matrix_vector import MatrixVector
from npucc.passes.cpu.products.microkernel import Microkernel
from npucc.passes.cpu.sorting.sorter import Sorter, as_sorter
from npucc.passes.levels import TILES


@dataclass(frozen=True)
class Vectorize(Pass):
    """Turns each tile kernel into a function of vector loops, for a CPU.

        npu_tile.map %y[d1] <64> {        scf.for %i = 0 to 2 {
          %x[d1] * 2.0 }             ->     %0 = llvm.load ... : vector<8xf32>    // four times
                                            %1 = arith.mulf %0, %two
                                            llvm.store %1, ... }

    The function is `i32 (ptr buffers, ptr sizes, i64 begin, i64 end, ptr scratch)`. It runs the
    tiles from `begin` to `end`, and returns zero or the number of a failed check's message.
    """

    takes = (TILES,)
    target: Target

    def run(self, module: ir.Module) -> None:
        kernels = [unit for unit in read_module(module) if isinstance(unit, TileKernel)]
        replace_body(module)
        for kernel in kernels:
            emit_function(module, kernel, self.target)


def scratch_offsets(kernel: TileKernel) -> list[Index]:
    """Where each scratch buffer starts, and last how many bytes a thread needs."""
    lines = ((buffer.volume * buffer.dtype.bytes).ceil_div(LINE_BYTES) for buffer in kernel.scratch)
    *starts, end = (
        MARGIN_BYTES + x * LINE_BYTES for x in itertools.accumulate(lines, initial=ZERO)
    )
    return [*starts, end + MARGIN_BYTES]


def emit_function(module: ir.Module, kernel: TileKernel, target: Target) -> None:
    block, (buffers, sizes, begin, end, scratch) = _declare(module, kernel, target)
    builder = LlvmBuilder(block)
    indices = Indices(builder, sizes)
    bases = {}
    for number, tensor in enumerate(kernel.arguments):
        slot = builder.offset(buffers, builder.constant(number), DType.I64)
        bases[tensor] = builder.load("llvm.load", None, 0, slot)
    for tensor, offset in zip(kernel.scratch, scratch_offsets(kernel)):
        bases[tensor] = builder.offset(scratch, indices.value(offset), DType.I8)

    # The margin before the first buffer holds the status; loads that fail their guards land there.
    builder.store("llvm.store", builder.constant(0, DType.I32), scratch)
    memory = MemoryOps(indices, bases, scratch, streamed_outputs(kernel.ops, target))
    evaluator = BodyEmitter(memory, scratch, kernel.messages, target)

    def tile(number: Value, state: list[Value]) -> list[Value]:
        coordinates = unflatten(indices.bind(number, product(kernel.grid)), kernel.grid)
        indices.axes.update(enumerate(map(indices.value, coordinates)))
        _emit_steps(kernel, kernel.body, len(kernel.grid), evaluator, target)
        return state

    builder.loop(begin, end, 1, [], tile)
    if memory.streamed:
        builder.effect("llvm.fence", [], {"ordering": integer(AtomicOrdering.seq_cst)})
    builder.effect("llvm.return", [builder.load("llvm.load", DType.I32, 0, scratch)])


def _declare(module: ir.Module, kernel: TileKernel, target: Target) -> tuple[ir.Block, list[Value]]:
    """An empty kernel function's body and arguments."""
    for dialect in ("llvm", "scf", "vector"):
        ir.Context.current.get_dialect_descriptor(dialect)  # which loads it
    signature = FunctionType(ir.Type.parse("!llvm.func<i32 (ptr, ptr, i64, i64, ptr)>"))
    # With no list at all, LLVM would take this machine's features and not the named CPU's.
    baseline = "sse2" if target.chip.startswith("x86") else "neon"
    features = ", ".join(f'"+{name}"' for name in (baseline, *features_used(kernel, target)))
    attributes = {
        "sym_name": ir.StringAttr.get(kernel.name),
        "function_type": ir.TypeAttr.get(signature),
        "target_cpu": ir.StringAttr.get(target.chip),
        "target_features": ir.Attribute.parse(f"#llvm.target_features<[{features}]>"),
    }
    with ir.InsertionPoint(module.body):
        function = ir.Operation.create("llvm.func", attributes=attributes, regions=1)
    block = ir.Block.create_at_start(function.regions[0], signature.inputs)
    dtypes = None, None, DType.I64, DType.I64, None
    return block, [Value(handle, dtype, 0, 0) for handle, dtype in zip(block.arguments, dtypes)]


def _emit_steps(
    kernel: TileKernel,
    steps: Sequence[TileOp | Loop],
    depth: int,
    evaluator: BodyEmitter,
    target: Target,
) -> None:
    builder, indices = evaluator.builder, evaluator.indices
    for _, run in itertools.groupby(map(as_sorter, with_products(steps, kernel, target)), key=type):
        group = list(run)
        for nest in gather([step for step in group if isinstance(step, TileOp)], target):
            NestEmitter(nest, evaluator, target).emit()
        for found in (step for step in group if isinstance(step, PackedProduct)):
            Microkernel(found, evaluator).emit()
        for each in (step for step in group if isinstance(step, MatrixVector | Sorter)):
            each.emit(evaluator)
        for loop in (step for step in group if isinstance(step, Loop)):

            def body(counter: Value, state: list[Value], loop: Loop = loop) -> list[Value]:
                indices.axes[depth] = counter
                _emit_steps(kernel, loop.body, depth + 1, evaluator, target)
                return state

            starts, stops = bounds(
                [*loop.where, *map(partial(_read, evaluator), loop.bounds)], depth
            )
            first, last = indices.greatest([ZERO, *starts]), indices.least([loop.count, *stops])
            builder.loop(first, last, 1, [], body)


def _read(evaluator: BodyEmitter, bound: DataBound) -> Index:
    """The bound as a condition, on a new axis that has the value of its data."""
    indices, tensor = evaluator.indices, bound.hidden

    def element(place: tuple[Index, ...]) -> Scalar:
        inside = (indices.bind(indices.least([at, n - 1]), n) for at, n in zip(place, tensor.shape))
        return scalar.read(tensor, list(inside)).cast(DType.I64)

    least = reduce(partial(scalar.apply, "min"), map(element, bound.places))
    return bound.position - indices.bind(evaluator.value(least), ANY_COUNT)
