"""Emits a scatter's updates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from npucc.dialects.index import Index, conditions
from npucc.dialects.stage import Combiner
from npucc.dialects.tensor import Access
from npucc.dialects.tile import TileOp
from npucc.passes.cpu.builder import Value
from npucc.passes.cpu.evaluator import BodyEmitter, given
from npucc.passes.cpu.indices import LANE
from npucc.passes.cpu.points import Point


def scatter(evaluator: BodyEmitter, op: TileOp, point: Point, is_vector: bool) -> None:
    """Lanes with positions of their own are computed and checked at once, and written in turn."""
    builder, indices, lanes = evaluator.builder, evaluator.indices, evaluator.lanes
    values, at = evaluator.values([point.place(value) for value in op.values]), point.target(op)
    if not is_vector or (LANE in at.address.axes and not any(x.lanes for x in values[1:])):
        return _update(evaluator, op, at, values)
    readers = list(map(builder.lane_reader, values))

    def write(lane: Index) -> None:
        own = at.map_indices(lambda index: index.substitute({LANE: lane}))
        scalars = [read(indices.value(lane)) for read in readers]
        indices.when(
            conditions(own.guards), lambda: _update(evaluator, op, replace(own, guards=()), scalars)
        )

    def turn(lane: Value, state: list[Value]) -> list[Value]:
        write(indices.bind(lane, Index.of(lanes)))
        return state

    if at.guards:
        builder.loop(builder.constant(0), builder.constant(lanes), 1, [], turn)
    for lane in range(0 if at.guards else lanes):
        write(Index.of(lane))


def _update(evaluator: BodyEmitter, op: TileOp, at: Access, values: Sequence[Value]) -> None:
    (update, *positions), memory = values, evaluator.memory
    value = given(update)
    if op.combiner is not Combiner.SET:
        with evaluator.builder.loads_stay_inside():
            earlier = memory.load(at, positions, evaluator.lanes)
        value = op.combiner.combine(given(earlier), value)
    memory.store(at, evaluator.value(value.narrow(op.result.dtype)), evaluator.lanes, positions)
