"""The `torch-to-npu` pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from torch_mlir import ir

from npucc.dialects.attributes import Spelling, read_origins, read_sizes, read_writes
from npucc.dialects.control import ControlGraph, ControlOp, with_origins
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.stage import Kind, Origin, Stage
from npucc.dialects.tensor import Tensor
from npucc.dialects.torch_extras import ASSERTION, NAMES, SIZE_OP, TYPE, TYPES, VALUE
from npucc.dialects.writer import replace_body
from npucc.passes.base import Pass
from npucc.passes.levels import TORCH
from npucc.passes.lowering import LOWERINGS
from npucc.passes.lowering.array import Array, as_array, as_shape, recorded, recording
from npucc.passes.lowering.registry import Out
from npucc.runtime.errors import UnsupportedError

_SPELLINGS = {"i1": DType.BOOL, "ui8": DType.U8} | {
    f"s{dtype!r}" if dtype.is_integer else repr(dtype): dtype for dtype in DType
}


@dataclass(frozen=True)
class TorchToNpu(Pass):
    """Write each torch op as stages of the npu dialect.

        %1 = torch.aten.relu %0 : !torch.vtensor<[8],f32> -> !torch.vtensor<[8],f32>

    becomes

        %1 = npu.map { %x = npu.read %0[d0]; npu.yield arith.maximumf(%x, 0.0) } : tensor<8xf32>

    A view or a constant makes no stage: it becomes part of those that read it. A higher-order op,
    such as `cond`, becomes `scf.if` or `scf.while` around stages.
    """

    takes = (TORCH,)

    def run(self, module: ir.Module) -> None:
        graphs = [_FunctionLowering(module, function.operation).lower() for function in module.body]
        replace_body(module, *graphs)


class _FunctionLowering:
    def __init__(self, module: ir.Module, function: ir.Operation) -> None:
        self._function = function
        self._spelling = Spelling(read_sizes(module.operation))
        self._values: dict[ir.Value, Any] = {}
        self._labels: dict[ir.Value, tuple[str | None, tuple[Origin, ...]]] = {}
        self._returned: dict[ir.Value, Tensor] = {}
        self._unclaimed: set[ir.Value] = set()

    def lower(self) -> Graph | ControlGraph:
        block = self._function.regions[0].blocks[0]
        *ops, terminator = (op.operation for op in block)
        inputs = self._signature(block.arguments, "arg_attrs")
        self._values.update(zip(block.arguments, map(Array.reading, inputs)))
        results = list(terminator.operands)
        outputs = self._signature(results, "res_attrs")
        self._returned = dict(zip(results, outputs))
        steps: list[Any] = []
        with recording(steps):
            for op in ops:
                self._convert(op)
            outputs = [self._output(value, tensor) for value, tensor in zip(results, outputs)]
        name = self._function.attributes["sym_name"].value
        graph = Graph(tuple(inputs), (), tuple(outputs), self._spelling.sizes, name)
        graph = replace(graph, writes=read_writes(self._function))
        if all(isinstance(step, Stage) for step in steps):
            return graph.with_stages(steps)
        return ControlGraph.around(graph, steps)

    def _region(self, region: ir.Region, *arguments: Array) -> list[Array]:
        block = region.blocks[0]
        *ops, terminator = (op.operation for op in block)
        self._values.update(zip(block.arguments, arguments, strict=True))
        for op in ops:
            self._convert(op)
        return [self._values[operand] for operand in terminator.operands]

    def _signature(self, values: Sequence[ir.Value], attribute: str) -> list[Tensor]:
        attributes = self._function.attributes
        extras = list(attributes[attribute]) if attribute in attributes else [{}] * len(values)
        tensors = [
            self._spelling.read_type(extra[TYPE].value) if TYPE in extra else _static(value)
            for value, extra in zip(values, extras)
        ]
        return [replace(tensor, strides=tensor.layout) for tensor in tensors]

    def _convert(self, op: ir.Operation) -> None:
        name = op.attributes["name"].value if op.name == "torch.operator" else op.name
        arguments = [self._values[operand] for operand in op.operands]
        result: Any
        match name:
            case "torch.constant.none":
                result = None
            case _ if name.startswith("torch.constant."):
                result = op.attributes["value"].value
            case _ if name == SIZE_OP:
                (result,) = self._spelling.read_indices(op.attributes[VALUE])
            case "torch.prim.ListConstruct":
                result = arguments
            case (
                "torch.prim.NumToTensor.Scalar"
                | "torch.aten.Float.Tensor"
                | "torch.aten.Int.Tensor"
            ):
                (result,) = arguments
            case "torch.aten.Int.bool" | "torch.aten.Float.bool":
                result = int(*arguments)
            case "torch.prim.ListUnpack":
                return  # the op that made the list has defined these results
            case _:
                arguments += [partial(self._region, region) for region in op.regions]
                return self._lower(op, name.removeprefix("torch."), arguments)
        self._values[op.result] = result

    def _lower(self, op: ir.Operation, name: str, arguments: list[Any]) -> None:
        if name not in LOWERINGS:
            raise UnsupportedError(f"{name} has no lowering")
        values, attributes = list(op.results), op.attributes
        if str(values[0].type).startswith("!torch.list"):
            self._values[values[0]] = None
            values = list(next(values[0].uses).owner.results)
        names = [each.value for each in attributes[NAMES]] if NAMES in attributes else []
        tensors = list(map(_static, values)) if TYPES not in attributes else [
            self._spelling.read_type(each.value) for each in attributes[TYPES]
        ]  # fmt: skip
        origins = read_origins(op.location)[0] or (Origin(name),)
        steps = recorded()
        first = len(steps)
        out = Out(tuple(x.shape for x in tensors), tuple(x.dtype for x in tensors))
        if all(0 in shape for shape in out.shapes):  # eager then takes almost any dtype
            results: Any = [as_array(0)] * len(values)
        else:
            results = LOWERINGS[name].function(out, *arguments)
        results = [results] if isinstance(results, Array) else results
        if len(steps) > first and isinstance(steps[-1], ControlOp) and names:
            steps[-1], results = _with_names(steps[-1], results, names)
        for position, (value, result) in enumerate(zip(values, results, strict=True)):
            self._labels[value] = (names[position] or None) if names else None, origins
            if name == ASSERTION or (next(value.uses, None) is not None and not _is_none(value)):
                alone = len(values) == 1 and len(steps) > first and isinstance(steps[-1], Stage)
                self._define(value, _fitted(result, tensors[position]), alone)
        steps[first:] = [with_origins(step, origins) for step in steps[first:]]

    def _define(self, value: ir.Value, result: Array, may_rename: bool) -> None:
        """Store an op's result under its FX name, and with its final strides if it is returned."""
        steps = recorded()
        tensor = self._returned.get(value) or Tensor(result.shape, result.dtype)
        tensor = replace(tensor, name=self._labels[value][0])
        if may_rename and result.tensor is steps[-1].result and tensor.shape == result.shape:
            steps[-1] = replace(steps[-1], result=tensor)
        elif result.is_free:
            self._values[value] = result
            return
        else:
            steps.append(Stage(Kind.MAP, tensor, (result.unrounded,)))
        self._values[value] = Array.reading(tensor)
        self._unclaimed.add(value)

    def _output(self, value: ir.Value, declared: Tensor) -> Tensor:
        """A fresh tensor for each result, even if it is an input, a view or returned twice."""
        result = self._values[value]
        if value in self._unclaimed and result.tensor.strides == declared.strides:
            self._unclaimed.remove(value)
            return result.tensor
        name, origins = self._labels.get(value, (None, ()))
        tensor = replace(declared, name=name)
        recorded().append(Stage(Kind.MAP, tensor, (result.value,), origins=origins))
        return tensor


