"""A reduction that takes its points in turns, as maps that start its states and update them."""

from __future__ import annotations

from dataclasses import replace

from npucc.dialects import scalar
from npucc.dialects.index import ONE, ZERO
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor, dense_strides


def with_states(stage: Stage) -> tuple[list[Stage], list[Stage]]:
    """What runs once, and what runs in each turn. An update's reduced axes only count the turns.

    A turn with several points is the reduction itself, which resumes. Several states take one
    point a turn, and are updated from the last to the first, so that each sees the old ones.
    """
    combiner, rank = stage.combiner, stage.result.rank
    states = [_state(stage, number) for number in range(combiner.states - 1)] + [stage.result]
    starts = [
        Stage(Kind.MAP, state, (value,), origins=stage.origins, tiles=stage.tiles[:rank])
        for state, value in zip(states, combiner.start(stage.result.dtype))
    ]
    if combiner.states == 1 and (len(stage.reduced) > 1 or stage.loop != (rank, 1)):
        return starts, [stage]
    places = ([ZERO if n == 1 else at for at, n in zip(stage.axes, s.shape)] for s in states)
    old = list(map(scalar.read, states, places))
    first, *others = stage.values if combiner.states > 1 else [stage.term]
    first = scalar.select(scalar.holds(*stage.where), _safe(first, stage), starts[0].term)
    new = combiner.merge(old, [first, *(_safe(value, stage) for value in others)])
    tiles = (*(stage.tiles[:rank] or [0] * rank), *[1] * len(stage.reduced))
    updates = [
        replace(
            stage,
            kind=Kind.MAP,
            result=state,
            values=(value,),
            where=(),
            tiles=tiles,
        )
        for state, value in zip(states, new)
    ]
    return starts, updates[::-1]


def _safe(value: Scalar, stage: Stage) -> Scalar:
    """`value`, guarded if it might read outside a tensor at a point that is left out."""
    reads = (node.detail for node in scalar.walk(value) if node.op == "read")
    inside = all(at.below(n) for each in reads for at, n in zip(each.indices, each.tensor.shape))
    return value if inside else scalar.protected(value, stage.where)


def _state(stage: Stage, number: int) -> Tensor:
    """One that is not the result has a single element along the dims that it is the same on."""
    used = scalar.axes_used(scalar.walk(*stage.values[: number + 1]))
    used = used.union(*(condition.axes for condition in stage.where))
    shape = tuple(n if dim in used else ONE for dim, n in enumerate(stage.result.shape))
    return Tensor(shape, stage.result.dtype, dense_strides(shape, stage.result.order))
