"""The `pack-sorts` pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, ZERO, Index, axes_of, conditions
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, dense_strides
from npucc.dialects.tile import Loop, Statement, TileKernel, TileOp, replace_ops, scratch
from npucc.passes.analysis.locality import walk_of
from npucc.passes.base import TilePass
from npucc.passes.cpu.sorting.sorter import padded_length

_SHORT_ROW = 6  # in vectors: a shorter row would spend most of its steps moving lanes
_SHORT_COLUMN = 32  # a longer one is worth turning into a row
_LOW_BIAS = 2**31  # with it, a signed word is in the order of the unsigned low half of an i64


@dataclass(frozen=True)
class PackSorts(TilePass):
    """Gives each sort a buffer of i64 that hold two words each, to sort in place row by row.

        sort %s[d0, d1, d2] <2x4x60> along 0, 2 {      map %b[0, d1, d2] <4x60> { pair(%k, d2) }
          %k[d1, d2], d2 }                        ->   map %b[0, d1, 60 + d2] <4x4> { highest }
        map %y[d0, d1] { %s[1, d0, d1] }               loop (4) { sort %b[0, d0, d2] <1x1x64> }
                                                       map %y[d0, d1] { low(%b[0, d0, d1]) }

    A vector holds neighbours in a row, or a record from each of several short rows.
    """

    target: Target

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        body = kernel.body
        for sort in (op for op in kernel.ops if op.kind is Kind.SORT):
            # An earlier sort's buffer may have taken the place of what this one reads.
            current = next(op for op in kernel.with_body(body).ops if op.result is sort.result)
            body = _Packing(current, self.target).applied(kernel.with_body(body))
        return body


class _Packing:
    def __init__(self, sort: TileOp, target: Target) -> None:
        self.sort, (self.word, self.place) = sort, sort.along
        self.limbs = _packed(sort.values)
        dtype, length = self.limbs[0].dtype, sort.parallel[self.place]
        self.lanes = target.core.vector_bytes // dtype.bytes
        self.across = self._dim_across_lanes()
        per_vector = self.lanes if self.across is None else 1
        self.length = padded_length(length, per_vector)

        shape = dict(enumerate(sort.parallel))
        shape[self.word] = Index.of(len(self.limbs))
        shape[self.place] = self.length + per_vector  # the sorter's stand-in for all that follow
        inner = [self.place]
        if self.across is not None:
            # An odd number of vectors, so that a column does not keep to a few sets of the cache.
            shape[self.across] = (shape[self.across].ceil_div(self.lanes) // 2 * 2 + 1) * self.lanes
            inner.append(self.across)
        self.rows = [dim for dim in shape if dim not in sort.along]
        order = [*(dim for dim in self.rows if dim not in inner), self.word, *inner]
        buffer = scratch(shape.values(), dtype)
        self.buffer = replace(buffer, strides=dense_strides(buffer.shape, order))

    def applied(self, kernel: TileKernel) -> tuple[Statement, ...]:
        """Readers take the words straight from the buffer, unless the result must be stored."""
        sort = self.sort
        reads = (a for op in kernel.ops for a in op.reads if a.tensor is sort.result)
        is_local = sort.result.space is not Space.GLOBAL and sort.at == sort.axes
        is_kept = not is_local or any(
            access.indices[self.word].constant is None or self.word in access.lookups
            for access in reads
        )

        def changed(op: TileOp) -> Iterable[Statement]:
            if op is sort:
                return [*self._fills(), self._in_place(), *(self._stores() if is_kept else ())]
            if is_kept or sort.result not in op.operands:
                return [op]
            return [op.map_values(partial(scalar.rewrite, change=self._from_buffer))]

        return tuple(replace_ops(kernel.body, changed))

    def _dim_across_lanes(self) -> int | None:
        sort = self.sort
        length = sort.parallel[self.place].constant
        many = [
            dim
            for dim, extent in enumerate(sort.parallel)
            if dim not in sort.along and 2 * extent.hint > self.lanes
        ]
        walks = ([p - sort.depth for p in walk_of(access.address).axes] for access in sort.reads)
        walk = [dim for dim in max(walks, key=len, default=[]) if dim in (self.place, *many)]
        longest = _SHORT_ROW if walk[:1] == [self.place] else _SHORT_COLUMN
        is_short = length is not None and length < longest * self.lanes
        return next((dim for dim in walk + many if dim != self.place and is_short), None)

    def _map(self, value: Scalar, **fields: object) -> TileOp:
        """A map over the sort's records."""
        parallel = _with(self.sort.parallel, self.word, ONE)
        step = replace(self.sort, kind=Kind.MAP, values=(value,), along=(), parallel=parallel)
        return replace(step, **fields)  # type: ignore[arg-type]

    def _fills(self) -> Iterator[TileOp]:
        sort, length = self.sort, self.sort.parallel[self.place]
        for number, limb in enumerate(self.limbs):
            at = _with(sort.axes, self.word, Index.of(number))
            yield (records := self._map(limb, result=self.buffer, at=at))
            if self.length != length:
                parallel = _with(records.parallel, self.place, self.length - length)
                end = length + axes_of(parallel, sort.depth)[self.place]
                highest = scalar.const(limb.dtype.highest, limb.dtype)
                at = _with(at, self.place, end)
                yield replace(records, values=(highest,), parallel=parallel, at=at)

    def _in_place(self) -> Statement:
        """Loops over the rows, around a sort of one row or of one vector's worth of them."""
        sort, buffer = self.sort, self.buffer
        steps = {dim: self.lanes if dim == self.across else 1 for dim in self.rows}
        counts = [sort.parallel[dim].ceil_div(step) for dim, step in steps.items()]
        turns = axes_of(counts, sort.depth)
        starts = {dim: turn * steps[dim] for dim, turn in zip(steps, turns)}
        extents = {dim: Index.of(step) for dim, step in steps.items()}
        extents |= {self.word: Index.of(len(self.limbs)), self.place: self.length}
        parallel = tuple(extents[dim] for dim in range(buffer.rank))
        depth = sort.depth + len(counts)
        at = tuple(own + starts.get(dim, ZERO) for dim, own in enumerate(axes_of(parallel, depth)))
        limbs = tuple(
            scalar.read(buffer, _with(at, self.word, Index.of(number)))
            for number in range(len(self.limbs))
        )
        step: Statement = replace(
            sort, result=buffer, values=limbs, parallel=parallel, at=at, depth=depth, where=()
        )
        moved = {sort.depth + dim: start for dim, start in starts.items()}
        where = conditions(condition.substitute(moved) for condition in sort.where)
        for position, count in reversed(list(enumerate(counts, sort.depth))):
            step = Loop(count, (step,), tuple(c for c in where if position in c.axes))
        return step

    def _stores(self) -> Iterator[TileOp]:
        sort = self.sort
        for number in map(Index.of, range(len(sort.values))):
            word = scalar.load(Access(sort.result, _with(sort.axes, self.word, number)))
            yield self._map(self._from_buffer(word), at=_with(sort.at, self.word, number))

    def _from_buffer(self, node: Scalar) -> Scalar:
        if node.op != "read" or node.detail.tensor is not self.sort.result:
            return node
        half = node.detail.indices[self.word].constant + len(self.sort.values) % 2
        number, is_low = divmod(half, 2)
        indices = _with(node.detail.indices, self.word, Index.of(number))
        limb = scalar.load(replace(node.detail, tensor=self.buffer, indices=indices), *node.args)
        if limb.dtype is DType.I32:
            return limb
        return limb.cast(DType.I32) ^ _LOW_BIAS if is_low else (limb >> 32).cast(DType.I32)


def _packed(words: Sequence[Scalar]) -> list[Scalar]:
    """A lone word stays as it is, so that a vector holds twice as many."""
    if len(words) == 1:
        return list(words)
    wide = [scalar.const(0, DType.I64)] * (len(words) % 2) + [x.cast(DType.I64) for x in words]
    return [(high << 32) + (low + _LOW_BIAS) for high, low in zip(wide[::2], wide[1::2])]


def _with(indices: Sequence[Index], dim: int, index: Index) -> tuple[Index, ...]:
    return (*indices[:dim], index, *indices[dim + 1 :])
