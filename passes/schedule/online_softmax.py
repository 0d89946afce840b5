"""The `online-softmax` pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor, dense_strides
from npucc.passes.base import GraphPass
from npucc.passes.levels import KERNELS
from npucc.passes.schedule.attention import Attention
from npucc.passes.schedule.search import best_tiling

_CHUNKS = (512, 256, 128, 64, 32)


@dataclass(frozen=True)
class OnlineSoftmax(GraphPass):
    """Takes a softmax and the sums that it weighs a chunk at a time, in one loop that they share.

        %m = reduce<8> max over 4096 { %s }      %mc = reduce<8x16> max over 256 { %s }
        %w = map<8x4096> { exp(%s - %m) }   ->   %w  = map<8x4096> { exp(%s - %mc[d0, d1 / 256]) }
        %y = contract<8x4> over 4096 { %w, %v }  %yc = contract<8x4x16> over 256 { %w, %v }
                                                 %y  = reduce<8x4> scaled_sum over 16 { %mc, %yc }

    What makes the scores joins the loop, so they are never held whole. `tile` leaves out the turns
    whose chunks a mask hides. The scheduler's costs choose the chunk.
    """

    takes = (KERNELS,)
    target: Target

    def transform(self, graph: Graph) -> Graph:
        if graph.shared is None or any(stage.tiles or stage.loop for stage in graph.stages):
            return graph
        found = filter(None, (Attention.around(stage, graph) for stage in graph.stages))
        if (
            attention := next((each for each in found if each.weights.axis == graph.shared), None)
        ) is None:
            return graph
        own = (extent for each in attention.sums for extent in each.result.shape[graph.shared :])
        if not self.target.scratchpad.spills and any(extent.constant is None for extent in own):
            return graph  # the running sums would have no static size
        keys = attention.keys.constant
        best, least = graph, None
        for chunk in _CHUNKS:
            whole = keys is not None and keys <= chunk
            if whole and (least is not None or attention.weights.is_masked):
                continue
            kernel = graph if whole else _in_one_loop(attention, chunk, graph)
            cost = best_tiling(kernel, self.target).rank(self.target)
            if least is None or cost < least:
                best, least = kernel, cost
            elif not least[0]:
                break
        return best


def _in_one_loop(attention: Attention, chunk: int, kernel: Graph) -> Graph:
    weights, later = attention.weights, kernel.downstream_of(attention.weights.top)
    axes = dict.fromkeys([weights.top, weights.stage, *attention.copies], weights.axis)
    sources = _sources(axes | {stage: stage.result.rank for stage in attention.sums}, kernel, later)
    chunked, row = attention.in_chunks(chunk), weights.stage.axes[:-1]
    top = replace(_merge(chunked.tops, chunked.tops), result=weights.top.result)
    merges = {old: _merge(part, chunked.tops) for old, part in chunked.parts.items()}
    loop = [replace(stage, loop=(axis, chunk)) for stage, axis in sources.items()]
    loop += [*chunked.stages, top, *merges.values()]
    # Each sum is now in units of exp(top), and what follows expects those of the old shift.
    unit = scalar.apply("exp", scalar.read(top.result, row) - weights.shift)
    ends = {
        old: Stage(Kind.MAP, old.result, (scalar.load(new.write) * unit,), origins=old.origins)
        for old, new in merges.items()
    }
    before = [s for s in kernel.stages if s not in later and s not in sources]
    after = [ends.get(s, s) for s in kernel.stages if s in later - axes.keys()]
    return kernel.with_stages([*before, *loop, *after])


def _merge(part: Stage, tops: Stage) -> Stage:
    rows, rank = tops.result.rank - 1, part.result.rank - 1
    shape, order = part.result.shape[:-1], [dim for dim in part.result.order if dim != rank]
    top = scalar.read(tops.result, [*part.axes[:rows], part.axes[rank]])
    return Stage(
        Kind.REDUCE,
        Tensor(shape, part.result.dtype, dense_strides(shape, order)),
        (top,) if part is tops else (top, scalar.load(part.write)),
        reduced=part.result.shape[-1:],
        combiner=Combiner.MAX if part is tops else Combiner.SCALED_SUM,
        origins=part.origins,
        loop=(rank, 1),
    )


def _sources(looped: dict[Stage, int], graph: Graph, later: set[Stage]) -> dict[Stage, int]:
    """The earlier stages that only the loop reads, and only at the key that it has reached."""
    looped, found = dict(looped), {}
    for stage in reversed(graph.stages):
        readers = graph.consumers[stage.result]
        free = stage not in looped and stage not in later and stage.result not in graph.outputs
        if free and not stage.along and looped.keys() >= {*readers}:
            dims = set(_key_dims(stage, readers, looped))
            if len(dims) == 1 and (dim := dims.pop()) is not None:
                found[stage] = looped[stage] = dim
    return dict(reversed(found.items()))


def _key_dims(
    stage: Stage, readers: Sequence[Stage], looped: dict[Stage, int]
) -> Iterator[int | None]:
    """For each read of the stage's result, the one dim that the keys walk, if there is one."""
    for reader in readers:
        key = looped[reader]
        for access in (each for each in reader.reads if each.tensor is stage.result):
            dims = [dim for dim, index in enumerate(access.indices) if key in index.axes]
            exact = len(dims) == 1 and access.indices[dims[0]].as_axis == key and not access.lookups
            yield dims[0] if exact and stage.extents[dims[0]] == reader.extents[key] else None
