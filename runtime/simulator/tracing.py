"""Lists the ops that a core issues, by working out only the loop bounds, conditions and sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch_mlir import ir

from npucc.dialects.ascend import memrefs, ops
from npucc.dialects.ascend.chip import VECTOR_CORES_PER_CUBE, MemorySpace
from npucc.dialects.ascend.footprint import VIEWS, allocation_of
from npucc.runtime.simulator.costs import Cost, Place, cost_of
from npucc.runtime.simulator.scalars import arithmetic_of, options_of


@dataclass(frozen=True, eq=False)
class Step:
    """One op. Buffers are numbered, the function's arguments first."""

    name: str
    cost: Cost
    reads: tuple[int, ...]
    writes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Alternate:
    """The turn to the other copy of a double buffer."""

    buffer: int


@dataclass(frozen=True, eq=False)
class Switch:
    """What follows runs on this core of the block: 0 is its own, and 1 and 2 its vector cores."""

    core: int


@dataclass(frozen=True)
class Drain:
    """Nothing more is issued until all that came before has ended."""


TraceItem = Step | Alternate | Switch | Drain
Trace = list[TraceItem]
_Action = Callable[[list[Any], Trace], None]
_SWITCHES = [Switch(core) for core in range(1 + VECTOR_CORES_PER_CUBE)]


