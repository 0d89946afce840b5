"""Reads MLIR into the Python mirrors. What makes no sense raises ValueError."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from npucc.dialects import arithmetic, scalar
from npucc.dialects.attributes import Spelling, read_integers, read_origins, read_sizes, read_writes
from npucc.dialects.control import ControlGraph, ControlOp, Scope, StageOrControl, control_faults
from npucc.dialects.graph import FusedGraph, Graph, Launch
from npucc.dialects.index import Index, axes_of, conditions
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.tensor import Access, Shape, Tensor
from npucc.dialects.tile import DataBound, Loop, TileKernel, TileOp, Turns

Unit = Graph | ControlGraph | FusedGraph | TileKernel

_CONTROL = "scf.if", "scf.while"


def read_module(module: ir.Module) -> list[Unit]:
    """The module's functions and tile kernels. Launched kernels are inside their fused graph."""
    reader = Reader(module.operation)
    units = [reader.unit(op.operation) for op in module.body]
    launched = {kernel for u in units if isinstance(u, FusedGraph) for kernel in u.kernels}
    return [unit for unit in units if unit not in launched]


def without_constants(block: ir.Block) -> list[ir.Operation]:
    """`canonicalize` moves the constants of bodies to the start of their function or kernel."""
    return [op for view in block if (op := view.operation).name != "arith.constant"]


def has_control(function: ir.Operation) -> bool:
    return any(op.operation.name in _CONTROL for op in function.regions[0].blocks[0])


