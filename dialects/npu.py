"""The `npu` dialect: primitives on whole tensors. `stage.py` and `scalar.py` give their meaning.

    %sums = "npu.reduce"() ({
      %0 = "npu.read"(%x) {at = affine_map<(d0, d1) -> (d0, d1)>} : (tensor<4x8xf32>) -> f32
      "npu.yield"(%0) : (f32) -> ()
    }) {combiner = "sum", reduced = affine_map<() -> (8)>} : () -> tensor<4xf32>

Python dialects cannot declare optional attributes, so an empty one is left out and undeclared:
`reduced`, `where`, `along`, `tiles` and `loop` on stages, and `at`, `guards` and `lookups` on
reads.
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
    tensor: Result[Any]
    body: ir.Region

    def verify_region_invariants(self) -> bool:
        return verified(self, lambda reader, op: rules.stage_faults(reader.stage(op)))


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


class View(Npu.Operation, name="view"):
    """The same memory with other dims: a launch is a `func.call` with these where types differ."""

    source: Operand[Any]
    tensor: Result[Any]

    def verify_invariants(self) -> bool:
        return verified(self, _view_faults)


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


class Yield(Npu.Operation, name="yield", traits=[ir.IsTerminatorTrait]):
    values: Sequence[Operand[Any]]


def _view_faults(reader: Reader, view: ir.Operation) -> Iterable[str]:
    source, result = reader.tensor(view.operands[0]), reader.tensor(view.result)
    if (source.dtype, source.volume) != (result.dtype, result.volume):
        yield "must keep the element type and the number of elements"
