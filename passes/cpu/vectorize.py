"""The `vectorize` pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from torch_mlir import ir
from torch_mlir.dialects.llvm import AtomicOrdering

from npucc.dialects import scalar
from npucc.dialects.attributes import integer
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index, bounds, product, unflatten
from npucc.dialects.reader import read_module
from npucc.dialects.scalar import Scalar
from npucc.dialects.targets import Target
from npucc.dialects.tile import ANY_COUNT, DataBound, Loop, Statement, TileKernel, TileOp
from npucc.dialects.writer import replace_body
from npucc.passes.base import Pass
from npucc.passes.cpu.builder import LlvmBuilder, Value
from npucc.passes.cpu.cache_hints import streamed_outputs
from npucc.passes.cpu.evaluator import BodyEmitter
from npucc.passes.cpu.functions import define
from npucc.passes.cpu.indices import Indices
from npucc.passes.cpu.loops import NestEmitter
from npucc.passes.cpu.memory import LINE_BYTES, MARGIN_BYTES, MemoryOps
from npucc.passes.cpu.nests import gather
from npucc.passes.cpu.pacing import Cursor, PacedNest, plan_cursors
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
    features = features_used(kernel, target)
    block, (buffers, sizes, begin, end, scratch) = define(
        module, kernel.name, target.chip, features
    )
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
    memory = MemoryOps(indices, bases, scratch, streamed_outputs(kernel, target))
    evaluator = BodyEmitter(memory, scratch, kernel.messages, target)

    steps = _steps(kernel, kernel.body, {}, target)
    # Products and sorts fetch for themselves.
    phases = [step for step in _leaves(steps) if isinstance(step, PacedNest)]
    is_paced = len(phases) == len([*_leaves(steps)])
    cursors = plan_cursors(phases, kernel, memory.streamed, target) if is_paced else {}

    def tile(number: Value, state: list[Value]) -> list[Value]:
        coordinates = unflatten(indices.bind(number, product(kernel.grid)), kernel.grid)
        indices.axes.update(enumerate(map(indices.value, coordinates)))
        _emit_steps(steps, evaluator, cursors)
        return state

    builder.loop(begin, end, 1, [], tile)
    if memory.streamed:
        builder.effect("llvm.fence", [], {"ordering": integer(AtomicOrdering.seq_cst)})
    builder.effect("llvm.return", [builder.load("llvm.load", DType.I32, 0, scratch)])


@dataclass(frozen=True)
class _Repeated:
    """A loop over the axis at `position`, and the steps of its body."""

    loop: Loop
    position: int
    steps: Sequence[_Step]


_Step = PacedNest | PackedProduct | MatrixVector | Sorter | _Repeated


def _steps(
    kernel: TileKernel, body: Sequence[Statement], loops: dict[int, Index], target: Target
) -> list[_Step]:
    steps: list[_Step] = []
    position = len(kernel.grid) + len(loops)
    for _, run in itertools.groupby(map(as_sorter, with_products(body, kernel, target)), key=type):
        group = list(run)
        nests = gather([step for step in group if isinstance(step, TileOp)])
        steps += (PacedNest.of(nest, target, loops) for nest in nests)
        for step in group:
            if isinstance(step, Loop):
                inner = _steps(kernel, step.body, loops | {position: step.count}, target)
                steps.append(_Repeated(step, position, inner))
            elif not isinstance(step, TileOp):
                steps.append(step)
    return steps


def _leaves(steps: Sequence[_Step]) -> Iterator[_Step]:
    for step in steps:
        yield from _leaves(step.steps) if isinstance(step, _Repeated) else [step]


def _emit_steps(
    steps: Sequence[_Step], evaluator: BodyEmitter, cursors: Mapping[PacedNest, Sequence[Cursor]]
) -> None:
    for step in steps:
        if isinstance(step, PacedNest):
            NestEmitter(step, evaluator, cursors.get(step, ())).emit()
        elif isinstance(step, PackedProduct):
            Microkernel(step, evaluator).emit()
        elif isinstance(step, _Repeated):
            _emit_loop(step, evaluator, partial(_emit_steps, step.steps, evaluator, cursors))
        else:
            step.emit(evaluator)


def _emit_loop(step: _Repeated, evaluator: BodyEmitter, emit_body: Callable[[], None]) -> None:
    indices, loop = evaluator.indices, step.loop

    def body(counter: Value, state: list[Value]) -> list[Value]:
        indices.axes[step.position] = counter
        emit_body()
        return state

    where = [*loop.where, *map(partial(_read, evaluator), loop.bounds)]
    starts, stops = bounds(where, step.position)
    first, last = indices.greatest([ZERO, *starts]), indices.least([loop.count, *stops])
    evaluator.builder.loop(first, last, 1, [], body)


def _read(evaluator: BodyEmitter, bound: DataBound) -> Index:
    """The bound as a condition, on a new axis that has the value of its data."""
    indices, tensor = evaluator.indices, bound.hidden

    def element(place: tuple[Index, ...]) -> Scalar:
        inside = (indices.bind(indices.least([at, n - 1]), n) for at, n in zip(place, tensor.shape))
        return scalar.read(tensor, list(inside)).cast(DType.I64)

    least = reduce(partial(scalar.apply, "min"), map(element, bound.places))
    return bound.position - indices.bind(evaluator.value(least), ANY_COUNT)