class Reader:
    def __init__(self, module: ir.Operation) -> None:
        self.module = module
        self.spelling = Spelling(read_sizes(module))
        self.tensors: dict[ir.Value, Tensor] = {}
        self.units: dict[str, Unit] = {}

    def unit(self, op: ir.Operation) -> Unit:
        name = op.attributes["sym_name"].value
        if name not in self.units:
            read = self._tile_kernel if op.name == "npu_tile.kernel" else self._function
            self.units[name] = read(op, name)
        return self.units[name]

    def stage(self, op: ir.Operation) -> Stage:
        origins, name = read_origins(op.location)
        result = self.tensor(op.result, name)
        fields = self._computation(op, result.shape)
        fields |= {name: _integers(op, name) for name in ("tiles", "loop")}
        tied = next(map(self.tensor, op.operands), None)
        return Stage(result=result, origins=origins, tied=tied, **fields)

    def tile_op(self, op: ir.Operation, outer: Shape) -> TileOp:
        parallel = self.indices(op, "parallel")
        return TileOp(
            result=self.tensor(op.operands[0]),
            origins=read_origins(op.location)[0],
            parallel=parallel,
            at=self.indices(op, "at", (*outer, *parallel)),
            depth=len(outer),
            resume="resume" in op.attributes,
            **self._computation(op, (*outer, *parallel)),
        )

    def bound(self, op: ir.Operation, extents: Shape) -> DataBound:
        places = tuple(self.spelling.read_indices(at, extents) for at in op.attributes["at"])
        return DataBound(self.indices(op, "value", extents)[0], self.tensor(op.operands[0]), places)

    def tensor(self, value: ir.Value, name: str | None = None) -> Tensor:
        if (tensor := self.tensors.get(value)) is None:
            tensor = self.tensors[value] = self.spelling.read_type(value.type, name)
        return tensor

    def indices(self, op: ir.Operation, name: str, extents: Shape = ()) -> tuple[Index, ...]:
        attributes = op.attributes
        return self.spelling.read_indices(attributes[name], extents) if name in attributes else ()

    def _function(self, function: ir.Operation, name: str) -> Graph | ControlGraph | FusedGraph:
        block, sizes = function.regions[0].blocks[0], self.spelling.sizes
        inputs = tuple(map(self.tensor, block.arguments))
        *ops, terminator = without_constants(block)
        if any(op.name in ("func.call", "npu.empty") for op in ops):
            launches = tuple(self._launches(ops))
            outputs = tuple(map(self.tensor, terminator.operands))
            return FusedGraph(inputs, launches, outputs, sizes, name)
        steps = tuple(self._stages(ops, name))
        attributes = function.attributes
        shared = attributes["npu.shared"].value if "npu.shared" in attributes else None
        outputs = tuple(map(self.tensor, terminator.operands))
        stages = tuple(step for step in steps if isinstance(step, Stage))
        graph = Graph(inputs, stages, outputs, sizes, name, shared, read_writes(function))
        if len(stages) == len(steps):
            return graph
        if fault := next(control_faults(steps, outputs), None):
            raise ValueError(f"in @{name}, {fault}")
        return ControlGraph.around(graph, steps)

    def _stages(self, ops: list[ir.Operation], name: str) -> Iterator[StageOrControl]:
        for op in ops:
            if op.name in _CONTROL:
                yield self._control(op, name)
            elif op.name == "tensor.extract" and len(op.operands) == 1:  # a predicate
                self.tensors[op.result] = self.tensor(op.operands[0])
            elif op.name.startswith("npu."):
                yield self.stage(op)
            else:
                raise ValueError(f"@{name} holds '{op.name}', which is not in the npu dialect")

    def _control(self, op: ir.Operation, name: str) -> ControlOp[Stage]:
        first, second = (region.blocks[0] for region in op.regions)
        carried = tuple(map(self.tensor, first.arguments)) if op.name == "scf.while" else None
        self.tensors.update(zip(second.arguments, carried or ()))
        scopes = []
        for block in (first, second):
            *ops, terminator = without_constants(block)
            steps, results = tuple(self._stages(ops, name)), list(terminator.operands)
            if terminator.name == "scf.condition":
                if results[1:] != list(block.arguments):
                    raise ValueError("a loop's test must pass on what it carries unchanged")
                del results[1:]
            scopes.append(Scope(steps, tuple(map(self.tensor, results))))
        operands, given = (
            tuple(map(self.tensor, op.operands)),
            tuple(map(self.tensor, op.results, _names(op))),
        )
        return ControlOp(
            operands, scopes[0], scopes[1], given, carried, read_origins(op.location)[0]
        )

    def _launches(self, ops: list[ir.Operation]) -> Iterator[Launch]:
        """The calls. What a result is to the caller is the view that it takes of it, if any."""
        views = {
            op.result: op.operands[0] for op in ops if op.name != "func.call" and len(op.operands)
        }
        offsets = {op.result: self.indices(op, "offset") for op in ops if op.name == "npu.part"}
        results = {result for op in ops if op.name == "func.call" for result in op.results}
        seen_as = {source: view for view, source in views.items() if source in results}
        symbols = ir.SymbolTable(self.module)
        for call in (op for op in ops if op.name == "func.call"):
            kernel = self.unit(symbols[call.attributes["callee"].value].operation)
            if not isinstance(kernel, Graph) or kernel.shared is None:
                raise ValueError(f"@{kernel.name} is called, but is not a kernel")
            for result, name in zip(call.results, _names(call), strict=True):
                self.tensors[result] = self.tensor(seen_as.get(result, result), name)
            operands = tuple(self.tensor(views.get(value, value)) for value in call.operands)
            outputs = tuple(map(self.tensor, call.results))
            offset = next(
                (each for value in call.operands for each in offsets.get(value, ())), None
            )
            yield Launch(kernel, operands, outputs, read_origins(call.location)[0], offset)

    def _tile_kernel(self, kernel: ir.Operation, name: str) -> TileKernel:
        block = kernel.regions[0].blocks[0]
        grid = without_constants(block)[0]
        extents, inside = self.indices(grid, "extents"), grid.regions[0].blocks[0]
        scratch = tuple(self.tensor(op.result) for op in inside if op.name == "npu_tile.alloc")
        arguments = tuple(map(self.tensor, block.arguments))
        body = self._steps(grid, extents)
        workspaces = (
            kernel.attributes["workspaces"].value if "workspaces" in kernel.attributes else 0
        )
        part, strip = (tuple(grid.attributes.get(key, ())) for key in ("part", "strip"))
        kernel = TileKernel(name, arguments, extents, scratch, body, self.spelling.sizes)
        return replace(kernel, workspaces=workspaces, turns=_turns(grid), part=part, strip=strip)

    def _steps(self, parent: ir.Operation, outer: Shape) -> tuple[TileOp | Loop, ...]:
        steps: list[TileOp | Loop] = []
        for op in (view.operation for view in parent.regions[0].blocks[0]):
            if op.name == "npu_tile.loop":
                (count,) = self.indices(op, "extents")
                where = conditions(self.indices(op, "where", (*outer, count)))
                inside = (each.operation for each in op.regions[0].blocks[0])
                axes = (*outer, count)
                bounds = tuple(self.bound(x, axes) for x in inside if x.name == "npu_tile.bound")
                steps.append(Loop(count, self._steps(op, axes), where, _turns(op), bounds))
            elif op.name not in ("npu_tile.alloc", "npu_tile.bound"):
                steps.append(self.tile_op(op, outer))
        return tuple(steps)

    def _computation(self, op: ir.Operation, outer: Shape) -> dict[str, Any]:
        reduced = self.indices(op, "reduced")
        extents = (*outer, *reduced)
        combiner = op.attributes["combiner"].value if "combiner" in op.attributes else "sum"
        return {
            "kind": Kind(op.name.partition(".")[2]),
            "values": self._body(op, extents),
            "reduced": reduced,
            "combiner": Combiner(combiner),
            "where": conditions(self.indices(op, "where", extents)),
            "along": _integers(op, "along"),
        }

    def _body(self, parent: ir.Operation, extents: Shape) -> tuple[Scalar, ...]:
        done: dict[ir.Value, Scalar] = {}
        unyielded: list[Any] = []
        for view in parent.regions[0].blocks[0]:
            op = view.operation
            name, operands = op.name, list(op.operands)
            args = [
                done[v] if v in done else self._outside(v) for v in operands[name == "npu.read" :]
            ]
            if name == "npu.check" and next(op.result.uses, None) is None:
                raise ValueError("the result of a check must be used, or the check would be lost")
            if name == "npu.yield":
                return (*args, *unyielded)
            if name in ("npu.position", "npu.scale"):
                unyielded += args
            elif len(op.results) != 1:
                raise ValueError(f"a body cannot hold '{name}'")
            else:
                done[op.result] = self._scalar(op, name, args, extents)
        raise ValueError("a body must end with npu.yield")

    def _outside(self, value: ir.Value) -> Scalar:
        if isinstance(value, ir.OpResult) and value.owner.operation.name == "arith.constant":
            return self._scalar(value.owner.operation, "arith.constant", [], ())
        raise ValueError("a body may use only constants, and the tensors of reads, from outside")

    def _scalar(self, op: ir.Operation, name: str, args: list[Scalar], extents: Shape) -> Scalar:
        dtype = self.spelling.dtype(op.result.type)
        if dtype is not dtype.compute:
            raise ValueError(f"scalars cannot be {dtype.value}: compute in {dtype.compute.value}")
        match name:
            case "npu.read":
                at, guards = (self.indices(op, field, extents) for field in ("at", "guards"))
                lookups = _integers(op, "lookups") if args else ()
                tensor = self.tensor(op.operands[0])
                at = at if "at" in op.attributes else axes_of(extents[: tensor.rank])
                if dtype is not tensor.dtype.compute:
                    raise ValueError(f"reading {tensor.dtype.value} does not give {dtype.value}")
                return scalar.load(Access(tensor, at, conditions(guards), lookups), *args)
            case "npu.index":
                return scalar.index_value(self.indices(op, "value", extents)[0], dtype)
            case "npu.holds":
                return scalar.holds(*self.indices(op, "value", extents))
            case "npu.masked":
                return scalar.masked(args[0], args[1], self.indices(op, "value", extents)[0])
            case "npu.usually":
                return scalar.usually(*args)
            case "npu.bounded":
                return scalar.bounded(args[0], op.attributes["limit"].value)
            case "npu.narrow":
                return args[0].cast(self.spelling.dtype(op.attributes["to"].value))
            case "npu.check":
                guards = conditions(self.indices(op, "guards", extents))
                detail = scalar.Check(op.attributes["message"].value, guards)
                return Scalar("check", dtype, tuple(args), detail)
        return arithmetic.recognize(op, dtype, args)


def _names(op: ir.Operation) -> list[str | None]:
    stored = op.attributes.get("npu.names", ())
    return [name.value or None for name in stored] or [None] * len(op.results)


def _integers(op: ir.Operation, name: str) -> tuple[int, ...]:
    return read_integers(op.attributes[name]) if name in op.attributes else ()


def _turns(op: ir.Operation) -> Turns:
    return Turns(op.attributes["turns"].value) if "turns" in op.attributes else Turns.IN_ORDER
