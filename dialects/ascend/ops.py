"""The `ascend` dialect: each op is one instruction of Huawei's HIVM.

A kernel is a function that every core runs. Its buffers are flat memrefs in a `MemorySpace`, and
its operands are strided views of them. Loops and scalar arithmetic are `scf`, `arith` and `memref`
ops. An op's last operand is the one that it writes.

In a function whose `ascend.core_type` is "mix", a block of one cube core and two vector cores runs
the kernel, and what the vector cores do is inside `each_half`.
"""

# mypy: disable-error-code="call-arg, name-defined"

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects.ext import Operand, Result

from npucc.dialects.ascend import cube, instructions, memrefs
from npucc.dialects.ascend.chip import BIAS_COLUMNS, BLOCK, FRACTAL, MemorySpace
from npucc.dialects.ascend.memrefs import (
    Problems,
    element_bytes,
    element_of,
    is_bias,
    is_buffer,
    longest_transposed,
    may_overrun_l0b,
    shape_of,
    space_of,
)
from npucc.dialects.context import context


def runs_on_cube(op: ir.OpView) -> bool:
    return isinstance(op, LoadMatrix | Matmul | Fixpipe)


def misplaced(op: ir.OpView, on_cube: bool) -> Problems:
    """Huawei's compiler takes any op anywhere, and decides for itself which core runs it."""
    parent, in_half = op.operation.parent, False
    while parent is not None and parent.name != "func.func":
        parent, in_half = parent.parent, in_half or parent.name == EachHalf.OPERATION_NAME
    if parent is None or "ascend.core_type" not in parent.attributes:
        return
    core_type = parent.attributes["ascend.core_type"].value
    if isinstance(op, EachHalf):
        if in_half or core_type != "mix":
            yield 'belongs on the cube\'s side of a "mix" kernel'
    elif on_cube != (core_type != "vector" and not in_half):
        yield f"runs only on a {'cube' if on_cube else 'vector'} core"


class Ascend(ext.Dialect, name="ascend"):
    pass


@contextmanager
def ascend_context() -> Iterator[None]:
    """Enter a context that has all the dialects of a legalized kernel."""
    with context(Ascend) as current:
        for name in ("scf", "memref"):
            current.get_dialect_descriptor(name)
        yield


class Instruction(Ascend.Operation):
    """Verified by reporting the first of its `problems`."""

    def problems(self) -> Problems:
        yield from ()

    def verify_invariants(self) -> bool:
        problem = next(self.problems(), None)
        if problem is None and not isinstance(self, CoreId | TwoCopies | Bitcast):
            problem = next(misplaced(self, runs_on_cube(self)), None)
        if problem is not None:
            self.location.emit_error(f"'{self.operation.name}' op {problem}")
        return problem is None


class VectorInstruction(Instruction):
    """Runs on the vector unit, which reaches the unified buffer alone."""

    def vector_problems(self) -> Problems:
        yield from ()

    def problems(self) -> Problems:
        *sources, destination = self.operation.operands
        yield from memrefs.in_space(MemorySpace.UNIFIED, *filter(is_buffer, sources), destination)
        yield from self.vector_problems()


class CoreId(Instruction, name="core_id"):
    """The number of the core that runs this, or of its block in a "mix" kernel."""

    number: Result[Any]


class EachHalf(Instruction, name="each_half", traits=[ir.NoTerminatorTrait]):
    """Both vector cores of a block run the region, whose argument is 0 for one and 1 for the other.

    Each has its own copy of every "ub" buffer, wherever that is allocated. Huawei's compiler puts
    flags between the cube's and the vector cores' uses of one argument, unless both only read it,
    so these happen in the order of the text. Nothing orders one vector core against the other.
    """

    body: ir.Region

    def problems(self) -> Problems:
        if [[str(each.type) for each in block.arguments] for block in self.body] != [["index"]]:
            yield "needs one block, whose argument is an index"


class Barrier(Instruction, name="barrier"):
    """Waits for all of the core's pipes. The buffers before it are then free."""

    def problems(self) -> Problems:
        earlier = itertools.takewhile(lambda op: op != self, self.operation.block.operations)
        if self.parent.name != "func.func" or any(op.name == "memref.alloc" for op in earlier):
            yield "must be in no loop or branch, and in the scope of no buffer"


class TwoCopies(Instruction, name="double_buffer"):
    """Marks a buffer whose loop alternates between two copies, so that the pipes overlap."""

    buffer: Operand[ir.MemRefType]

    def problems(self) -> Problems:
        if getattr(self.buffer.owner, "name", None) != "memref.alloc":
            yield "marks the result of a memref.alloc"


