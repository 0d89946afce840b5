"""Runs a function of the `ascend` dialect, having first turned each op into a closure."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from npucc.dialects.ascend import ops
from npucc.dialects.ascend.chip import CAPACITY, Space
from npucc.dialects.ascend.footprint import claims
from npucc.runtime.ascend.storage import ELEMENTS, Fault, Storage, View
from npucc.runtime.ascend.timing import Clock
from npucc.runtime.ascend.units import INSTRUCTIONS, Core

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.addf": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.mulf": operator.mul,
    "arith.floordivsi": operator.floordiv,
    "arith.minsi": min,
    "arith.maxsi": max,
    "arith.minimumf": np.minimum,
    "arith.maximumf": np.maximum,
    "arith.andi": operator.and_,
    "arith.index_cast": int,
    "arith.sitofp": np.float32,
}

_PREDICATES = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


@dataclass
class _Frame:
    """One launch: a place for each SSA value, the running core, and the clock if it is timed."""

    values: list[Any]
    core: Core
    clock: Clock | None


Step = Callable[[_Frame], None]


def _place_of(op: ir.OpView) -> str:
    line = (
        f" on line {op.location.start_line}" if isinstance(op.location, ir.FileLineColLoc) else ""
    )
    return f"'{op.name}'{line}"


def _plain(attribute: ir.Attribute) -> Any:
    return list(map(_plain, attribute)) if isinstance(attribute, ir.ArrayAttr) else attribute.value


class Interpreter:
    """Keeps no handle on the IR, so any number of threads may run it."""

    def __init__(self, function: ir.OpView) -> None:
        body = function.regions[0].blocks[0]
        _check_capacity(body)
        self._slots: dict[ir.Value, int] = {}
        self._initial: list[Any] = []
        self._allocations: dict[int, tuple[Space, tuple[int, ...], np.dtype]] = {}
        self._arguments = [
            ELEMENTS[ops.element_of(argument)] if ops.is_buffer(argument) else None
            for argument in body.arguments
        ]
        self._steps = self._block(body)
        self._slots.clear()

    def run(self, arguments: Sequence[Any], cores: int, clock: Clock | None = None) -> Core:
        """Run each core in turn on flat arrays and sizes, and return the traffic."""
        frame = _Frame(list(self._initial), Core(), clock)
        for slot, (dtype, argument) in enumerate(zip(self._arguments, arguments, strict=True)):
            frame.values[slot] = (
                argument if dtype is None else Storage.over(argument, dtype).whole()
            )
        for slot, (space, shape, dtype) in self._allocations.items():
            strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
            storage = Storage.on_chip(space, math.prod(shape), dtype)
            frame.values[slot] = storage.view(dtype, 0, shape, strides)
        with np.errstate(all="ignore"):
            for frame.core.number in range(cores):
                if clock:
                    clock.start_core(frame.core.number)
                for step in self._steps:
                    step(frame)
        return frame.core

    def _slot(self, value: ir.Value) -> int:
        if value not in self._slots:
            self._slots[value] = self._constant(None)
        return self._slots[value]

    def _constant(self, value: Any) -> int:
        self._initial.append(value)
        return len(self._initial) - 1

    def _block(self, block: ir.Block) -> list[Step]:
        for argument in block.arguments:
            self._slot(argument)
        return [step for op in block.operations if (step := self._step(op))]

    def _step(self, op: ir.OpView) -> Step | None:
        inputs = [self._slot(operand) for operand in op.operands]
        result = self._slot(op.results[0]) if len(op.results) else -1
        match op.name:
            case "func.return" | "scf.yield":
                return None
            case "arith.constant":
                value = op.attributes["value"].value
                is_float = ops.element_of(op.result) == "f32"
                self._initial[result] = np.float32(value) if is_float else value
                return None
            case "arith.cmpi":
                return _arithmetic(_PREDICATES[op.attributes["predicate"].value], inputs, result)
            case "scf.for":
                body = op.regions[0].blocks[0]
                return _loop(inputs, self._slot(body.arguments[0]), self._block(body))
            case "scf.if":
                return _branch(inputs[0], self._block(op.regions[0].blocks[0]))
            case "memref.alloc":
                space, dtype = Space(ops.space_of(op.result) or ""), _dtype(op.result)
                self._allocations[result] = space, ops.shape_of(op.result), dtype
                return lambda frame: frame.values[result].storage.marks.fill(False)
            case "memref.reinterpret_cast" | "memref.subview":
                return self._view(op, inputs, result)
            case "ascend.bitcast":
                return _arithmetic(_bitcast(_dtype(op.result)), inputs, result)
            case "ascend.core_id":
                return lambda frame: frame.values.__setitem__(result, frame.core.number)
            case "ascend.double_buffer":
                return _alternate(inputs[0])
            case name if name in _ARITHMETIC:
                return _arithmetic(_ARITHMETIC[name], inputs, result)
            case name if name in INSTRUCTIONS:
                return self._instruction(op, inputs, result)
        raise Fault(f"{_place_of(op)}: the chip has no such instruction")

    def _view(self, op: ir.OpView, inputs: list[int], result: int) -> Step:
        source, *dynamic = inputs
        offsets, sizes, strides = (
            [
                dynamic.pop(0) if ir.ShapedType.is_dynamic_size(n) else self._constant(n)
                for n in op.attributes[f"static_{part}"]
            ]
            for part in ("offsets", "sizes", "strides")
        )
        relative = op.name == "memref.subview"

        def step(frame: _Frame) -> None:
            values = frame.values
            base: View = values[source]
            steps = tuple([values[slot] for slot in strides])
            if relative:
                offset = base.offset + sum(values[at] * by for at, by in zip(offsets, base.strides))
                steps = tuple(map(operator.mul, steps, base.strides))
            else:
                offset = values[offsets[0]]
            shape = tuple([values[slot] for slot in sizes])
            values[result] = base.storage.view(base.dtype, offset, shape, steps)

        return step

    def _instruction(self, op: ir.OpView, inputs: list[int], result: int) -> Step:
        name, place, execute = op.name, _place_of(op), INSTRUCTIONS[op.name]
        options = {
            key: _plain(op.attributes[key])
            for key in ("function", "rounding", "dim", "transposed")
            if key in op.attributes
        }
        inputs += map(self._constant, options.values())
        label = options.get("function", name.partition(".")[2])

        def step(frame: _Frame) -> None:
            values = frame.values
            operands = [values[slot] for slot in inputs]
            try:
                value = execute(frame.core, *operands)
            except Fault as fault:
                raise Fault(f"{place}, core {frame.core.number}: {fault}") from None
            if result >= 0:
                values[result] = value
            if frame.clock:
                frame.clock.issue(name, label, operands)

        return step


def _check_capacity(body: ir.Block) -> None:
    used: Counter[Space] = Counter()
    for op, space, nbytes in claims(body):
        used[space] += nbytes
        if used[space] > CAPACITY[space]:
            raise Fault(
                f'{_place_of(op)}: buffer overflow: "{space}" has {CAPACITY[space]} bytes, '
                f"and the kernel needs {used[space]} by here"
            )


def _dtype(value: ir.Value) -> np.dtype:
    return ELEMENTS[ops.element_of(value)]


def _bitcast(dtype: np.dtype) -> Callable[[View], View]:
    return lambda view: view.storage.view(dtype, view.offset, view.sizes, view.strides)


def _arithmetic(function: Callable[..., Any], inputs: list[int], result: int) -> Step:
    first, last = inputs[0], inputs[-1]

    def unary(frame: _Frame) -> None:
        frame.values[result] = function(frame.values[first])

    def binary(frame: _Frame) -> None:
        values = frame.values
        values[result] = function(values[first], values[last])

    return unary if len(inputs) == 1 else binary


def _alternate(buffer: int) -> Step:
    def step(frame: _Frame) -> None:
        if frame.clock:
            frame.clock.alternate(frame.values[buffer].storage)

    return step


def _loop(bounds: list[int], variable: int, body: list[Step]) -> Step:
    def step(frame: _Frame) -> None:
        values = frame.values
        for position in range(*(values[slot] for slot in bounds)):
            values[variable] = position
            for inner in body:
                inner(frame)

    return step


def _branch(condition: int, body: list[Step]) -> Step:
    def step(frame: _Frame) -> None:
        if frame.values[condition]:
            for inner in body:
                inner(frame)

    return step
