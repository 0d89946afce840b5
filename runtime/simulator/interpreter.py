"""Runs a function of the `ascend` dialect, having first turned each op into a closure."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from npucc.dialects.ascend import memrefs, ops
from npucc.dialects.ascend.chip import VECTOR_CORES_PER_CUBE, Chip, MemorySpace
from npucc.dialects.ascend.footprint import claims, nested_ops
from npucc.runtime.simulator.races import ActiveCore
from npucc.runtime.simulator.scalars import arithmetic_of, options_of
from npucc.runtime.simulator.storage import ELEMENTS, Fault, MemRef, Storage
from npucc.runtime.simulator.units import INSTRUCTIONS


@dataclass
class _Machine:
    """One launch: a place for each SSA value, and the running core."""

    values: list[Any]
    core: ActiveCore


Action = Callable[[_Machine], None]


def _place_of(op: ir.OpView) -> str:
    line = (
        f" on line {op.location.start_line}" if isinstance(op.location, ir.FileLineColLoc) else ""
    )
    return f"'{op.name}'{line}"


class Interpreter:
    """Keeps no handle on the IR, so any number of threads may run it.

    In a "mix" kernel, whatever names a "ub" buffer has a closure and a slot for each half.
    """

    def __init__(self, function: ir.OpView) -> None:
        body = function.regions[0].blocks[0]
        _check_capacity(body)
        self._is_mix = any(isinstance(op, ops.EachHalf) for op in nested_ops(body))
        self._half: int | None = None
        self._slots: dict[tuple[ir.Value, int | None], int] = {}
        self._initial: list[Any] = []
        self._allocations: dict[int, tuple[MemorySpace, tuple[int, ...], np.dtype]] = {}
        self._arguments = [
            ELEMENTS[memrefs.element_of(argument)] if memrefs.is_buffer(argument) else None
            for argument in body.arguments
        ]
        self._actions = self._block(body)
        self._slots.clear()

    def run(self, arguments: Sequence[Any], cores: int, workspaces: range = range(0)) -> ActiveCore:
        """Run each core or block in turn on flat arrays and sizes, and return the traffic.

        `workspaces` are the positions of the arguments that start undefined.
        """
        machine = _Machine(list(self._initial), ActiveCore())
        for slot, (dtype, argument) in enumerate(zip(self._arguments, arguments, strict=True)):
            machine.values[slot] = (
                argument
                if dtype is None
                else Storage.over(argument, dtype, slot in workspaces).whole()
            )
        for slot, (space, shape, dtype) in self._allocations.items():
            strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
            storage = Storage.on_chip(space, math.prod(shape), dtype)
            machine.values[slot] = storage.view(dtype, 0, shape, strides)
        with np.errstate(all="ignore"):
            for machine.core.number in range(cores):
                for action in self._actions:
                    action(machine)
        return machine.core

    def _slot(self, value: ir.Value) -> int:
        key = value, self._half if self._is_mix and _is_unified(value) else None
        if key not in self._slots:
            self._slots[key] = self._constant(None)
        return self._slots[key]

    def _constant(self, value: Any) -> int:
        self._initial.append(value)
        return len(self._initial) - 1

    def _block(self, block: ir.Block) -> list[Action]:
        for argument in block.arguments:
            self._slot(argument)
        return [action for op in block.operations for action in self._actions_of(op) if action]

    def _actions_of(self, op: ir.OpView) -> list[Action | None]:
        if not self._is_mix or self._half is not None:
            return [self._action(op)]
        if op.name in ("memref.load", "memref.store") and memrefs.BOUND not in op.attributes:
            raise Fault(f"{_place_of(op)}: only a vector core reads and writes single elements")
        if not (isinstance(op, ops.EachHalf) or any(map(_is_unified, [*op.operands, *op.results]))):
            return [self._action(op)]
        actions: list[Action | None] = []
        for half in range(VECTOR_CORES_PER_CUBE):
            self._half = half
            actions.append((action := self._action(op)) and _as_half(half, action))
        self._half = None
        return actions

    def _action(self, op: ir.OpView) -> Action | None:
        inputs = [self._slot(operand) for operand in op.operands]
        result = self._slot(op.results[0]) if len(op.results) else -1
        match op.name:
            case "func.return" | "scf.yield" | "ascend.double_buffer" | "ascend.barrier":
                return None
            case "arith.constant":
                value = op.attributes["value"].value
                is_float = memrefs.element_of(op.result) == "f32"
                self._initial[result] = np.float32(value) if is_float else value
                return None
            case "scf.for":
                body = op.regions[0].blocks[0]
                return _loop(inputs, self._slot(body.arguments[0]), self._block(body))
            case "ascend.each_half":
                body = op.regions[0].blocks[0]
                half = self._half or 0
                bounds = [self._constant(half), self._constant(half + 1)]
                return _loop(bounds, self._slot(body.arguments[0]), self._block(body))
            case "scf.if":
                return _branch(inputs[0], self._block(op.regions[0].blocks[0]))
            case "memref.alloc":
                space, dtype = MemorySpace(memrefs.space_of(op.result) or ""), _dtype(op.result)
                self._allocations[result] = space, memrefs.shape_of(op.result), dtype
                return lambda machine: machine.values[result].storage.marks.fill(False)
            case "memref.reinterpret_cast" | "memref.subview":
                return self._view(op, inputs, result)
            case "ascend.bitcast":
                return _arithmetic(_bitcast(_dtype(op.result)), inputs, result)
            case "ascend.core_id":
                return lambda machine: machine.values.__setitem__(result, machine.core.number)
            case _ if function := arithmetic_of(op):
                return _arithmetic(function, inputs, result)
            case name if name in INSTRUCTIONS:
                return self._instruction(op, inputs, result)
        raise Fault(f"{_place_of(op)}: the chip has no such instruction")

    def _view(self, op: ir.OpView, inputs: list[int], result: int) -> Action:
        source, *dynamic = inputs
        offsets, sizes, strides = (
            [
                dynamic.pop(0) if ir.ShapedType.is_dynamic_size(n) else self._constant(n)
                for n in op.attributes[f"static_{part}"]
            ]
            for part in ("offsets", "sizes", "strides")
        )
        relative = op.name == "memref.subview"

        def act(machine: _Machine) -> None:
            values = machine.values
            base: MemRef = values[source]
            steps = tuple([values[slot] for slot in strides])
            if relative:
                offset = base.offset + sum(values[at] * by for at, by in zip(offsets, base.strides))
                steps = tuple(map(operator.mul, steps, base.strides))
            else:
                offset = values[offsets[0]]
            shape = tuple([values[slot] for slot in sizes])
            values[result] = base.storage.view(base.dtype, offset, shape, steps)

        return act

    def _instruction(self, op: ir.OpView, inputs: list[int], result: int) -> Action:
        place, execute = _place_of(op), INSTRUCTIONS[op.name]
        inputs += map(self._constant, options_of(op).values())

        def act(machine: _Machine) -> None:
            values = machine.values
            operands = [values[slot] for slot in inputs]
            try:
                value = execute(machine.core, *operands)
            except Fault as fault:
                raise Fault(f"{place}, {machine.core}: {fault}") from None
            if result >= 0:
                values[result] = value

        return act


def _check_capacity(body: ir.Block) -> None:
    for op, space, nbytes in claims(body):
        if nbytes > Chip.capacity(space):
            raise Fault(
                f'{_place_of(op)}: buffer overflow: "{space}" has {Chip.capacity(space)} bytes, '
                f"and the kernel needs {nbytes} by here"
            )


def _dtype(value: ir.Value) -> np.dtype:
    return ELEMENTS[memrefs.element_of(value)]


def _is_unified(value: ir.Value) -> bool:
    return memrefs.space_of(value) == MemorySpace.UNIFIED


def _as_half(half: int, action: Action) -> Action:
    def act(machine: _Machine) -> None:
        machine.core.half = half
        action(machine)
        machine.core.half = None

    return act


def _bitcast(dtype: np.dtype) -> Callable[[MemRef], MemRef]:
    return lambda view: view.storage.view(dtype, view.offset, view.sizes, view.strides)


def _arithmetic(function: Callable[..., Any], inputs: list[int], result: int) -> Action:
    first, last = inputs[0], inputs[-1]

    def unary(machine: _Machine) -> None:
        machine.values[result] = function(machine.values[first])

    def binary(machine: _Machine) -> None:
        values = machine.values
        values[result] = function(values[first], values[last])

    return unary if len(inputs) == 1 else binary


def _loop(bounds: list[int], variable: int, body: list[Action]) -> Action:
    def act(machine: _Machine) -> None:
        values = machine.values
        for position in range(*(values[slot] for slot in bounds)):
            values[variable] = position
            for inner in body:
                inner(machine)

    return act


def _branch(condition: int, body: list[Action]) -> Action:
    def act(machine: _Machine) -> None:
        if machine.values[condition]:
            for inner in body:
                inner(machine)

    return act
