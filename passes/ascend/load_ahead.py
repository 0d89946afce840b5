"""The `load-ahead` pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith, scf

from npucc.dialects.ascend import ops
from npucc.dialects.ascend.footprint import buffer_bytes
from npucc.passes.ascend.effects import buffers_of, is_pure, with_nested, written_by
from npucc.passes.ascend.level import LEGALIZED
from npucc.passes.base import Pass

_EARLY_BYTES = 16 << 10  # which are then held for longer


@dataclass(frozen=True)
class LoadAhead(Pass):
    """Load the next turn's tile as soon as this turn's has been read, if the turn then stalls.

        scf.for %i ... {                      "ascend.load"(%x[first], %tile)
          "ascend.load"(%x[%i], %tile)        scf.for %i ... {
          "ascend.cast"(%tile, %wide)    ->     "ascend.cast"(%tile, %wide)
          ...                                   scf.if more { "ascend.load"(%x[%i + 1], %tile) }
          %mean = memref.load ...               ...

    A second copy of the tile would not help: the scalar unit issues the next turn's load, and it
    is still waiting for the vector unit. For that reason, small loads outside loops go first too.
    """

    takes = (LEGALIZED,)

    def run(self, module: ir.Module) -> None:
        for function in module.body:
            writes = Counter(written_by(function))
            for loop in [op for op in with_nested(function) if op.name == "scf.for"]:
                _load_ahead(loop, writes)
            _load_first(function.regions[0].blocks[0], writes)


def _load_first(block: ir.Block, writes: Counter[ir.Value]) -> None:
    body, room = list(block.operations), _EARLY_BYTES
    work = (op for op in body if len(op.regions) or isinstance(op, ops.VectorInstruction))
    if (first := next(work, None)) is None:
        return
    waiting = body[body.index(first) :]
    for op in [each for each in waiting if isinstance(each, ops.Load)]:
        (source, tile), steps = buffers_of(op), _steps_of(op, waiting)
        is_free = all(is_pure(each) or each == tile.owner for each in steps)
        if is_free and not writes[source] and writes[tile] == 1 and buffer_bytes(tile) <= room:
            room -= buffer_bytes(tile)
            for each in (*steps, op):
                each.move_before(first)
                waiting.remove(each)


def _load_ahead(loop: ir.OpView, writes: Counter[ir.Value]) -> None:
    body = list(loop.regions[0].blocks[0].operations)
    stall = max((n for n, op in enumerate(body) if any(map(_stalls, with_nested(op)))), default=0)
    start, end, step = loop.operands
    for op in body[:stall]:
        work = [each for each in with_nested(op) if not is_pure(each) and not _is_branch(each)]
        if len(work) != 1 or not isinstance(work[0], ops.Load):
            continue
        source, tile = buffers_of(work[0])
        users = [
            n for n, x in enumerate(body) if any(tile in buffers_of(y) for y in _instructions(x))
        ]
        steps = _steps_of(op, body)
        if writes[source] or writes[tile] > 1 or tile.owner not in body or users[-1] >= stall:
            continue
        if all(is_pure(each) or each == tile.owner for each in steps):
            tile.owner.move_before(loop)
            steps = [*filter(is_pure, steps), op]
            with ir.InsertionPoint(loop), op.location:
                _repeat(steps, loop, start, end)
            with ir.InsertionPoint(body[users[-1] + 1]), op.location:
                _repeat(steps, loop, arith.addi(loop.induction_variable, step), end)
            op.erase()
            return _load_ahead(loop, writes + Counter([tile]))


def _stalls(op: ir.OpView) -> bool:
    """Whether the scalar unit waits until the vector unit has got this far."""
    return isinstance(op, ops.Select | ops.Arange) or op.name == "memref.load"


def _is_branch(op: ir.OpView) -> bool:
    return op.name in ("scf.if", "scf.yield")


def _instructions(op: ir.OpView) -> Iterator[ir.OpView]:
    return (each for each in with_nested(op) if not is_pure(each))


def _steps_of(op: ir.OpView, body: Sequence[ir.OpView]) -> list[ir.OpView]:
    """The ops of the body that make its operands, in order."""
    needed = {value for each in with_nested(op) for value in each.operands}
    steps = []
    for earlier in reversed(body[: body.index(op)]):
        if needed.intersection(earlier.results):
            needed.update(earlier.operands)
            steps.append(earlier)
    return steps[::-1]


def _repeat(steps: Sequence[ir.OpView], loop: ir.OpView, turn: ir.Value, end: ir.Value) -> None:
    """Add copies of the ops for another turn, which run if there is such a turn."""
    branch = scf.IfOp(arith.cmpi(arith.CmpIPredicate.slt, turn, end))
    new = {loop.induction_variable: turn}
    with ir.InsertionPoint(branch.then_block):
        for step in steps:
            copy = step.clone()
            new |= zip(step.results, copy.results)
            for each in with_nested(copy):
                for number, value in enumerate(each.operands):
                    each.operands[number] = new.get(value, value)
        scf.YieldOp([])
