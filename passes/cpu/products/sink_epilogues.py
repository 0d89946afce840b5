"""The `sink-epilogues` pass."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from npucc.dialects.index import axes_of, axis, conditions
from npucc.dialects.tile import Loop, Statement, TileKernel, TileOp
from npucc.passes.base import TilePass
from npucc.passes.cpu.products.matching import is_epilogue


@dataclass(frozen=True)
class SinkEpilogues(TilePass):
    """Moves the map after a contraction into the last turn of the loop over its depth.

        loop (3) { contract %s resume ... }        loop (3) {
        map %y { relu(%s) }                   ->     contract %s resume ...
                                                     map %y where d1 >= 2 { relu(%s) } }

    The microkernel then applies it to the sums while they are still in registers.
    """

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        return _sunk(kernel.body)


def _sunk(steps: Iterable[Statement]) -> tuple[Statement, ...]:
    done: list[Statement] = []
    for step in steps:
        last = done[-1] if done else None
        if (
            isinstance(last, Loop)
            and isinstance(step, TileOp)
            and (loop := _ending_with(last, step))
        ):
            done[-1] = loop
        else:
            done.append(replace(step, body=_sunk(step.body)) if isinstance(step, Loop) else step)
    return tuple(done)


def _ending_with(loop: Loop, op: TileOp) -> Loop | None:
    """`loop` with `op` in its last turn, if it surely has one and `op` is an epilogue there."""
    if not loop.count.constant or loop.where:
        return None
    axes = dict(enumerate(axes_of(op.extents, op.depth + 1), op.depth))
    moved = op.substitute(axes)
    moved = replace(
        moved,
        at=tuple(index.substitute(axes) for index in op.at),
        where=conditions((*moved.where, axis(op.depth, loop.count) - (loop.count - 1))),
        depth=op.depth + 1,
    )
    *others, last = loop.body
    if isinstance(last, Loop):
        inner = _ending_with(last, moved)
        return None if inner is None else replace(loop, body=(*others, inner))
    return replace(loop, body=(*loop.body, moved)) if is_epilogue(moved, last) else None
