"""The `invert-scatters` pass."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, axes_of, dot, unflatten, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.tensor import Tensor, dense_strides
from npucc.passes.ascend.tile_ops import switched
from npucc.passes.base import GraphPass

_MOST_PLACES = 16  # in a window


@dataclass(frozen=True)
class InvertScatters(GraphPass):
    """Let each result fetch its update, if the sizes suggest that each update has its own window.

        %y = scatter<8> over 4 {     %g = map<8> { select(%p[d0 / 2] == d0, %x[d0 / 2], 0) }
               0, %x[d1], %p[d1] }   %astray = reduce<> max over 4 { %p[d0] / 2 != d0 }
                                ->   %y = scatter<8> over 4 {
                                            %g[d0], %x[d1], select(%astray, %p[d1], -1) }

    So it is when a pooling is undone. The chip has no vector scatter, and this leaves the scalar
    unit only the planes in which the guess turns out wrong.
    """

    def transform(self, graph: Graph) -> Graph:
        return graph.with_stages(new for stage in graph.stages for new in _inverted(stage))


def _windows(stage: Stage) -> tuple[int, list[int]] | None:
    """The side of a window, and the lengths that the scattered dim was flattened from."""
    last = stage.result.rank - 1
    if (stage.kind, stage.combiner, stage.along) != (Kind.SCATTER, Combiner.SET, (last,)):
        return None
    start, _, position = stage.values
    size, *counts = (extent.constant or 0 for extent in stage.extents[last:])
    is_data = any(node.op == "read" for node in scalar.walk(position))
    if stage.tied or stage.where or start.op != "const" or not is_data or not 0 < len(counts) <= 3:
        return None
    for side in range(2, _MOST_PLACES + 1):
        if side ** len(counts) <= _MOST_PLACES and min(counts) > 1:
            for lengths in itertools.product(*(range(n * side, (n + 1) * side) for n in counts)):
                if math.prod(lengths) == size < 2**24:
                    return side, list(lengths)
    return None


def _inverted(stage: Stage) -> Iterator[Stage]:
    if (found := _windows(stage)) is None:
        yield stage
        return
    (side, lengths), (start, update, position) = found, stage.values
    rank, planes = stage.result.rank - 1, stage.result.shape[:-1]
    extents = tuple(map(Index.of, lengths))
    strides, turns = dense_strides(extents), axes_of(stage.reduced, rank)

    def new(kind: Kind, shape: Sequence[Index], dtype: DType, value: Scalar) -> Stage:
        result = Tensor(tuple(shape), dtype, dense_strides(tuple(shape)))
        return Stage(kind, result, (value,), origins=stage.origins)

    def at(value: Scalar, point: Sequence[Index]) -> Scalar:
        return scalar.substitute(value, dict(enumerate(point, rank + 1)))

    def number(index: Index) -> Scalar:
        return scalar.index_value(index).cast(DType.F32)

    # In f32, which holds these positions exactly and has the comparisons.
    places = new(
        Kind.MAP, (*planes, *stage.reduced), DType.F32, at(position, turns).cast(DType.F32)
    )
    plane = places.axes[:rank]
    distance = scalar.load(places.write) - number(dot(turns, strides) * side)
    corners = itertools.product(map(Index.of, range(side)), repeat=len(lengths))
    near = functools.reduce(operator.or_, (distance.eq(dot(x, strides).hint) for x in corners))
    wrong = scalar.select(near, scalar.const(0, DType.F32), 1)
    astray = new(Kind.REDUCE, planes, DType.F32, wrong)
    astray = replace(astray, reduced=stage.reduced, combiner=Combiner.MAX)

    point = axes_of(extents, rank)
    owner = [each // side for each in point]
    exists = [c for each, count in zip(owner, stage.reduced) for c in within(each, count)]
    hits = scalar.read(places.result, [*plane, *owner]).eq(number(dot(point, strides)))
    value = scalar.guarded(exists, scalar.select(hits, at(update, owner), start), start)
    guess = new(Kind.MAP, (*planes, *extents), stage.result.dtype, value)

    start = scalar.read(guess.result, [*plane, *unflatten(stage.axes[rank], extents)])
    place = scalar.read(places.result, [*plane, *stage.axes[rank + 1 :]]).cast(DType.I32)
    position = switched(place, on=scalar.read(astray.result, plane) > 0)
    yield from (places, astray, guess, replace(stage, values=(start, update, position)))
