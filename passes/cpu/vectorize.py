"""The `vectorize` pass."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects.llvm import AtomicOrdering

from npucc.dialects.attributes import integer
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, product, total, unflatten
from npucc.dialects.reader import read_module
from npucc.dialects.targets import Target
from npucc.dialects.tile import Loop, TileKernel, TileOp
from npucc.dialects.writer import replace_body
from npucc.passes.base import Pass
from npucc.passes.contract.microkernel import Microkernel
from npucc.passes.contract.products import Product, with_products
from npucc.passes.cpu.builder import Builder, Value
from npucc.passes.cpu.evaluator import Evaluator
from npucc.passes.cpu.indices import Indices
from npucc.passes.cpu.loops import NestEmitter
from npucc.passes.cpu.memory import LINE_BYTES, MARGIN_BYTES, Memory
from npucc.passes.cpu.nests import gather
from npucc.passes.cpu.prefetching import streamed_outputs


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

    target: Target

    def run(self, module: ir.Module) -> None:
        kernels = [unit for unit in read_module(module) if isinstance(unit, TileKernel)]
        replace_body(module)
        for kernel in kernels:
            emit_function(module, kernel, self.target)


def messages(kernel: TileKernel) -> tuple[str, ...]:
    checks = (node for op in kernel.ops for node in op.nodes if node.op == "check")
    return tuple(dict.fromkeys(check.detail.message for check in checks))


def scratch_offsets(kernel: TileKernel) -> list[Index]:
    """Where each scratch buffer starts, and last how many bytes a thread needs."""
    sizes = ((t.volume * t.dtype.bytes).ceil_div(LINE_BYTES) * LINE_BYTES for t in kernel.scratch)
    *starts, end = itertools.accumulate(
        sizes, lambda a, b: total((a, b)), initial=Index.of(MARGIN_BYTES)
    )
    return [*starts, end + MARGIN_BYTES]


def emit_function(module: ir.Module, kernel: TileKernel, target: Target) -> None:
    for dialect in ("llvm", "scf", "vector"):
        ir.Context.current.dialects[dialect]
    signature = ir.Type.parse("!llvm.func<i32 (ptr, ptr, i64, i64, ptr)>")
    baseline = "sse2" if target.cpu.startswith("x86") else "neon"
    attributes = {
        "sym_name": ir.StringAttr.get(kernel.name),
        "function_type": ir.TypeAttr.get(signature),
        "target_cpu": ir.StringAttr.get(target.cpu),
        # With no list at all, LLVM would take this machine's features and not the named CPU's.
        "target_features": ir.Attribute.parse(f'#llvm.target_features<["+{baseline}"]>'),
    }
    function = ir.Operation.create(
        "llvm.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body)
    )
    dtypes = [None, None, DType.I64, DType.I64, None]
    types = [
        ir.Type.parse("!llvm.ptr") if dtype is None else ir.IntegerType.get_signless(64)
        for dtype in dtypes
    ]
    block = ir.Block.create_at_start(function.regions[0], types)
    buffers, sizes, begin, end, scratch = (
        Value(a, d, 0, 0) for a, d in zip(block.arguments, dtypes)
    )

    builder = Builder(block)
    indices = Indices(builder, sizes)
    bases = {
        tensor: builder.load(
            "llvm.load", None, 0, builder.offset(buffers, builder.constant(n), DType.I64)
        )
        for n, tensor in enumerate(kernel.arguments)
    }
    for tensor, offset in zip(kernel.scratch, scratch_offsets(kernel)):
        bases[tensor] = builder.offset(scratch, indices.value(offset), DType.I8)
    # The margin before the first buffer holds the status; loads that fail their guards land there.
    builder.store("llvm.store", builder.constant(0, DType.I32), scratch)
    streamed = streamed_outputs(kernel.ops, target)
    evaluator = Evaluator(
        Memory(indices, bases, scratch, streamed), scratch, messages(kernel), target
    )

    def tile(number: Value, state: list[Value]) -> list[Value]:
        coordinates = unflatten(indices.bind(number, product(kernel.grid)), kernel.grid)
        indices.axes.update(enumerate(map(indices.value, coordinates)))
        _emit_steps(kernel, kernel.body, len(kernel.grid), evaluator, target)
        return state

    builder.loop(begin, end, 1, [], tile)
    if streamed:
        builder.effect("llvm.fence", [], {"ordering": integer(AtomicOrdering.seq_cst)})
    builder.effect("llvm.return", [builder.load("llvm.load", DType.I32, 0, scratch)])


def _emit_steps(
    kernel: TileKernel,
    steps: Sequence[TileOp | Loop],
    depth: int,
    evaluator: Evaluator,
    target: Target,
) -> None:
    builder, indices = evaluator.builder, evaluator.indices
    for _, run in itertools.groupby(with_products(steps, kernel, target), key=type):
        group = list(run)
        for nest in gather([step for step in group if isinstance(step, TileOp)], target):
            NestEmitter(nest, evaluator, target).emit()
        for found in (step for step in group if isinstance(step, Product)):
            Microkernel(found, evaluator).emit()
        for loop in (step for step in group if isinstance(step, Loop)):

            def body(counter: Value, state: list[Value], loop: Loop = loop) -> list[Value]:
                indices.axes[depth] = counter
                _emit_steps(kernel, loop.body, depth + 1, evaluator, target)
                return state

            builder.loop(builder.constant(0), indices.value(loop.count), 1, [], body)
