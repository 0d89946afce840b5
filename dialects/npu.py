"""The `npu` dialect: primitives on whole tensors. `stage.py` and `scalar.py` give their meaning.

    %sums = "npu.reduce"() ({
      %0 = "npu.read"(%x) : (tensor<4x8xf32>) -> f32
      "npu.yield"(%0) : (f32) -> ()
    }) {combiner = "sum", reduced = [8]} : () -> tensor<4xf32>

Python dialects cannot declare optional attributes, so an empty one is left out and undeclared:
`reduced`, `where`, `along`, `tiles` and `loop` on stages, and `at`, `guards` and `lookups` on
reads. A stage's operand, if it has one, is the tensor that its result is tied to. A read
without `at` is at `d0, d1...`.
"""

# The bindings make these base classes at run time.
# mypy: disable-error-code="call-arg, name-defined"

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects.ext import Operand, Result

from npucc.dialects import rules
from npucc.dialects.reader import Reader


def verified(view: ir.OpView, faults: Callable[[Reader, ir.Operation], Iterable[str]]) -> bool:
    """Report the first of an op's faults, counting a failure to read it as one."""
    op = module = view.operation
    while module.name != "builtin.module":
        module = module.parent
    try:
        fault = next(iter(faults(Reader(module), op)), None)
    except ValueError as error:
        fault = str(error)
    if fault is not None:
        view.location.emit_error(f"'{op.name}' op {fault}")
    return fault is None


class Npu(ext.Dialect, name="npu"):
    pass


class StageOp(Npu.Operation):
    tied: Sequence[Operand[Any]]
    tensor: Result[Any]
    body: ir.Region

    def verify_region_invariants(self) -> bool:
        return verified(self, _stage_faults)


class Map(StageOp, name="map"):
    pass


class Contract(StageOp, name="contract"):
    pass


class Reduce(StageOp, name="reduce"):
    combiner: ir.StringAttr


class Scan(StageOp, name="scan"):
    combiner: ir.StringAttr


class Scatter(StageOp, name="scatter"):
    combiner: ir.StringAttr


class Sort(StageOp, name="sort"):
    pass


class View(Npu.Operation, name="view"):
    """The same memory with other dims: a launch is a `func.call` with these where types differ."""

    source: Operand[Any]
    tensor: Result[Any]

    def verify_invariants(self) -> bool:
        return verified(self, _view_faults)


class Empty(Npu.Operation, name="empty"):
    """A tensor with no elements, which needs no launch."""

    tensor: Result[Any]

    def verify_invariants(self) -> bool:
        return verified(self, _empty_faults)


class Part(Npu.Operation, name="part"):
    """Some of a tensor's memory, from `offset` elements in, for a kernel to tie its result to."""

    source: Operand[Any]
    offset: Any
    tensor: Result[Any]

    def verify_invariants(self) -> bool:
        return verified(self, _part_faults)


class Update(Npu.Operation, name="update"):
    """What `whole` holds once a launch has written `part`, which is tied to a part of it."""

    part: Operand[Any]
    whole: Operand[Any]
    tensor: Result[Any]


class Read(Npu.Operation, name="read"):
    tensor: Operand[Any]
    positions: Sequence[Operand[Any]]
    element: Result[Any]


class IndexValue(Npu.Operation, name="index"):
    value: Any
    number: Result[Any]


class Holds(Npu.Operation, name="holds"):
    value: Any
    truth: Result[Any]


class Masked(Npu.Operation, name="masked"):
    score: Operand[Any]
    hidden: Operand[Any]
    value: Any
    same: Result[Any]


class Usually(Npu.Operation, name="usually"):
    """A select whose last operand is seldom chosen, and worth a branch."""

    condition: Operand[Any]
    chosen: Operand[Any]
    otherwise: Operand[Any]
    either: Result[Any]


class Bounded(Npu.Operation, name="bounded"):
    """Its operand. If that is beyond `limit` in magnitude, what is made from it may be anything."""

    number: Operand[Any]
    limit: ir.IntegerAttr
    same: Result[Any]


class Narrow(Npu.Operation, name="narrow"):
    wide: Operand[Any]
    to: ir.TypeAttr
    rounded: Result[Any]


class Check(Npu.Operation, name="check"):
    condition: Operand[Any]
    message: ir.StringAttr
    truth: Result[Any]


class Position(Npu.Operation, name="position"):
    """One of a scatter's positions. They are not yielded, since operands must share a type."""

    number: Operand[Any]


class Scale(Npu.Operation, name="scale"):
    """A contraction's scale, which is not yielded either."""

    factor: Operand[Any]


class Yield(Npu.Operation, name="yield", traits=[ir.IsTerminatorTrait]):
    values: Sequence[Operand[Any]]


def _stage_faults(reader: Reader, op: ir.Operation) -> Iterable[str]:
    if len(op.operands) > 1:
        yield "can be tied to only one tensor"
    yield from rules.stage_faults(reader.stage(op))
    for use in (use for tied in op.operands for use in tied.uses):
        user = use.owner.operation
        if op.is_before_in_block(user.parent if user.name == Read.OPERATION_NAME else user):
            yield "is tied to a tensor that is used after it"


def _empty_faults(reader: Reader, empty: ir.Operation) -> Iterable[str]:
    if reader.tensor(empty.result).volume != 0:
        yield "must have no elements"


def _part_faults(reader: Reader, part: ir.Operation) -> Iterable[str]:
    source, result = reader.tensor(part.operands[0]), reader.tensor(part.result)
    (offset,) = reader.indices(part, "offset")
    overhangs = (-1 - offset, offset + result.span - source.span - 1)
    if source.dtype is not result.dtype or any(each.nonnegative for each in overhangs):
        yield "must keep the element type and lie inside its source"


def _view_faults(reader: Reader, view: ir.Operation) -> Iterable[str]:
    source, result = reader.tensor(view.operands[0]), reader.tensor(view.result)
    # A kernel's result may end with rows that are never written, which its last chunk lacks.
    is_launched = getattr(view.operands[0].owner, "name", None) == "func.call"
    is_trimmed = is_launched and not (result.volume - source.volume - 1).nonnegative
    if source.dtype is not result.dtype or not (source.volume == result.volume or is_trimmed):
        yield "must keep the element type and the number of elements"
