"""Reductions that take their points in turns, as maps that start their states and update them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from npucc.dialects import scalar
from npucc.dialects.index import axes_of
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor, dense_strides


@dataclass
class States:
    """What runs once, and what runs in each turn. An update's reduced axes only count the turns.

    A turn with several points is the reduction itself, which resumes. Several states take one
    point a turn. Reductions of one loop share their earlier states, and what depends only on those,
    which lack the last dims of the result if they are the same along them.
    """

    starts: list[Stage] = field(default_factory=list)
    _updates: list[Stage] = field(default_factory=list)
    _last: list[Stage] = field(default_factory=list)
    _known: dict[Hashable, Tensor] = field(default_factory=dict)

    @property
    def updates(self) -> list[Stage]:
        """The earlier states change last, so that everything sees their old values."""
        return self._updates + self._last[::-1]

    def add(self, stage: Stage, shared: int) -> None:
        combiner, rank = stage.combiner, stage.result.rank
        *initial, identity = combiner.start(stage.result.dtype)
        self.starts.append(_start(stage, stage.result, identity))
        if combiner.states == 1 and (len(stage.reduced) > 1 or stage.loop != (rank, 1)):
            self._updates.append(stage)
            return
        values = [_safe(x, stage) for x in (stage.values if initial else [stage.term])]
        values[0] = scalar.select(scalar.holds(*stage.where), values[0], [*initial, identity][0])
        used = scalar.axes_used(scalar.walk(*values[:-1]))
        dims = max([shared, *(position + 1 for position in used if position < rank)])

        fresh, states = [], []
        for number, start in enumerate(initial):
            key = combiner, *(_narrowed(stage, dims, value).term for value in values[: number + 1])
            if key not in self._known:
                self._known[key] = _narrowed(stage, dims, start).result
                self.starts.append(_start(stage, self._known[key], start))
                fresh.append(number)
            states.append(scalar.read(self._known[key], stage.axes[:dims]))
        own = scalar.load(stage.write)
        *earlier, total = combiner.merge([*states, own], values)
        for number in fresh:
            update = _narrowed(stage, dims, earlier[number])
            self._last.append(replace(update, result=states[number].detail.tensor))
        total = self._with_factors(total, {own, values[-1]}, stage, dims)
        self._updates.append(replace(_narrowed(stage, rank, total), result=stage.result))

    def _with_factors(self, value: Scalar, late: set[Scalar], stage: Stage, dims: int) -> Scalar:
        """`value`, reading from a map each largest part of it that `late` has no share in."""
        if value in late or not value.args:
            return value
        if not late.isdisjoint(scalar.walk(value)):
            args = (self._with_factors(arg, late, stage, dims) for arg in value.args)
            return scalar.apply(value.op, *args)
        factor = _narrowed(stage, dims, value)
        if factor.term not in self._known:
            self._known[factor.term] = factor.result
            self._updates.append(factor)
        return scalar.read(self._known[factor.term], stage.axes[:dims])


def _start(stage: Stage, state: Tensor, value: Scalar) -> Stage:
    return Stage(Kind.MAP, state, (value,), origins=stage.origins, tiles=stage.tiles[: state.rank])


def _narrowed(stage: Stage, dims: int, value: Scalar) -> Stage:
    """A map of `value` in each turn of `stage`, on only its first dims."""
    rank, shape = stage.result.rank, stage.result.shape[:dims]
    order = [dim for dim in stage.result.order if dim < dims]
    return Stage(
        Kind.MAP,
        Tensor(shape, value.dtype, dense_strides(shape, order)),
        (scalar.substitute(value, dict(enumerate(axes_of(stage.reduced, dims), rank))),),
        stage.reduced,
        origins=stage.origins,
        tiles=(*(stage.tiles[:dims] or [0] * dims), *[1] * len(stage.reduced)),
        loop=stage.loop
        and (stage.loop[0] - (rank - dims) * (stage.loop[0] >= rank), stage.loop[1]),
    )


def _safe(value: Scalar, stage: Stage) -> Scalar:
    """`value`, guarded if it might read outside a tensor at a point that is left out."""
    reads = (node.detail for node in scalar.walk(value) if node.op == "read")
    inside = all(at.below(n) for each in reads for at, n in zip(each.indices, each.tensor.shape))
    return value if inside else scalar.protected(value, stage.where)