class Tracer:
    """Knows no tensor's values: it takes each as zero, and a condition on one as true,
    unless its branch is marked `unlikely`.

    It reads blocks backwards, so that it knows which values are needed by the time it meets them.
    Equal work gives equal traces, made of the same objects.
    """

    def __init__(self, function: ir.OpView) -> None:
        body = function.regions[0].blocks[0]
        self._initial: list[Any] = [0]  # the core's number
        self._slots: dict[ir.Value, int] = {}
        self._buffers = {argument: n for n, argument in enumerate(body.arguments)}
        self._sizes = [self._slot(each) for each in body.arguments if not memrefs.is_buffer(each)]
        self._run = self._block(body)
        self._slots.clear()
        self._buffers.clear()

    def trace(self, core: int, sizes: Sequence[int]) -> Trace:
        values = [core, *self._initial[1:]]
        for slot, size in zip(self._sizes, sizes, strict=True):
            values[slot] = size
        trace: Trace = []
        self._run(values, trace)
        return trace

    def _slot(self, value: ir.Value | int) -> int:
        """Asking for a value's slot is what makes it needed."""
        if isinstance(value, int):
            self._initial.append(value)
            return len(self._initial) - 1
        if value not in self._slots:
            maker = value.owner.name if isinstance(value, ir.OpResult) else None
            start = value.owner.attributes["value"].value if maker == "arith.constant" else 0
            self._slots[value] = 0 if maker == "ascend.core_id" else self._slot(int(start))
        return self._slots[value]

    def _buffer(self, view: ir.Value) -> int:
        return self._buffers.setdefault(allocation_of(view), len(self._buffers))

    def _block(self, block: ir.Block) -> _Action:
        parts: list[_Action | Trace] = []
        for op in reversed(list(block.operations)):
            part = self._part(op)
            if isinstance(part, list) and parts and isinstance(parts[0], list):
                parts[0] = part + parts[0]
            elif part:
                parts.insert(0, part)

        def run(values: list[Any], trace: Trace) -> None:
            for part in parts:
                if isinstance(part, list):
                    trace += part
                else:
                    part(values, trace)

        return run

    def _part(self, op: ir.OpView) -> _Action | Trace:
        """What an op adds to the trace, or a function that finds that out."""
        if op.name == "scf.for":
            return self._loop(op)
        if op.name == "scf.if":
            return self._branch(op)
        if isinstance(op, ops.EachHalf):
            return self._halves(op)
        if isinstance(op, ops.TwoCopies):
            return [Alternate(self._buffer(op.buffer))]
        if isinstance(op, ops.Barrier):
            return [Drain()]
        if op.name not in VIEWS and any(map(memrefs.is_buffer, op.operands)):
            return self._instruction(op)
        if (function := arithmetic_of(op)) is None or op.result not in self._slots:
            return []
        result, inputs = self._slots[op.result], list(map(self._slot, op.operands))
        return lambda values, _: values.__setitem__(result, function(*[values[n] for n in inputs]))

    def _loop(self, op: ir.OpView) -> _Action:
        block = op.regions[0].blocks[0]
        body, bounds = self._block(block), list(map(self._slot, op.operands))
        variable = self._slots.get(block.arguments[0])

        def run(values: list[Any], trace: Trace) -> None:
            turns = range(*[values[slot] for slot in bounds])
            if variable is not None:
                for values[variable] in turns:
                    body(values, trace)
            elif turns:
                once: Trace = []
                body(values, once)
                trace += once * len(turns)

        return run

    def _branch(self, op: ir.OpView) -> _Action | Trace:
        body = self._block(op.regions[0].blocks[0])
        if _depends_on_data(op.operands[0]):
            return [] if "unlikely" in op.attributes else body
        condition = self._slot(op.operands[0])
        return lambda values, trace: body(values, trace) if values[condition] else None

    def _halves(self, op: ir.OpView) -> _Action:
        block = op.regions[0].blocks[0]
        body, half = self._block(block), self._slot(block.arguments[0])

        def run(values: list[Any], trace: Trace) -> None:
            for values[half], switch in enumerate(_SWITCHES[1:]):
                trace.append(switch)
                body(values, trace)
            trace.append(_SWITCHES[0])

        return run

    def _instruction(self, op: ir.OpView) -> _Action | Trace:
        name, options = op.name, options_of(op)
        views = list(filter(memrefs.is_buffer, op.operands))
        kinds = [
            (self._buffer(v), MemorySpace(memrefs.space_of(v) or ""), memrefs.element_of(v))
            for v in views
        ]
        extents = [part for view in views for part in _extents(view)]
        is_product = name == "ascend.matmul"
        extents.append([x for x in op.operands if is_product and isinstance(x.type, ir.IndexType)])
        slots = [self._slot(x) for part in extents for x in part if not isinstance(x, int)]
        known = [[x if isinstance(x, int) else None for x in part] for part in extents]
        buffers, reads = tuple(kind[0] for kind in kinds), len(views) - (name != "memref.load")
        label = "element access" if name.startswith("memref.") else name.removeprefix("ascend.")

        @cache
        def step(*dynamic: int) -> Step:
            given = iter(dynamic)
            *parts, sizes = (tuple(next(given) if x is None else x for x in xs) for xs in known)
            places = [Place(*kind, *parts[2 * n : 2 * n + 2]) for n, kind in enumerate(kinds)]
            cost = cost_of(name, options, places, sizes)
            return Step(options.get("function", label), cost, buffers[:reads], buffers[reads:])

        if not slots:
            return [step()]
        return lambda values, trace: trace.append(step(*[values[slot] for slot in slots]))


def _depends_on_data(value: ir.Value) -> bool:
    waiting, seen = [value], {value}
    while waiting:
        if isinstance(each := waiting.pop(), ir.OpResult):
            if each.owner.name == "memref.load" and memrefs.BOUND not in each.owner.attributes:
                return True
            waiting += (fresh := set(each.owner.operands) - seen)
            seen |= fresh
    return False


def _extents(view: ir.Value) -> tuple[list[ir.Value | int], list[ir.Value | int]]:
    """Its sizes and its strides."""
    op = view.owner if isinstance(view, ir.OpResult) else None
    if op is None or op.name not in VIEWS:
        return list(view.type.shape), list(view.type.get_strides_and_offset()[0])
    if op.name == "ascend.bitcast":
        return _extents(op.operands[0])
    dynamic = list(op.operands)[1:]
    _, sizes, strides = (
        [dynamic.pop(0) if ir.ShapedType.is_dynamic_size(n) else n for n in op.attributes[part]]
        for part in ("static_offsets", "static_sizes", "static_strides")
    )
    return sizes, _extents(op.operands[0])[1] if op.name == "memref.subview" else strides
