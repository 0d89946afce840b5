"""The Python mirror of the `npu` primitives. A stage defines one tensor, element by element."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Self

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, ZERO, Index, axes_of, conditions, product
from npucc.dialects.scalar import Scalar
from npucc.dialects.tensor import Access, Shape, Tensor


class Kind(Enum):
    """What a stage does with its `values`. Its axes are the result's dims, then `reduced`."""

    MAP = "map"
    """`(value,)`: each element is `value`. If it has `along`, it is pinned: those dims are
    never split or merged, and it is stored, as is what it reads. In a kernel, `where` may leave
    out the rows that a last chunk lacks, which are then not written."""
    REDUCE = "reduce"
    """`(value,)`: each element combines `value` over the reduced axes. A combiner with several
    states takes a value for each, and the result is the last state."""
    CONTRACT = "contract"
    """`(left, right)`: a sum of products, for the matrix unit or a register-blocked loop.
    `(left, right, start, scale)`: a sum of `(left * right + start) * scale`, in which all but the
    scale are int32. The scale is the same throughout a group of the depth and the start is zero
    after its first point, so a unit sums a group exactly, and scales it once."""
    SCAN = "scan"
    """`(value,)`: each element combines `value` up to itself, on the one dim in `along`."""
    SCATTER = "scatter"
    """`(initial, update, *positions)`: each element starts as `initial`. Then each point of the
    reduced axes, in order, combines `update` into the element at `positions` on the dims in
    `along`. Positions are in range, and only `initial` may use the axes in `along`."""
    SORT = "sort"
    """`(*words,)`: each point is a record of integers, which compare word by word. `along` is
    the dim that holds a record's words, then the one along which the records are put in rising
    order. No word uses the first of those axes."""


class Combiner(Enum):
    SUM = "sum"
    PROD = "prod"
    MAX = "max"
    MIN = "min"
    SPREAD = "spread"
    """The sum of squared deviations from the mean; `split-reductions` turns it into sums."""
    LOG_SUM = "log_sum"
    """The logarithm of the sum of exponentials; for scan only."""
    SET = "set"
    """The later value; for scatter only."""
    SCALED_SUM = "scaled_sum"
    """Two states. Each point is `(e, x)`, which stands for `x * exp(e)`. They become the greatest
    `e`, and the sum in units of its `exp`. A point that is left out counts as `(-inf, x)`."""

    @property
    def states(self) -> int:
        return 2 if self is Combiner.SCALED_SUM else 1

    def start(self, dtype: DType) -> tuple[Scalar, ...]:
        """Each state before any point."""
        return (Combiner.MAX.identity(dtype),) * (self.states - 1) + (self.identity(dtype),)

    def merge(self, states: Sequence[Scalar], values: Sequence[Scalar]) -> tuple[Scalar, ...]:
        """Each state after one more point. None depends on a later state or value."""
        if self is not Combiner.SCALED_SUM:
            return (self.combine(*states, *values),)
        top = Combiner.MAX.combine(states[0], values[0])
        old, new = (scalar.exp_below(each[0], top) * each[1] for each in (states, values))
        return top, old + new

    def identity(self, dtype: DType) -> Scalar:
        dtype = dtype.compute
        values = {Combiner.PROD: 1, Combiner.MAX: dtype.lowest, Combiner.MIN: dtype.highest}
        values[Combiner.LOG_SUM] = dtype.lowest
        return scalar.const(values.get(self, 0), dtype)

    def combine(self, state: Scalar, value: Scalar) -> Scalar:
        if self is Combiner.SET:
            return value
        if self is Combiner.LOG_SUM:
            low, high = (scalar.apply(end, state, value) for end in ("min", "max"))
            gap = scalar.select(low.eq(high), 0, low - high)  # infinities may be equal
            return high + scalar.apply("log1p", scalar.apply("exp", gap))
        return scalar.apply({"sum": "add", "prod": "mul"}.get(self.value, self.value), state, value)


@dataclass(frozen=True)
class Origin:
    """The torch op that a stage came from, and where the user called it."""

    op: str
    module: str = ""
    file: str = ""
    line: int = 0