class Bitcast(Instruction, name="bitcast"):
    """The same memory as elements of another type."""

    source: Operand[ir.MemRefType]
    view: Result[ir.MemRefType]

    def problems(self) -> Problems:
        if {element_of(self.source), element_of(self.view)} != {"f32", "i32"}:
            yield "converts between f32 and i32"


class Transfer(Instruction):
    """Moves elements from one memory to another."""

    def route_problems(self, start: MemorySpace, end: MemorySpace) -> Problems:
        source, *_, destination = self.operation.operands
        if (space_of(source), space_of(destination)) != (start, end):
            yield f'has no route from "{space_of(source)}" to "{space_of(destination)}"'
        if end is not MemorySpace.L1:
            yield from memrefs.same_shape(source, destination)
        if start is not MemorySpace.ACCUMULATOR:
            yield from memrefs.same_element(source, destination)
        if element_of(source) == "i1":
            yield "has no i1 form"


class Load(Transfer, name="load"):
    """DMA from global memory. Each row lands `padding` elements past the start of a block."""

    source: Operand[ir.MemRefType]
    padding: Operand[ir.IndexType]
    destination: Operand[ir.MemRefType]

    def problems(self) -> Problems:
        return self.route_problems(MemorySpace.GLOBAL, MemorySpace.UNIFIED)


class Store(Transfer, name="store"):
    """DMA to global memory."""

    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]

    def problems(self) -> Problems:
        return self.route_problems(MemorySpace.UNIFIED, MemorySpace.GLOBAL)


class Copy(Transfer, name="copy"):
    """A copy between views of the unified buffer."""

    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]

    def problems(self) -> Problems:
        return self.route_problems(MemorySpace.UNIFIED, MemorySpace.UNIFIED)


class LoadMatrix(Transfer, name="load_matrix"):
    """DMA from global memory to the top left corner of a tile in L1, or of a subview of one.

    The rows may be any distance apart. Each one's last block is filled up with zeros, unless the
    destination is a bias.
    """

    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]

    def problems(self) -> Problems:
        yield from self.route_problems(MemorySpace.GLOBAL, MemorySpace.L1)
        yield from memrefs.matrices(self.source, self.destination)
        yield from memrefs.contiguous_rows(self.source)
        if not is_bias(self.destination):
            yield from memrefs.of_element(instructions.MATMUL, self.source)
            yield from memrefs.part_of_tile(self.destination)
        elif shape_of(self.destination)[1] % FRACTAL or shape_of(self.source)[0] != 1:
            yield f"loads a bias as one row, into a multiple of {FRACTAL} columns"


class Fixpipe(Transfer, name="fixpipe"):
    """DMA from a part of the cube's accumulator to global memory, which may round to 16 bits.

    With the unit attribute `relu`, it stores zero for what is negative.
    """

    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]

    def problems(self) -> Problems:
        yield from self.route_problems(MemorySpace.ACCUMULATOR, MemorySpace.GLOBAL)
        yield from memrefs.matrices(self.source, self.destination)
        yield from memrefs.contiguous_rows(self.destination)
        yield from memrefs.part_of_tile(self.source)
        yield from memrefs.of_element(instructions.FIXPIPE, self.source)
        sums, stored = element_of(self.source), element_of(self.destination)
        if stored not in instructions.FIXPIPE[sums]:
            yield f"has no conversion from {sums} to {stored}"


class Unary(VectorInstruction, name="unary"):
    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]
    function: ir.StringAttr

    def vector_problems(self) -> Problems:
        yield from memrefs.has_form(instructions.UNARY, self.function, self.source)
        yield from memrefs.same_element(self.source, self.destination)
        yield from memrefs.same_shape(self.source, self.destination)


class Binary(VectorInstruction, name="binary"):
    """Either operand may have dimensions of one, which broadcast."""

    lhs: Operand[ir.MemRefType]
    rhs: Operand[Any]
    destination: Operand[ir.MemRefType]
    function: ir.StringAttr

    def vector_problems(self) -> Problems:
        yield from memrefs.has_form(instructions.BINARY, self.function, self.lhs)
        yield from memrefs.same_element(self.lhs, self.rhs, self.destination)
        yield from memrefs.broadcasts(self.lhs, self.destination)
        yield from memrefs.broadcasts(self.rhs, self.destination)
        if self.function.value in instructions.VECTORS_ONLY and not is_buffer(self.rhs):
            yield "takes no scalar operand"


