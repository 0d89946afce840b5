"""What makes a stage or a tile op valid."""

from __future__ import annotations

from collections.abc import Iterator

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.tensor import Space, Tensor
from npucc.dialects.tile import TileOp


def stage_faults(stage: Stage | TileOp) -> Iterator[str]:
    """The rules that `stage` breaks."""
    kind, dtype = stage.kind, stage.result.dtype
    data = 2 if kind in (Kind.CONTRACT, Kind.SCATTER) else stage.combiner.states
    if kind is Kind.SORT:
        yield from _sort_faults(stage)
        data = len(stage.values)
    expected = data + len(stage.along) * (kind is Kind.SCATTER)
    if stage.is_scaled:
        yield from _scale_faults(stage)
        data, expected = 0, len(stage.values)
    if len(stage.values) != expected:
        yield f"must yield {expected} values, not {len(stage.values)}"
    if any(value.dtype is not dtype.compute for value in stage.values[:data]):
        yield f"must yield {dtype.compute.value} for a result of {dtype.value}"
    if kind in (Kind.REDUCE, Kind.CONTRACT) and dtype is not dtype.compute:
        yield f"must accumulate in {dtype.compute.value}; a map can narrow the result"
    if stage.reduced and kind in (Kind.MAP, Kind.SCAN, Kind.SORT):
        yield "cannot have reduced axes"
    if stage.combiner is Combiner.SET and kind is not Kind.SCATTER:
        yield "only a scatter can combine with 'set'"
    of_floats = stage.combiner in (Combiner.SPREAD, Combiner.SCALED_SUM)
    if of_floats and (kind is not Kind.REDUCE or not dtype.is_float):
        yield f"only a reduce of floats can combine with '{stage.combiner.value}'"
    if stage.combiner is Combiner.LOG_SUM and (kind is not Kind.SCAN or not dtype.is_float):
        yield "only a scan of floats can combine with 'log_sum'"
    if not set(stage.along) <= set(range(stage.result.rank)):
        yield "'along' must name dims of the result"
    if kind is Kind.SCAN and len(stage.along) != 1:
        yield "must run along exactly one dim"
    if isinstance(stage, Stage):
        if stage.where and kind not in (Kind.MAP, Kind.REDUCE, Kind.CONTRACT):
            yield "only a map, a reduce or a contract can leave points out"
        if stage.tiles and len(stage.tiles) != len(stage.extents):
            yield "needs one tile size for each axis"
        if stage.loop and (len(stage.loop) != 2 or stage.loop[0] not in range(len(stage.extents))):
            yield "'loop' must be one of its axes and a step"
        if kind is Kind.SCATTER and scalar.axes_used(scalar.walk(*stage.values[1:])) & {
            *stage.along
        }:
            yield "only the initial value may use the axes in 'along'"
        if stage.tied is not None:
            yield from _tie_faults(stage, stage.tied)
    elif stage.resume and kind is Kind.SCATTER and not stage.result.tied:
        yield "can resume only in a tied buffer"
    elif stage.combiner.states > 1:
        yield "must keep each of several states in a buffer of its own"
    for access in (*stage.reads, stage.write):
        if len(access.indices) != access.tensor.rank:
            yield f"has {len(access.indices)} indices for a tensor of rank {access.tensor.rank}"
        elif not access.guards and not stage.where:
            for index, extent in zip(access.indices, access.tensor.shape, strict=True):
                last = None if index.quotients else index.upper
                if last is not None and (last - extent).nonnegative and _runs(stage):
                    yield f"index {index} passes the end of a dim of {extent} without a guard"


def _scale_faults(contract: Stage | TileOp) -> Iterator[str]:
    *integers, scale = contract.values
    if any(value.dtype is not DType.I32 for value in integers):
        yield "with scales, must multiply int32 and start from int32"
    if scale.dtype is not DType.F32 or contract.result.dtype is not DType.F32:
        yield "must scale by float32, for a result of float32"
    if isinstance(contract, Stage) and contract.where:
        yield "with scales, cannot leave points out"


def _sort_faults(sort: Stage | TileOp) -> Iterator[str]:
    """A back end may pack the words of a tile in pairs."""
    is_stage, along = isinstance(sort, Stage), sort.along
    if sort.result.dtype not in (DType.I32, DType.I32 if is_stage else DType.I64):
        yield "must sort words of int32"
    if len(along) != 2 or len({*along} & {*range(sort.result.rank)}) != 2:
        yield "must run along two dims: that of the words, and that of the records"
    elif sort.extents[along[0]] != len(sort.values):
        yield f"must yield {sort.extents[along[0]]} words, not {len(sort.values)}"
    elif sort.axes[along[0]].axes & scalar.axes_used(sort.nodes):
        yield "cannot use the axis of its words"
    elif isinstance(sort, TileOp) and sort.resume and sort.result.space is not Space.GLOBAL:
        yield "can merge pieces only in global memory"


def _tie_faults(stage: Stage, tied: Tensor) -> Iterator[str]:
    if (tied.dtype, tied.volume) != (stage.result.dtype, stage.result.volume):
        yield "must have the element type and the number of elements of what it is tied to"
    if stage.kind not in (Kind.MAP, Kind.SCATTER):
        yield "only a map or a scatter can be tied"
    if stage.may_fail:
        yield "cannot hold a check when it is tied, since that would fail after writing"
    if stage.is_update and not is_element(stage.values[0], tied, stage.write.address):
        yield "must start from what it is tied to"
    if foreign_reads(stage, tied):
        yield "may read what it is tied to only where each point writes"


def is_element(node: Scalar, tensor: Tensor, address: Index | None) -> bool:
    is_read = node.op == "read" and not node.args
    return is_read and node.detail.tensor is tensor and node.detail.address == address


def foreign_reads(stage: Stage, tensor: Tensor) -> list[Scalar]:
    """The reads of `tensor` that might see what `stage` writes, were the two in one memory."""
    nodes = scalar.walk(*stage.values[stage.kind is Kind.SCATTER :])
    reads = (node for node in nodes if node.op == "read" and node.detail.tensor is tensor)
    return [node for node in reads if not is_element(node, tensor, stage.own_address)]


def _runs(stage: Stage | TileOp) -> bool:
    return all(extent.hint for extent in stage.extents)
