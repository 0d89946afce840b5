"""The `tile` pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from npucc.dialects.graph import FusedGraph, Graph
from npucc.dialects.index import ZERO, Index, axes_of, axis, conditions
from npucc.dialects.reader import Unit
from npucc.dialects.stage import Computation, Kind, Stage
from npucc.dialects.tensor import Access, Shape, Space, Tensor, dense_strides
from npucc.dialects.tile import Loop, TileKernel, TileOp
from npucc.passes.base import UnitPass


@dataclass(frozen=True)
class Tile(UnitPass):
    """Applies each kernel's schedule: a grid of tiles, loops, and scratchpad buffers.

        %m = reduce<20> max over 8 tiles (16, 0)        grid (2) {
               { %x[d0, d1] }                      ->     %m = alloc<16>
        ...                                               reduce %m[d1] <16> max over 8
                                                            where 16 * d0 + d1 < 20
                                                            { %x[16 * d0 + d1, d2] } ... }

    On a fused graph, it leaves only the tiled kernels.
    """

    def apply(self, unit: Unit) -> list[Unit]:
        if isinstance(unit, FusedGraph):
            return [_Tiler(kernel).kernel() for kernel in unit.kernels]
        return [
            _Tiler(unit).kernel() if isinstance(unit, Graph) and unit.shared is not None else unit
        ]


class _Tiler:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sizes, self.grid = _cut(graph.stages[0], range(graph.shared or 0))
        self.origins = [tile * size for tile, size in zip(axes_of(self.grid), self.sizes)]
        self.arguments = {
            tensor: Tensor(tensor.shape, tensor.dtype, tensor.layout, space=Space.GLOBAL)
            for tensor in (*graph.inputs, *graph.outputs)
        }
        self.scratch = {t: self._allocate(t) for t in graph.producers if t not in self.arguments}

    def kernel(self) -> TileKernel:
        body = tuple(step for stage in self.graph.stages for step in self._steps(stage))
        arguments, scratch = tuple(self.arguments.values()), tuple(self.scratch.values())
        return TileKernel(self.graph.name, arguments, self.grid, scratch, body, self.graph.sizes)

    def _allocate(self, tensor: Tensor) -> Tensor:
        shape = (*self.sizes, *tensor.shape[len(self.sizes) :])
        # What a map has rounded stays in the compute type, so that readers need not widen it.
        dtype = (
            tensor.dtype.compute if self.graph.producers[tensor].kind is Kind.MAP else tensor.dtype
        )
        return Tensor(shape, dtype, dense_strides(shape, tensor.order), space=Space.SCRATCH)

    def _buffered(self, access: Access) -> Access:
        if access.tensor in self.arguments:
            return replace(access, tensor=self.arguments[access.tensor])
        shared = (index - origin for index, origin in zip(access.indices, self.origins))
        indices = (*shared, *access.indices[len(self.origins) :])
        return replace(access, tensor=self.scratch[access.tensor], indices=indices)

    def _steps(self, stage: Stage) -> list[TileOp | Loop]:
        """The stage on one tile, inside a loop for each of its own axes that is cut."""
        _, counts = _cut(stage, range(len(stage.extents)))
        cut = [axis for axis in range(len(self.grid), len(counts)) if counts[axis] != 1]
        parallel = [axis for axis in cut if axis < stage.result.rank]
        steps: list[TileOp | Loop] = [replace(self._op(stage, cut), resume=cut != parallel)]
        for position in reversed(cut[len(parallel) :]):
            steps = [Loop(counts[position], tuple(steps))]
        if cut != parallel:
            identity = stage.combiner.identity(stage.result.dtype)
            start = Stage(
                Kind.MAP, stage.result, (identity,), tiles=stage.tiles[: stage.result.rank]
            )
            steps.insert(0, self._op(replace(start, origins=stage.origins), parallel))
        for position in reversed(parallel):
            steps = [Loop(counts[position], tuple(steps))]
        return steps

    def _op(self, stage: Stage, looped: Sequence[int]) -> TileOp:
        sizes, counts = _cut(stage, range(len(stage.extents)))
        outer = [*range(len(self.grid)), *looped]
        points = [
            own + size * (axis(outer.index(n), counts[n]) if n in outer else ZERO)
            for n, (own, size) in enumerate(zip(axes_of(sizes, len(outer)), sizes))
        ]
        ragged = [stage.extents[position] - 1 - points[position] for position in outer]
        moved = stage.substitute(dict(enumerate(points))).map_accesses(self._buffered)
        if stage.kind is Kind.MAP and stage.result in self.scratch:
            moved = moved.map_values(lambda value: value.narrow(stage.result.dtype))
        rank = stage.result.rank
        write = self._buffered(Access(stage.result, tuple(points[:rank])))
        common = {field.name: getattr(moved, field.name) for field in fields(Computation)}
        where = conditions((*ragged, *moved.where))
        common |= {"result": write.tensor, "reduced": sizes[rank:], "where": where}
        return TileOp(parallel=sizes[:rank], at=write.indices, depth=len(outer), **common)


def _cut(stage: Stage, positions: range) -> tuple[Shape, Shape]:
    """The size of a tile on each of these axes, and how many tiles there are."""
    sizes, counts = [], []
    for position in positions:
        extent, size = stage.extents[position], stage.tiles[position] if stage.tiles else 0
        whole = size == 0 or (extent.constant is not None and size >= extent.constant)
        sizes.append(extent if whole else Index.of(size))
        counts.append(Index.of(1) if whole else extent.ceil_div(size))
    return tuple(sizes), tuple(counts)
