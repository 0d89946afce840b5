"""The `transpose-filters` pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import axes_of
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor, dense_strides
from npucc.passes.analysis.locality import main_walk, points
from npucc.passes.base import GraphPass
from npucc.passes.cpu.memory import LONGEST_SHUFFLE

_REUSE = 16  # how often each element must be read to repay a copy


@dataclass(frozen=True)
class TransposeFilters(GraphPass):
    """Copies a small, much read operand so that it is contiguous along the stage's fastest axis.

        reduce<56x32> sum over 9 {                  %t = map<32x9 strides (1, 32)> { %w[d0, d1] }
          %x[d0 + d2, d1] * %w[d1, d2] }       ->   reduce<56x32> sum over 9 {
                                                      %x[d0 + d2, d1] * %t[d1, d2] }

    A channels-last depthwise convolution would otherwise load its filters lane by lane.
    """

    def transform(self, graph: Graph) -> Graph:
        return graph.with_stages(new for stage in graph.stages for new in _with_copies(stage))


def _with_copies(stage: Stage) -> Iterator[Stage]:
    copies: dict[Tensor, Tensor] = {}
    for tensor, fastest in _scattered(stage).items():
        order = sorted(tensor.order, key=lambda dim: dim == fastest)
        copies[tensor] = Tensor(tensor.shape, tensor.dtype, dense_strides(tensor.shape, order))
        value = scalar.read(tensor, axes_of(tensor.shape))
        yield Stage(Kind.MAP, copies[tensor], (value,), origins=stage.origins)
    if copies:
        stage = stage.map_accesses(lambda a: replace(a, tensor=copies.get(a.tensor, a.tensor)))
    yield stage


def _scattered(stage: Stage) -> dict[Tensor, int]:
    """The small operands whose lanes lie far apart, each with the dim that the lanes run along."""
    if stage.kind not in (Kind.MAP, Kind.REDUCE):
        return {}
    lanes = main_walk(stage, stage.reads).axes[:1]
    return {
        access.tensor: dim
        for access in stage.reads
        if access.tensor.volume.hint * _REUSE <= points(stage) and not access.lookups
        for dim, index in enumerate(access.indices)
        if index.as_axis in lanes and access.tensor.layout[dim].hint > LONGEST_SHUFFLE
    }