class Compare(VectorInstruction, name="compare"):
    """Writes a mask. Every comparison with NaN is false."""

    lhs: Operand[ir.MemRefType]
    rhs: Operand[Any]
    destination: Operand[ir.MemRefType]
    function: ir.StringAttr

    def vector_problems(self) -> Problems:
        yield from memrefs.has_form(instructions.COMPARE, self.function, self.lhs)
        yield from memrefs.of_element({"i1"}, self.destination)
        yield from memrefs.same_element(self.lhs, self.rhs)
        yield from memrefs.same_shape(self.lhs, self.rhs, self.destination)
        yield from memrefs.flat(self.destination)


class Select(VectorInstruction, name="select"):
    mask: Operand[ir.MemRefType]
    chosen: Operand[Any]
    other: Operand[Any]
    destination: Operand[ir.MemRefType]

    def vector_problems(self) -> Problems:
        yield from memrefs.of_element({"i1"}, self.mask)
        yield from memrefs.of_element(instructions.NUMBERS | instructions.HALF, self.destination)
        yield from memrefs.same_element(self.chosen, self.other, self.destination)
        yield from memrefs.same_shape(self.mask, self.chosen, self.other, self.destination)
        yield from memrefs.flat(self.destination)


class Cast(VectorInstruction, name="cast"):
    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]
    rounding: ir.StringAttr

    def vector_problems(self) -> Problems:
        source, destination = element_of(self.source), element_of(self.destination)
        if self.rounding.value not in instructions.CAST.get((source, destination), ()):
            yield f"has no {self.rounding} conversion from {source} to {destination}"
        yield from memrefs.same_shape(self.source, self.destination)


LANEWISE = Unary | Binary | Select | Cast
"""Each of these reads a lane just before it writes the same lane."""


class Broadcast(VectorInstruction, name="broadcast"):
    """Repeats a scalar, or a view along one of its dimensions."""

    source: Operand[Any]
    destination: Operand[ir.MemRefType]

    def vector_problems(self) -> Problems:
        yield from memrefs.of_element(instructions.NUMBERS | instructions.HALF, self.source)
        yield from memrefs.same_element(self.source, self.destination)
        yield from memrefs.broadcasts(self.source, self.destination)


class Arange(VectorInstruction, name="arange"):
    """Writes start, start + step, and so on."""

    start: Operand[ir.IndexType]
    step: Operand[ir.IndexType]
    destination: Operand[ir.MemRefType]

    def vector_problems(self) -> Problems:
        yield from memrefs.of_element(instructions.NUMBERS, self.destination)
        yield from memrefs.flat(self.destination)


class Gather(VectorInstruction, name="gather"):
    """Writes source[indices]. It alone may read from any address."""

    source: Operand[ir.MemRefType]
    indices: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]

    def vector_problems(self) -> Problems:
        yield from memrefs.of_element(instructions.GATHER, self.source)
        yield from memrefs.of_element({"i32"}, self.indices)
        yield from memrefs.same_element(self.source, self.destination)
        yield from memrefs.same_shape(self.indices, self.destination)
        yield from memrefs.flat(self.source, self.destination)


class Transpose(VectorInstruction, name="transpose"):
    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]

    def vector_problems(self) -> Problems:
        yield from memrefs.of_element(instructions.TRANSPOSE, self.source)
        yield from memrefs.same_element(self.source, self.destination)
        yield from memrefs.matrices(self.source, self.destination)
        sides = shape_of(self.source)
        if sides[::-1] != shape_of(self.destination):
            yield "needs a destination with its source's sides in the other order"
        # Huawei's library rounds the sides up, and lets its count of repeats overflow.
        if any(
            side % FRACTAL or side > longest_transposed(element_of(self.source)) for side in sides
        ):
            yield f"needs sides that are multiples of {FRACTAL}, and at most 255 blocks long"


class Reduce(VectorInstruction, name="reduce"):
    """Combines the elements along `dim`, which the destination keeps with a size of one."""

    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]
    function: ir.StringAttr
    dim: ir.IntegerAttr

    def vector_problems(self) -> Problems:
        yield from memrefs.has_form(instructions.REDUCE, self.function, self.source)
        yield from memrefs.same_element(self.source, self.destination)
        yield from memrefs.along(self.dim, self.source)
        shape = list(shape_of(self.source))
        shape[self.dim.value] = 1
        if tuple(shape) != shape_of(self.destination):
            yield "needs a destination whose reduced dimension is one"


class Scan(VectorInstruction, name="scan"):
    """Writes the running sum or product along `dim`."""

    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]
    function: ir.StringAttr
    dim: ir.IntegerAttr

    def vector_problems(self) -> Problems:
        yield from memrefs.has_form(instructions.SCAN, self.function, self.source)
        yield from memrefs.same_element(self.source, self.destination)
        yield from memrefs.same_shape(self.source, self.destination)
        yield from memrefs.along(self.dim, self.source)


