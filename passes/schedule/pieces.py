"""Scans, scatters and sorts that are cut into pieces along the axes that they walk in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from npucc.dialects import scalar
from npucc.dialects.index import ONE, ZERO, Index
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.tile import Statement, TileOp, filling, in_loops, own_element, scratch


def carrying(scan: TileOp, count: Index) -> list[Statement]:
    """`count` pieces of a scan, each of which goes on from the total of those before it."""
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
            replace(scan, kind=Kind.MAP, values=(total,), along=(), combiner=Combiner.SUM),
            filling(carry, scan.combiner.combine(before, scalar.read(partial, end)), depth),
        ),
    ]


def merging(first: TileOp, sort: TileOp, count: Index) -> list[Statement]:
    """`count` pieces that are sorted apart, and then merged. `first` is the first of them."""
    unused = tuple(scalar.const(0, word.dtype) for word in first.values)
    return [*in_loops([count], sort), replace(first, values=unused, resume=True)]


def accumulating(start: TileOp, scatter: TileOp, counts: Sequence[Index]) -> list[Statement]:
    """Scatter into a buffer that holds one piece of the result, so positions count from there.

    `start` is the map that gives that piece its initial values, and `counts` are of the updates.
    """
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
