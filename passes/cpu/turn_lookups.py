"""The `turn-lookups` pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import axes_of
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.passes.analysis.locality import points, walk_of
from npucc.passes.base import GraphPass

_COPIES_PER_LOOKUP = 3  # elements that can be transposed in the time that one is looked up


@dataclass(frozen=True)
class TurnLookups(GraphPass):
    """Transposes around a stage that looks up the same places in every row.

                                               %t = map<64x50 strides (1, 64)> { %x[d0, d1] }
    %y = map<64x90> { %x[d0, %at[d1]] }   ->   %u = map<64x90 strides (1, 64)> { %t[d0, %at[d1]] }
                                               %y = map<64x90> { %u[d0, d1] }

    A vector then holds one place of several rows, and is one load. A scatter is turned likewise.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        copies: dict[tuple[Tensor, int], Stage] = {}
        return graph.with_stages(x for stage in graph.stages for x in self._turned(stage, copies))

    def _turned(self, stage: Stage, copies: dict[tuple[Tensor, int], Stage]) -> Iterator[Stage]:
        if (across := self._row_axis(stage)) is None:
            yield stage
            return

        def place(access: Access) -> tuple[Tensor, int] | None:
            dim, is_turned = _dim_of(access, across), access.address.stride(across) == 1
            return None if dim is None or is_turned else (access.tensor, dim)

        wanted = dict.fromkeys(filter(None, map(place, stage.reads)))
        copied = sum(tensor.volume.hint for tensor, _ in wanted) + stage.result.volume.hint
        if copied > _COPIES_PER_LOOKUP * points(stage) * len(_looked_up(stage)):
            yield stage
            return
        for tensor, dim in (each for each in wanted if each not in copies):
            copies[tensor, dim] = _copy(tensor, _with_innermost(tensor, dim), stage)
            yield copies[tensor, dim]
        turned = stage.map_accesses(
            lambda access: (
                replace(access, tensor=copies[at].result) if (at := place(access)) else access
            )
        )
        if stage.write.address.stride(across) == 1:
            yield turned
        else:
            yield (turned := replace(turned, result=_with_innermost(stage.result, across)))
            yield _copy(turned.result, stage.result, stage)

    def _row_axis(self, stage: Stage) -> int | None:
        """A long axis that no place depends on, if the lookups now take few elements at a time."""
        accesses, lanes = _looked_up(stage), self.target.core.vector_bytes // 4
        if stage.kind not in (Kind.MAP, Kind.REDUCE, Kind.SCATTER) or not accesses:
            return None
        places = [arg for node in stage.nodes if node.op == "read" for arg in node.args]
        moving = scalar.axes_used(scalar.walk(*places, *stage.values[2:])) | {*stage.along}
        is_pinned = stage.kind is Kind.MAP and stage.along
        if is_pinned or max(_run(stage, each, moving) for each in accesses) > lanes // 2:
            return None
        rows = [
            position
            for position in walk_of(accesses[0].address).axes
            if position < stage.result.rank and position not in moving
            if all(_dim_of(access, position) is not None for access in accesses)
        ]
        return next((position for position in rows if stage.extents[position].hint >= lanes), None)


def _looked_up(stage: Stage) -> Sequence[Access]:
    scatters = stage.kind is Kind.SCATTER and len(stage.slices) < len(stage.along)
    return [access for access in stage.reads if access.lookups] + [stage.write] * scatters


def _run(stage: Stage, access: Access, moving: Set[int]) -> int:
    """How many neighbouring elements one place leads to."""
    run = 1
    for step, position in walk_of(access.address).steps:
        if step == run and position not in moving:
            run *= stage.extents[position].hint
    return run


def _dim_of(access: Access, position: int) -> int | None:
    dims = [dim for dim, index in enumerate(access.indices) if position in index.axes]
    return dims[0] if len(dims) == 1 and access.indices[dims[0]].stride(position) == 1 else None


def _with_innermost(tensor: Tensor, dim: int) -> Tensor:
    order = [*(each for each in tensor.order if each != dim), dim]
    return Tensor(tensor.shape, tensor.dtype, dense_strides(tensor.shape, order))


def _copy(source: Tensor, result: Tensor, user: Stage) -> Stage:
    value = scalar.read(source, axes_of(source.shape))
    return Stage(Kind.MAP, result, (value,), origins=user.origins)