class Sort(VectorInstruction, name="sort"):
    """Writes the elements from the greatest to the least. Each must be a normal float."""

    source: Operand[ir.MemRefType]
    destination: Operand[ir.MemRefType]

    def vector_problems(self) -> Problems:
        yield from memrefs.of_element(instructions.SORT, self.source)
        yield from memrefs.same_element(self.source, self.destination)
        yield from memrefs.same_shape(self.source, self.destination)
        yield from memrefs.flat(self.source)
        # Huawei's library pads the source itself, past its end.
        if (
            not self.source.type.has_static_shape
            or shape_of(self.source)[0] % instructions.SORT_RUN
        ):
            yield f"needs whole runs of {instructions.SORT_RUN} elements"


class Product(NamedTuple):
    lhs: ir.Value
    rhs: ir.Value
    n: ir.Value
    bias: ir.Value | None
    destination: ir.Value


class Matmul(Instruction, name="matmul"):
    """Adds lhs[:m, :k] @ rhs[:k, :n] to the accumulator.

    If `first`, every row of the accumulator starts from the bias, or from zero if there is none.
    `transposed` says for each operand whether L1 holds its transpose. `m` and `n` may reach past
    what was loaded, so long as those rows and columns of the result are never stored.
    """

    lhs: Operand[ir.MemRefType]
    rhs: Operand[ir.MemRefType]
    first: Operand[ir.IntegerType]
    m: Operand[ir.IndexType]
    k: Operand[ir.IndexType]
    n: Operand[ir.IndexType]
    bias: Operand[ir.MemRefType] | None
    destination: Operand[ir.MemRefType]
    transposed: ir.ArrayAttr

    @property
    def product(self) -> Product:
        """Use this: the accessors by name need an `operandSegmentSizes`, which the op lacks."""
        lhs, rhs, _, _, _, n, *bias, destination = self.operation.operands
        return Product(lhs, rhs, n, bias[0] if bias else None, destination)

    def problems(self) -> Problems:
        lhs, rhs, n, bias, sums = self.product
        yield from memrefs.in_space(MemorySpace.L1, lhs, rhs)
        yield from memrefs.in_space(MemorySpace.ACCUMULATOR, sums)
        yield from memrefs.of_element(instructions.MATMUL, lhs)
        yield from memrefs.of_element({instructions.MATMUL[element_of(lhs)]}, sums)
        yield from memrefs.same_element(lhs, rhs)
        yield from memrefs.matrices(lhs, rhs, sums)
        yield from memrefs.in_fractals(lhs, rhs, sums)
        flip_lhs, flip_rhs = (flag.value for flag in self.transposed)
        rows, columns = shape_of(lhs)[flip_lhs], shape_of(rhs)[not flip_rhs]
        if shape_of(sums)[0] > rows:  # the library takes their number for m
            yield "needs no more rows in its accumulator than in its left tile"
        if not cube.fits_l0(max(rows, columns), element_bytes(lhs)):
            yield f"overflows L0 with {max(rows, columns)} rows or columns in a tile"
        if flip_rhs and may_overrun_l0b(rhs, n):
            yield f"may overrun L0B unless n is all {columns} columns of its transposed tile"
        if element_of(lhs) == "i8":  # the library turns these over in squares, and rounds n up
            sides = [shape_of(lhs)[0], shape_of(sums)[0]] if flip_lhs else []
            sides += [] if flip_rhs else [shape_of(rhs)[0], shape_of(sums)[1]]
            if any(side % BLOCK for side in sides):
                yield f"needs {BLOCK}x{BLOCK} squares of i8 where the depth runs down a tile"
        if bias is not None:
            if flip_lhs or flip_rhs:
                yield "cannot transpose with a bias: Huawei's compiler would drop the transpose"
            yield from _bias_problems(bias, columns, element_of(sums))


def _bias_problems(bias: ir.Value, columns: int, sums: str) -> Problems:
    yield from memrefs.in_space(MemorySpace.L1, bias)
    if element_of(bias) not in instructions.BIAS[sums]:
        yield f"takes no {element_of(bias)} bias for {sums} sums"
    if shape_of(bias) != (1, columns) or not is_bias(bias):
        yield f"needs a whole buffer of 1x{columns} for its bias"
    if columns > BIAS_COLUMNS:
        yield f"overflows the bias table with more than {BIAS_COLUMNS} columns"
