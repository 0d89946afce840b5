"""The `stream-ops` pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.index import ONE, ZERO, Index, axes_of, axis, conditions
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tile import TileKernel, TileOp
from npucc.passes.ascend import steps
from npucc.passes.ascend.ordering import axis_order
from npucc.passes.ascend.steps import KernelPass, Statement, filling, in_loops, own_element, scratch

_BYTES_PER_POINT = 16  # a value, and the copies of it that are loaded, combined and stored
_SHORTEST_DYNAMIC = 256


@dataclass(frozen=True)
class StreamOps(KernelPass):
    """Cut the scans and scatters that the schedule left whole into pieces that fit.

        scan %y[d0] <100000> sum { %x[d0] }

    becomes

        map %carry <1> { 0 }
        loop (13) {
          scan %t[d1] <8192> sum where 8192 * d0 + d1 < 100000 { %x[8192 * d0 + d1] }
          map %y[8192 * d0 + d1] <8192> where ... { %carry[0] + %t[d1] }
          map %carry <1> { %carry[0] + %t[8191] } }

    A scatter goes through all its updates for each piece of its result.
    """

    target: Target
    budget: int | None = None
    """The bytes to plan for, if fewer than the target has."""

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        return steps.replace_ops(kernel.body, self._streamed)

    def _streamed(self, op: TileOp) -> Iterable[Statement]:
        if op.kind not in (Kind.SCAN, Kind.SCATTER) or 0 in op.extents:
            return [op]
        sizes = self._sizes(op)
        cut = [n for n, size in enumerate(sizes) if size != op.extents[n]]
        serial = op.along if op.kind is Kind.SCAN else range(len(op.parallel), len(sizes))
        outer, inner = [n for n in cut if n not in serial], [n for n in cut if n in serial]
        counts = [op.extents[n].ceil_div(sizes[n]) for n in (*outer, *inner)]
        piece = _piece(op, sizes, [*outer, *inner])
        if not inner:
            return in_loops(counts, piece)
        if op.kind is Kind.SCAN:
            body = _carrying(piece, counts[-1])
        else:
            body = _accumulating(_piece(_start(op), sizes, outer), piece, counts[len(outer) :])
        return in_loops(counts[: len(outer)], *body)

    def _sizes(self, op: TileOp) -> list[Index]:
        """Halve the slowest axis of the result, and then of the updates, until each fits."""
        capacity = self.target.scratchpad_bytes
        budget = self.budget or capacity
        sizes = [e.constant or max(e.hint, _SHORTEST_DYNAMIC) for e in op.extents]
        addresses = [access.address for access in (op.write, *op.reads)]
        order = axis_order(dict(enumerate(sizes, op.depth)), addresses)
        slowest_first = [position - op.depth for position in order]
        result = [n for n in slowest_first if n < len(op.parallel)]
        updates = [n for n in slowest_first if n not in op.along]
        # Each piece of a scatter's result costs a pass over the updates, so it shrinks more slowly.
        for axes, nbytes in ((result, math.isqrt(budget * capacity)), (updates, budget)):
            for n in sorted(axes, key=lambda n: n in op.along or n >= len(op.parallel)):
                while (
                    sizes[n] > 1 and math.prod(sizes[m] for m in axes) * _BYTES_PER_POINT > nbytes
                ):
                    sizes[n] = 1 << (sizes[n] - 1).bit_length() - 1
        return list(map(Index.of, sizes))


def _piece(op: TileOp, sizes: Sequence[Index], looped: Sequence[int]) -> TileOp:
    """`op` on one piece, inside a loop for each of the axes in `looped`."""
    depth, rank = op.depth + len(looped), len(op.parallel)
    points = list(axes_of(sizes[: len(op.extents)], depth))
    for position, n in enumerate(looped, op.depth):
        points[n] += axis(position, op.extents[n].ceil_div(sizes[n])) * sizes[n]
    moved = dict(enumerate(points, op.depth))
    ragged = [op.extents[n] - 1 - points[n] for n in looped]
    piece = op.substitute(moved)
    return replace(
        piece,
        where=conditions((*piece.where, *ragged)),
        at=tuple(index.substitute(moved) for index in op.at),
        parallel=tuple(sizes[:rank]),
        reduced=tuple(sizes[rank : len(op.extents)]),
        depth=depth,
    )


def _start(scatter: TileOp) -> TileOp:
    where = steps.ragged_edges(scatter)
    return replace(
        scatter, kind=Kind.MAP, values=scatter.values[:1], reduced=(), where=where, along=()
    )


def _carrying(scan: TileOp, count: Index) -> list[Statement]:
    (dim,), dtype, depth = scan.along, scan.result.dtype, scan.depth
    partial = scratch(scan.parallel, dtype)
    carry = scratch([ONE if n == dim else size for n, size in enumerate(scan.parallel)], dtype)
    before = own_element(carry, depth)
    end = [scan.parallel[dim] - 1 if n == dim else own for n, own in enumerate(scan.axes)]
    total = scan.combiner.combine(before, own_element(partial, depth))
    return [
        filling(carry, scan.combiner.identity(dtype), depth - 1),
        *in_loops(
            [count],
            replace(scan, result=partial, at=scan.axes),
            replace(scan, kind=Kind.MAP, values=(total,), along=()),
            filling(carry, scan.combiner.combine(before, scalar.read(partial, end)), depth),
        ),
    ]


def _accumulating(start: TileOp, scatter: TileOp, counts: Sequence[Index]) -> list[Statement]:
    """Scatter into a buffer that holds one piece of the result, so positions count from there."""
    piece = scratch(start.parallel, start.result.dtype)
    own = scatter.axes[: len(scatter.parallel)]
    origins = [scatter.at[dim].substitute({scatter.depth + dim: ZERO}) for dim in scatter.along]
    _, update, *positions = scatter.values
    positions = [p - scalar.index_value(origin, p.dtype) for p, origin in zip(positions, origins)]
    values = (own_element(piece, scatter.depth), update, *positions)
    return [
        replace(start, result=piece, at=start.axes),
        *in_loops(counts, replace(scatter, result=piece, at=own, values=values)),
        replace(start, values=(own_element(piece, start.depth),)),
    ]