@dataclass(frozen=True, eq=False)
class Computation:
    """What a stage on whole tensors and one on a tile have in common.

    Points where one of `where` is negative take no part: nothing is read there. Values have the
    result's compute type, and are narrowed as they are stored. Only a map may narrow.
    """

    kind: Kind
    result: Tensor
    values: tuple[Scalar, ...]
    reduced: Shape = ()
    combiner: Combiner = Combiner.SUM
    where: tuple[Index, ...] = ()
    along: tuple[int, ...] = ()
    origins: tuple[Origin, ...] = ()

    @cached_property
    def nodes(self) -> list[Scalar]:
        return scalar.walk(*self.values)

    @cached_property
    def reads(self) -> list[Access]:
        return [node.detail for node in self.nodes if node.op == "read"]

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(access.tensor for access in self.reads))

    @property
    def may_fail(self) -> bool:
        return any(node.op == "check" for node in self.nodes)

    @property
    def is_scaled(self) -> bool:
        """Whether it is a contraction with scales by group."""
        return self.kind is Kind.CONTRACT and len(self.values) == 4

    @property
    def term(self) -> Scalar:
        """What one point contributes to a map, reduce, contract or scan."""
        if self.is_scaled:
            left, right, start, scale = self.values
            return (left * right + start).cast(scale.dtype) * scale
        return self.values[0] * self.values[1] if self.kind is Kind.CONTRACT else self.values[0]

    def map_values(self, change: Callable[[Scalar], Scalar]) -> Self:
        return replace(self, values=tuple(map(change, self.values)))

    def map_accesses(self, change: Callable[[Access], Access]) -> Self:
        return self.map_values(lambda value: scalar.map_accesses(value, change))

    def substitute(self, axes: Mapping[int, Index]) -> Self:
        """Replace axes in the body and the conditions; the caller changes the extents to suit."""
        values = tuple(scalar.substitute(value, axes) for value in self.values)
        where = conditions(condition.substitute(axes) for condition in self.where)
        return replace(self, values=values, where=where)


@dataclass(frozen=True, eq=False)
class Stage(Computation):
    """`tiles` is the schedule: for each axis its tile size, or zero to take it whole.

    Neighbours in a kernel that have a `loop` share one. It names the axis that each of them steps
    along and by how much, and in a turn each reads only what the others made in that turn.

    The result takes the memory of the `tied` tensor, which no later stage reads. A tied scatter
    starts from what is there, so it touches only its updates, and no point walks its `along`.
    """

    tiles: tuple[int, ...] = ()
    loop: tuple[int, ...] = ()
    tied: Tensor | None = None

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        tied = () if self.tied is None else (self.tied,)
        return tuple(dict.fromkeys((*(access.tensor for access in self.reads), *tied)))

    @property
    def is_update(self) -> bool:
        """Whether it writes only a part of the memory that it is tied to."""
        return self.kind is Kind.SCATTER and self.tied is not None

    @cached_property
    def extents(self) -> Shape:
        extents = (*self.result.shape, *self.reduced)
        if self.is_update:
            return tuple(ONE if n in self.along else extent for n, extent in enumerate(extents))
        return extents

    @cached_property
    def axes(self) -> tuple[Index, ...]:
        return axes_of(self.extents)

    @cached_property
    def volume(self) -> Index:
        """How many points it has. A scatter's do not walk its dims, nor a sort's its words."""
        skipped = {Kind.SCATTER: self.along, Kind.SORT: self.along[:1]}.get(self.kind, ())
        return product(extent for n, extent in enumerate(self.extents) if n not in skipped)

    @property
    def ragged_ends(self) -> list[Index]:
        """The conditions `last - size * chunk - row`, on two dims of the result."""
        pairs = ((c, min(c.axes), max(c.axes)) for c in self.where if len(c.axes) == 2)
        return [
            end
            for end, chunk, row in pairs
            if row < self.result.rank
            and (end.stride(chunk), end.stride(row)) == (-self.extents[row], -1)
        ]

    @property
    def stored_bytes(self) -> Index:
        return (self.volume if self.is_update else self.result.volume) * self.result.dtype.bytes

    @cached_property
    def write(self) -> Access:
        return Access(self.result, self.axes[: self.result.rank])

    @cached_property
    def slices(self) -> dict[int, Index]:
        """A scatter's positions that are no data: each is fixed, or follows an axis of its own."""
        found: dict[int, Index] = {}
        for dim, position in zip(self.along, self.values[2:]):
            if position.op in ("index", "const"):
                index = Index.of(position.detail)
                steps = [(index.stride(axis) or ZERO).hint for axis in index.axes]
                taken = {*range(self.result.rank), *(n for at in found.values() for n in at.axes)}
                if len(steps) < 2 and min(steps, default=1) > 0 and taken.isdisjoint(index.axes):
                    found[dim] = index
        return found

    @cached_property
    def own_address(self) -> Index | None:
        """The element that each point writes, if it is no data and no other point writes it."""
        if self.kind is Kind.MAP:
            return self.write.address
        walked = {axis for index in self.slices.values() for axis in index.axes}
        repeats = any(
            x != 1 and n not in walked for n, x in enumerate(self.reduced, self.result.rank)
        )
        if self.kind is not Kind.SCATTER or repeats or len(self.slices) < len(self.along):
            return None
        return self.result.address(self.slices.get(*pair) for pair in enumerate(self.write.indices))