def _with_names(
    op: ControlOp[Stage], results: Sequence[Array], names: Sequence[str]
) -> tuple[ControlOp[Stage], list[Array]]:
    """`results` read the last of the op's. Any others are a lowering's own, such as a counter."""
    own, named = op.results[: -len(results)], op.results[-len(results) :]
    named = tuple(replace(tensor, name=name or None) for tensor, name in zip(named, names))
    return replace(op, results=own + named), list(map(Array.reading, named))


def _fitted(result: Array, declared: Tensor) -> Array:
    result = result.cast(declared.dtype)
    shapes = [[extent for extent in each.shape if extent != 1] for each in (result, declared)]
    if not shapes[0] and shapes[1]:
        return result.reshape(()).broadcast(declared.shape)
    return result if result.shape == declared.shape else result.reshape(declared.shape)


def _is_none(value: ir.Value) -> bool:
    return str(value.type) == "!torch.none"


def _static(value: ir.Value) -> Tensor:
    return replace(_parse(str(value.type)))


@lru_cache(maxsize=1024)
def _parse(type_: str) -> Tensor:
    """The bindings have no accessors for `!torch.vtensor<[2,3],f32>`, only its text."""
    if type_ == "!torch.none":
        return Tensor((), DType.F32)
    sizes, _, dtype = type_.removeprefix("!torch.vtensor<[").removesuffix(">").partition("],")
    if dtype not in _SPELLINGS or "?" in sizes:
        raise UnsupportedError(f"{type_} is not a tensor of a known shape and a supported dtype")
    return Tensor(as_shape(int(size) for size in sizes.split(",") if size), _SPELLINGS[dtype])
