"""Builds MLIR from the Python mirrors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch_mlir import ir

from npucc.dialects import arithmetic
from npucc.dialects.attributes import (
    Spelling,
    integer,
    integers,
    write_origins,
    write_sizes,
    write_writes,
)
from npucc.dialects.control import ControlGraph, ControlOp
from npucc.dialects.graph import FusedGraph, Graph, Launch
from npucc.dialects.index import Index
from npucc.dialects.reader import Unit
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Computation, Kind, Stage
from npucc.dialects.tensor import Tensor
from npucc.dialects.tile import DataBound, Loop, TileKernel, TileOp, Turns

Attributes = dict[str, ir.Attribute]


def to_module(*units: Unit) -> ir.Module:
    module = ir.Module.create()
    append(module, *units)
    return module


def replace_body(module: ir.Module, *units: Unit) -> None:
    for op in list(module.body):
        op.erase()
    append(module, *units)


def append(module: ir.Module, *units: Unit) -> None:
    """Add each unit to the module; a fused graph brings its kernels with it."""
    if not units:
        return
    write_sizes(module.operation, units[0].sizes)
    writer = _Writer(Spelling(units[0].sizes))
    with ir.InsertionPoint(module.body):
        for unit in units:
            if isinstance(unit, TileKernel):
                writer.tile_kernel(unit)
                continue
            for function in (unit, *(unit.kernels if isinstance(unit, FusedGraph) else ())):
                writer.function(function)


class _Writer:
    def __init__(self, spelling: Spelling) -> None:
        self.spelling = spelling
        self.values: dict[Tensor, ir.Value] = {}

    def function(self, graph: Graph | ControlGraph | FusedGraph) -> None:
        signature = ir.FunctionType.get(self._types(graph.inputs), self._types(graph.outputs))
        attributes = {
            "sym_name": ir.StringAttr.get(graph.name),
            "function_type": ir.TypeAttr.get(signature),
        }
        if isinstance(graph, Graph) and graph.shared is not None:
            attributes["npu.shared"] = integer(graph.shared)
        function = ir.Operation.create("func.func", attributes=attributes, regions=1)
        write_writes(function, () if isinstance(graph, FusedGraph) else graph.writes)
        with self._inside(function, graph.inputs):
            if isinstance(graph, FusedGraph):
                for tensor in graph.unwritten:
                    empty = ir.Operation.create("npu.empty", self._types([tensor]))
                    self.values[tensor] = empty.result
                for launch in graph.launches:
                    self._launch(launch)
            else:
                self._stages(graph.stages if isinstance(graph, Graph) else graph.steps)
            ir.Operation.create("func.return", operands=self._operands(graph.outputs))

    def tile_kernel(self, kernel: TileKernel) -> None:
        name = {"sym_name": ir.StringAttr.get(kernel.name)}
        name |= {"workspaces": integer(kernel.workspaces)} if kernel.workspaces else {}
        op = ir.Operation.create("npu_tile.kernel", attributes=name, regions=1)
        with self._inside(op, kernel.arguments):
            extents = {"extents": self.spelling.write_indices(kernel.grid)} | _turns(kernel.turns)
            shares = {"part": kernel.part, "strip": kernel.strip} if kernel.part else {}
            extents |= {key: ir.DenseI64ArrayAttr.get(sizes) for key, sizes in shares.items()}
            with self._inside(ir.Operation.create("npu_tile.grid", attributes=extents, regions=1)):
                for buffer in kernel.scratch:
                    alloc = ir.Operation.create("npu_tile.alloc", self._types([buffer]))
                    self.values[buffer] = alloc.result
                self._steps(kernel.body)

    def _steps(self, steps: Iterable[TileOp | Loop]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                count = self._indices(extents=(step.count,), where=step.where) | _turns(step.turns)
                loop = ir.Operation.create("npu_tile.loop", attributes=count, regions=1)
                with self._inside(loop):
                    for bound in step.bounds:
                        self._bound(bound)
                    self._steps(step.body)
                continue
            attributes = self._indices(parallel=step.parallel, at=step.at)
            if step.resume:
                attributes["resume"] = ir.UnitAttr.get()
            self._computation("npu_tile", step, attributes, [], self._operands([step.result]))

    def _bound(self, bound: DataBound) -> None:
        places = ir.ArrayAttr.get(list(map(self.spelling.write_indices, bound.places)))
        attributes = self._indices(value=(bound.position,)) | {"at": places}
        ir.Operation.create("npu_tile.bound", [], self._operands([bound.hidden]), attributes)

    def _stages(self, steps: Iterable[Stage | ControlOp[Stage]]) -> None:
        for step in steps:
            self._stage(step) if isinstance(step, Stage) else self._control(step)

    def _control(self, control: ControlOp[Stage]) -> None:
        for dialect in ("scf", "tensor"):
            ir.Context.current.dialects[dialect]  # which loads it

        def predicate() -> ir.Value:
            tensor = self._operands([control.predicate])
            return ir.Operation.create(
                "tensor.extract", [tensor[0].type.element_type], tensor
            ).result

        is_loop, carried = control.carried is not None, control.carried or ()
        operands = self._operands(control.operands) if is_loop else [predicate()]
        name, location = "scf.while" if is_loop else "scf.if", write_origins(control.origins)
        types = self._types(control.results)
        op = ir.Operation.create(
            name, types, operands, _names(control.results), regions=2, loc=location
        )
        for region, scope in enumerate(control.scopes):
            with self._inside(op, carried, region):
                self._stages(scope.steps)
                if is_loop and scope is control.first:
                    passed = [predicate(), *self._operands(carried)]
                    ir.Operation.create("scf.condition", operands=passed)
                else:
                    ir.Operation.create("scf.yield", operands=self._operands(scope.results))
        self.values.update(zip(control.results, op.results))

    def _stage(self, stage: Stage) -> None:
        schedule = {"tiles": stage.tiles, "loop": stage.loop}
        attributes = {n: integers(x) for n, x in schedule.items() if x}
        tied = self._operands([stage.tied] if stage.tied else [])
        op = self._computation("npu", stage, attributes, self._types([stage.result]), tied)
        self.values[stage.result] = op.result

    def _launch(self, launch: Launch) -> None:
        kernel = launch.kernel
        attributes = {"callee": ir.FlatSymbolRefAttr.get(kernel.name)}
        attributes |= _names(launch.results)
        operands = [
            self._viewed(value, tensor, launch.offset if tensor in kernel.ties.values() else None)
            for value, tensor in zip(self._operands(launch.operands), kernel.inputs)
        ]
        call = ir.Operation.create(
            "func.call",
            self._types(kernel.outputs),
            operands,
            attributes,
            loc=write_origins(launch.origins),
        )
        for value, tensor in zip(call.results, launch.results):
            if launch.offset is not None and tensor in launch.ties:
                both = [value, self.values[launch.ties[tensor]]]
                value = ir.Operation.create("npu.update", self._types([tensor]), both).result
            self.values[tensor] = self._viewed(value, tensor)

    def _viewed(self, value: ir.Value, tensor: Tensor, offset: Index | None = None) -> ir.Value:
        types = self._types([tensor])
        if offset is not None:
            start = self._indices(offset=(offset,))
            return ir.Operation.create("npu.part", types, [value], start).result
        return (
            value
            if [value.type] == types
            else ir.Operation.create("npu.view", types, [value]).result
        )

    def _computation(
        self,
        dialect: str,
        stage: Computation,
        attributes: Attributes,
        results: list[ir.Type],
        operands: list[ir.Value],
    ) -> ir.Operation:
        attributes |= self._indices(reduced=stage.reduced, where=stage.where)
        if stage.kind not in (Kind.MAP, Kind.CONTRACT, Kind.SORT):
            attributes["combiner"] = ir.StringAttr.get(stage.combiner.value)
        if stage.along:
            attributes["along"] = integers(stage.along)
        location = write_origins(stage.origins, stage.result.name)
        name = f"{dialect}.{stage.kind.value}"
        op = ir.Operation.create(name, results, operands, attributes, regions=1, loc=location)
        with self._inside(op):
            done: dict[Scalar, ir.Value] = {}
            for node in stage.nodes:
                done[node] = self._scalar(node, [done[arg] for arg in node.args])
            values = [done[value] for value in stage.values]
            count = 2 if stage.kind is Kind.SCATTER else len(values) - stage.is_scaled
            for value in values[count:]:
                ir.Operation.create(
                    f"npu.{'scale' if stage.is_scaled else 'position'}", [], [value]
                )
            ir.Operation.create("npu.yield", operands=values[:count])
        return op

    def _scalar(self, node: Scalar, operands: list[ir.Value]) -> ir.Value:
        type_, detail, name = self.spelling.element(node.dtype), node.detail, f"npu.{node.op}"
        match node.op:
            case "const":
                name, attributes = "arith.constant", {"value": arithmetic.constant(detail, type_)}
            case "index" | "holds" | "masked":
                attributes = self._indices(value=(detail,))
            case "usually":
                attributes = {}
            case "bounded":
                attributes = {"limit": integer(detail)}
            case "narrow":
                attributes = {"to": ir.TypeAttr.get(self.spelling.element(detail))}
            case "check":
                attributes = self._indices(guards=detail.guards)
                attributes["message"] = ir.StringAttr.get(detail.message)
            case "read":
                operands = [self.values[detail.tensor], *operands]
                plain = all(index.as_axis == dim for dim, index in enumerate(detail.indices))
                attributes = self._indices(at=() if plain else detail.indices, guards=detail.guards)
                if detail.lookups:
                    attributes["lookups"] = integers(detail.lookups)
            case _:
                name, attributes = arithmetic.spell(node)
        return ir.Operation.create(name, [type_], operands, attributes).result

    def _inside(
        self, op: ir.Operation, arguments: Sequence[Tensor] = (), region: int = 0
    ) -> ir.InsertionPoint:
        block = ir.Block.create_at_start(op.regions[region], self._types(arguments))
        self.values.update(zip(arguments, block.arguments, strict=True))
        return ir.InsertionPoint(block)

    def _indices(self, **fields: tuple[Index, ...]) -> Attributes:
        return {name: self.spelling.write_indices(x) for name, x in fields.items() if x}

    def _types(self, tensors: Iterable[Tensor]) -> list[ir.Type]:
        return [self.spelling.write_type(tensor) for tensor in tensors]

    def _operands(self, tensors: Iterable[Tensor]) -> list[ir.Value]:
        return [self.values[tensor] for tensor in tensors]


def _names(results: Iterable[Tensor]) -> Attributes:
    names = [tensor.name or "" for tensor in results]
    return (
        {"npu.names": ir.ArrayAttr.get(list(map(ir.StringAttr.get, names)))} if any(names) else {}
    )


def _turns(turns: Turns) -> Attributes:
    return {} if turns is Turns.IN_ORDER else {"turns": ir.StringAttr.get(turns.value)}
