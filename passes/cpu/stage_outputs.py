"""The `stage-outputs` pass."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.index import Index, axes_of, axis, conditions, product, within
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor, dense_strides
from npucc.dialects.tile import Loop, Statement, TileKernel, TileOp, replace_ops
from npucc.passes.analysis.locality import hints, walk_of
from npucc.passes.base import TilePass
from npucc.passes.cpu.cache_hints import streamed_outputs, uncached_outputs
from npucc.passes.cpu.memory import PAGE_BYTES

_PIECES = 8  # to the nearest cache: one's stores are still under way while the next is computed
_SHORTEST_RUN = 1024  # bytes; the lines at the two ends of a run go through the caches


@dataclass(frozen=True)
class StageOutputs(TilePass):
    """Writes an output that no cache would hold to the scratchpad first, and copies it out.

                                             loop (4) {
        map %y[d0, d1] <16x999> { ... }  ->    map %s[d2, d3] <4x999> { ... }
                                               map %y[4 * d1 + d2, d3] <4x999> { %s[d2, d3] } }

    A store can bypass the caches only with its whole line. The copy can keep to the lines, however
    short or odd the rows are, and wherever a scatter writes. A scatter into a narrow strip goes the
    same way, so that cores do not take each other's lines.
    """

    target: Target

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        if contested := {op for op in kernel.ops if self._is_contested(op, kernel)}:
            steps = replace_ops(
                kernel.body,
                lambda op: _through_buffers([op], [op.result]) if op in contested else [op],
            )
            kernel = kernel.with_body(steps)
        wanted = uncached_outputs(kernel, self.target)
        if not wanted or any(op.kind in (Kind.CONTRACT, Kind.SORT) for op in kernel.ops):
            return kernel.body
        wanted -= streamed_outputs(kernel, self.target)
        body: list[Statement] = []
        for loops, run in itertools.groupby(kernel.body, _loops_of):
            group = list(run)
            ops = [op for op in group if isinstance(op, TileOp) and loops]
            staged = [op for op in ops if op.result in wanted and _can_stage(op, ops, kernel)]
            body += self._staged(ops, staged) if staged else group
        return body

    def _is_contested(self, op: TileOp, kernel: TileKernel) -> bool:
        """Whether it scatters again and again into a strip whose pages other cores write too."""
        if (
            op.kind is not Kind.SCATTER
            or op.reads_its_result
            or op.result.space is not Space.GLOBAL
        ):
            return False
        nbytes, extents = op.result.dtype.bytes, [1] * op.depth + hints(op.extents)
        elements, run = walk_of(op.write.address).measure(extents)
        fits = None not in (x.constant for x in op.parallel)
        fits = fits and elements * nbytes <= 2 * self.target.scratchpad.capacity
        repeats = product(op.reduced).hint >= 2 * product(op.parallel[d] for d in op.along).hint
        # Within a page, one core's prefetcher takes the lines that another is writing.
        is_strip = run < elements and run * nbytes < PAGE_BYTES and product(kernel.grid) != 1
        return fits and repeats and is_strip

    def _staged(self, ops: Sequence[TileOp], staged: Collection[TileOp]) -> Sequence[Statement]:
        """Ops with the same loops, in pieces that the nearest cache holds."""
        first, target = next(iter(staged)), self.target
        results, extents = {op.result for op in staged}, hints(first.parallel)
        nbytes = product(first.parallel).hint * sum(tensor.dtype.bytes for tensor in results)
        room = target.memory(target.core.nearest).capacity // _PIECES
        dim = next((dim for dim in first.result.order if extents[dim] > 1), 0)
        size = max(1, extents[dim] * room // nbytes)
        if nbytes <= 2 * room or any(dim in op.along for op in ops):
            size = extents[dim]
        if nbytes * size > extents[dim] * target.scratchpad.capacity // 2:
            return ops
        if size == extents[dim]:
            return list(_through_buffers(ops, results))
        size = 1 << size.bit_length() - 1
        pieces = [_piece(op, dim, size) for op in ops]
        return [Loop(first.parallel[dim].ceil_div(size), tuple(_through_buffers(pieces, results)))]


def _loops_of(step: Statement) -> object:
    """What is the same for ops that can run piece by piece in one loop; None for any other."""
    if isinstance(step, Loop) or step.kind not in (Kind.MAP, Kind.SCATTER) or step.resume:
        return None
    return step if step.kind is Kind.SCATTER else (step.parallel, step.where)


def _can_stage(op: TileOp, group: Sequence[TileOp], kernel: TileKernel) -> bool:
    """Whether it fills long runs, and the group reads its own results only at the same point."""
    written = {each.result: each.write for each in group}
    reads = (access for each in group for access in each.reads)
    if len(written) < len(group) or any(written.get(a.tensor, a) != a for a in reads):
        return False
    if any(op.result in (each.result, *each.operands) for each in kernel.ops if each not in group):
        return False
    origins = (at - own for at, own in zip(op.at, op.axes))
    if len(op.at) != len(op.parallel) or any(max(x.axes, default=-1) >= op.depth for x in origins):
        return False
    run = walk_of(op.write.address).measure([1] * op.depth + hints(op.extents))[1]
    return run * op.result.dtype.bytes >= _SHORTEST_RUN


def _piece(op: TileOp, dim: int, size: int) -> TileOp:
    """`op` inside one more loop, each turn of which takes `size` of a dim."""
    extent = op.parallel[dim]
    parallel = (*op.parallel[:dim], Index.of(size), *op.parallel[dim + 1 :])
    points = list(axes_of((*parallel, *op.reduced), op.depth + 1))
    points[dim] += axis(op.depth, extent.ceil_div(size)) * size
    axes = dict(enumerate(points, op.depth))
    moved, at = op.substitute(axes), tuple(index.substitute(axes) for index in op.at)
    where = conditions((*moved.where, *within(points[dim], extent)))
    return replace(moved, parallel=parallel, at=at, where=where, depth=op.depth + 1)


def _through_buffers(ops: Sequence[TileOp], results: Collection[Tensor]) -> Iterator[TileOp]:
    staged: dict[Tensor, Access] = {}
    copies = []
    for op in ops:
        op = op.map_accesses(lambda access: staged.get(access.tensor, access))
        if op.result not in results:
            yield op
            continue
        strides = dense_strides(op.parallel, op.result.order)
        buffer = Tensor(op.parallel, op.result.dtype, strides, space=Space.SCRATCH)
        access = staged[op.result] = Access(buffer, op.axes[: buffer.rank])
        yield replace(op, result=buffer, at=access.indices)
        where = tuple(c for c in op.where if max(c.axes, default=0) < op.depth + buffer.rank)
        copy = replace(op, kind=Kind.MAP, values=(scalar.load(access),), reduced=(), along=())
        copies.append(replace(copy, combiner=Combiner.SUM, where=where))
    yield from copies
