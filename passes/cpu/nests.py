"""Gathers neighbouring tile ops that can run in one loop nest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from npucc.dialects import scalar
from npucc.dialects.index import ZERO, Index, conditions
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.tensor import Access
from npucc.dialects.tile import TileOp
from npucc.passes.analysis.locality import walk_of
from npucc.passes.cpu.cache_hints import is_copy_out

_MOST_NODES = 200  # beyond this, sharing a loop only spills registers
_REDUCTIONS = (Kind.REDUCE, Kind.CONTRACT)


@dataclass(frozen=True)
class Nest:
    """Ops over the same axes, none of which reads what another writes.

    Results accumulate over the axes in `serial`; the other axes are independent.
    """

    ops: tuple[TileOp, ...]
    extents: dict[int, Index]
    serial: tuple[int, ...]
    where: tuple[Index, ...]

    @cached_property
    def nodes(self) -> list[Scalar]:
        return scalar.usual_walk(*(value for op in self.ops for value in op.values))

    @cached_property
    def reads(self) -> list[Access]:
        return [node.detail for node in self.nodes if node.op == "read"]

    @cached_property
    def parallel(self) -> list[int]:
        return [position for position in self.extents if position not in self.serial]

    @property
    def accumulating(self) -> list[TileOp]:
        return [op for op in self.ops if op.kind in (*_REDUCTIONS, Kind.SCAN)]

    def may_take_twice(self, position: int) -> bool:
        """Whether a point along this axis can be taken again without changing any result."""
        maps = (op for op in self.ops if op.kind is Kind.MAP)
        if any(op.result.tied or op.reads_its_result for op in maps):
            return False  # it would start from its own new value
        extrema = (op.combiner in (Combiner.MAX, Combiner.MIN) for op in self.accumulating)
        if any(op.kind is Kind.REDUCE for op in self.ops) and all(extrema):
            return True
        updates = any(op.reads_its_result or op.kind is Kind.SCATTER for op in self.ops)
        return not (updates or position in self.serial)

    def substitute(self, axes: dict[int, Index]) -> Nest:
        """Replace axes everywhere; the caller changes the extents to suit."""
        ops = tuple(
            replace(op.substitute(axes), at=tuple(index.substitute(axes) for index in op.at))
            for op in self.ops
        )
        where = conditions(condition.substitute(axes) for condition in self.where)
        return replace(self, ops=ops, where=where)


def gather(ops: Sequence[TileOp]) -> Iterator[Nest]:
    group: list[TileOp] = []
    for op in itertools.chain.from_iterable(map(_parts, ops)):
        if group and (joined := _joined(group, op)) is not None:
            group.append(joined)
            continue
        if group:
            yield _nest(group)
        group = [op]
    if group:
        yield _nest(group)


def _parts(op: TileOp) -> list[TileOp]:
    """A scatter is a map that fills the tile, then updates that do not walk the scattered dims."""
    if op.kind is not Kind.SCATTER:
        return [op]
    fill = replace(op, kind=Kind.MAP, values=op.values[:1], reduced=(), along=())
    scattered = {position for dim in op.along for position in op.at[dim].axes}
    parallel = tuple(
        Index.of(1) if n in scattered else x for n, x in enumerate(op.parallel, op.depth)
    )
    at = tuple(ZERO if dim in op.along else index for dim, index in enumerate(op.at))
    updates = replace(op, values=op.values[1:], parallel=parallel, at=at)
    return [updates] if op.resume else [fill, updates]


def _joined(group: Sequence[TileOp], op: TileOp) -> TileOp | None:
    """`op`, taking the group's results from registers, if it can share the group's loops."""
    members = [*group, op]
    own = set(range(op.depth, op.depth + len(op.extents)))
    alike = all((each.extents, each.where) == (op.extents, op.where) for each in group)
    simple = all(each.kind in (Kind.MAP, Kind.REDUCE) and not each.resume for each in members)
    ranks = {len(each.parallel) for each in members if each.kind is Kind.REDUCE}
    if not (alike and simple and len(ranks) < 2) or any(len(c.axes & own) > 1 for c in op.where):
        return None
    if any(op.result in each.operands for each in group) or any(map(is_copy_out, members)):
        return None
    if len({_innermost(each) for each in members if each.kind is Kind.MAP} - {None}) > 1:
        return None  # one of them would be stored lane by lane
    written = {each.result: each for each in group}
    for access in op.reads:
        source = written.get(access.tensor)
        if source and sum(each.result is source.result for each in group) > 1:
            return None
        if source and (source.kind is not Kind.MAP or access != source.write):
            return None

    def forwarded(node: Scalar) -> Scalar:
        source = written.get(node.detail.tensor) if node.op == "read" else None
        return node if source is None else source.term.narrow(source.result.dtype)

    op = op.map_values(lambda value: scalar.rewrite(value, forwarded))
    size = len(scalar.usual_walk(*op.values, *(each.term for each in group)))
    return op if size <= _MOST_NODES and _may_share_result(op, group) else None


def _innermost(op: TileOp) -> int | None:
    return next((n for n in walk_of(op.write.address).axes if n >= op.depth), None)


def _may_share_result(op: TileOp, group: Sequence[TileOp]) -> bool:
    """Maps may write one buffer if they lie side by side on some dim, as a cat's spans do."""

    def is_beside(other: TileOp) -> bool:
        corner = dict.fromkeys(range(op.depth, op.depth + len(op.extents)), ZERO)
        gaps = (new.substitute(corner) - old - 1 for new, old in zip(op.at, other.at))
        rises = all((index - index.substitute(corner)).nonnegative for index in op.at)
        return op.kind is other.kind is Kind.MAP and rises and any(x.nonnegative for x in gaps)

    return all(is_beside(each) for each in group if each.result is op.result)


def _nest(ops: Sequence[TileOp]) -> Nest:
    first = min(ops, key=lambda op: len(op.parallel))
    extents = {n: extent for n, extent in enumerate(first.extents, first.depth) if extent != 1}
    serial = {n for n in extents if n >= first.depth + len(first.parallel)}
    serial |= {n for dim in first.along for n in first.at[dim].axes}
    return Nest(tuple(ops), extents, tuple(sorted(serial)), first.where)
