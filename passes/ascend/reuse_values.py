"""The `reuse-values` pass."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from torch_mlir import ir

from npucc.dialects.ascend import memrefs, ops
from npucc.dialects.ascend.footprint import VIEWS, allocation_of, buffer_bytes, nested_ops
from npucc.dialects.targets import Target
from npucc.passes.ascend.effects import blocks_of, buffers_of, is_pure, with_nested, written_by
from npucc.passes.ascend.level import LEGALIZED
from npucc.passes.base import Pass

_HOISTED_SHARE = 1 / 5  # of the scratchpad


@dataclass(frozen=True)
class ReuseValues(Pass):
    """Compute each vector value once, and before its loop if every turn would give the same.

        scf.for ... {                           "ascend.cast"(%weights, %w)
          "ascend.cast"(%weights, %w)           scf.for ... {
          "ascend.cast"(%x, %a)            ->     "ascend.cast"(%x, %a)
          "ascend.cast"(%x, %b)                   "ascend.binary"(%a, %a, %c)
          "ascend.binary"(%a, %b, %c)

    A value that is only copied somewhere is computed there.
    A value is a buffer that one op writes, so this comes before `reuse-buffers`.
    """

    takes = (LEGALIZED,)

    target: Target

    def run(self, module: ir.Module) -> None:
        for function in module.body:
            body = function.regions[0].blocks[0]
            values = _Values(body, self.target.scratchpad.capacity * _HOISTED_SHARE)
            values.merge(body, {})
            for op in reversed(list(nested_ops(body))):
                if op.name == "scf.for":
                    values.hoist(op)
            for copy in [op for op in nested_ops(body) if isinstance(op, ops.Copy)]:
                values.forward(copy)


class _Values:
    def __init__(self, body: ir.Block, room: float) -> None:
        self._writes = Counter(buffer for op in body.operations for buffer in written_by(op))
        self._room, self._kept = room, set[ir.Value]()

    def merge(self, block: ir.Block, known: dict[Hashable, ir.OpView]) -> None:
        """`known` has the ops whose operands still hold what they did then."""
        for op in list(block.operations):
            is_value = self._defines(op) or op.name == "memref.load"
            if is_value and (twin := known.get(key := _computation(op))):
                _replace(op, twin)
                continue
            if changed := set(written_by(op)):
                known = {k: old for k, old in known.items() if changed.isdisjoint(_sources(old))}
            if is_value:
                known[key] = op
            for inner in blocks_of(op):
                self.merge(inner, dict(known))

    def hoist(self, loop: ir.OpView) -> None:
        """Move out what the loop does not change, the smallest first, while there is room."""
        body, changed = loop.regions[0].blocks[0], set(written_by(loop))
        inside = {*body.arguments, *(each for op in nested_ops(body) for each in op.results)}
        inside.update(x for op in nested_ops(body) for b in blocks_of(op) for x in b.arguments)
        needs: dict[ir.Value, list[ir.OpView]] = {}
        fixed, used = set[ir.Value](), list[ir.Value]()
        for op in _turn(body):
            if op.name == "memref.alloc":
                needs[op.result] = [op]
                continue
            may_move = is_pure(op) or (self._defines(op) and _is_safe(op))
            if may_move and all(x in needs for x in inside & {*op.operands}):
                steps = [step for each in op.operands for step in needs.get(each, ())]
                if is_pure(op):
                    needs[op.results[0]] = [*dict.fromkeys(steps), op]
                    continue
                if changed.intersection(_sources(op)) <= fixed:
                    steps += (step for each in _sources(op) for step in needs.get(each, ()))
                    needs[_result(op)] = [*dict.fromkeys(steps), op]
                    fixed.add(_result(op))
                    continue
            if not is_pure(op):
                used += (x for each in with_nested(op) for x in buffers_of(each) if x in fixed)
        moving, waiting = set[ir.OpView](), list(dict.fromkeys(used))
        while waiting:
            waiting.remove(buffer := min(waiting, key=buffer_bytes))
            if sum(map(buffer_bytes, self._kept | {buffer})) <= self._room:
                self._kept.add(buffer)
                moving.update(needs[buffer])
            else:
                waiting += (each for each in _sources(needs[buffer][-1]) if each in fixed)
        for op in [op for op in _turn(body) if op in moving]:
            _move_before(op, loop)

    def forward(self, copy: ops.Copy) -> None:
        """Have the op just before a copy write to the copy's destination itself."""
        ahead = itertools.takewhile(copy.__ne__, copy.operation.block.operations)
        *_, op = None, *(each for each in ahead if not is_pure(each))
        if not isinstance(op, ops.LANEWISE) or not self._defines(op):
            return
        source, destination = copy.operands
        others = [
            each for each in op.operands[:-1] if memrefs.is_buffer(each) and each != destination
        ]
        is_private = source == op.operands[-1] == _result(op) and len(list(source.uses)) == 2
        if is_private and allocation_of(destination) not in map(allocation_of, others):
            op.move_before(copy)
            op.operands[len(op.operands) - 1] = destination
            copy.erase()
            source.owner.erase()

    def _defines(self, op: ir.OpView) -> bool:
        """Whether the op alone gives a buffer its value, wherever that buffer can be seen."""
        if not isinstance(op, ops.VectorInstruction | ops.Copy):
            return False
        buffer = _result(op)
        is_local = isinstance(buffer, ir.OpResult) and buffer.owner.parent == op.parent
        return is_local and self._writes[buffer] == 1


def _turn(body: ir.Block) -> Iterator[ir.OpView]:
    """The ops that run at most once in a turn of a loop."""
    for op in body.operations:
        if op.name == "scf.if" or isinstance(op, ops.EachHalf):
            yield from _turn(op.regions[0].blocks[0])
        else:
            yield op


def _is_safe(op: ir.OpView) -> bool:
    """Whether it does no harm in a turn that would have skipped it."""
    is_fixed = all(each.type.has_static_shape for each in op.operands if memrefs.is_buffer(each))
    return op.parent.name != "scf.if" or (is_fixed and not isinstance(op, ops.Gather))


def _move_before(op: ir.OpView, loop: ir.OpView) -> None:
    """An instruction that leaves the region of the vector cores needs one of its own."""
    parent = op.parent
    while parent.name == "scf.if":
        parent = parent.parent
    if parent != loop.operation and isinstance(op, ops.VectorInstruction | ops.Copy):
        half = ops.EachHalf(ip=ir.InsertionPoint(loop), loc=op.location)
        half.body.blocks.append(ir.IndexType.get(), arg_locs=[op.location]).append(op)
    else:
        op.move_before(loop)


def _replace(op: ir.OpView, twin: ir.OpView) -> None:
    old, new = (each.result if len(each.results) else _result(each) for each in (op, twin))
    old.replace_all_uses_with(new)
    for each in dict.fromkeys([op.operation, old.owner.operation]):
        each.erase()


def _result(op: ir.OpView) -> ir.Value:
    return buffers_of(op)[-1]


def _sources(op: ir.OpView) -> list[ir.Value]:
    return buffers_of(op) if op.name == "memref.load" else buffers_of(op)[:-1]


def _computation(op: ir.OpView, result: ir.Value | None = None) -> Hashable:
    """The same for two ops that differ only in the buffer that they write."""
    if result is None and not len(op.results):
        result = _result(op)

    def operand(value: ir.Value) -> Hashable:
        if isinstance(value, ir.OpResult) and value.owner.name in VIEWS:
            return _computation(value.owner, result), value.type
        return value.type if result is not None and value == result else value

    attributes = tuple((name, op.attributes[name]) for name in op.attributes)
    return op.name, attributes, tuple(map(operand, op.operands))
