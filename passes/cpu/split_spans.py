"""The `split-spans` pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.index import ZERO, Index, axis, bounds, conditions, is_bound
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Space
from npucc.dialects.tile import Statement, TileKernel, TileOp, replace_ops
from npucc.passes.base import TilePass

_MOST_SPANS = 64
_INTERLEAVED = 8  # rows this short are better put together in registers


@dataclass(frozen=True)
class SplitSpans(TilePass):
    """Gives each span of a concatenation a map of its own, so that no point computes both.

    map %y[d0] <96> {                               map %y[d0] <64> { sin(%a[d0]) }
      d0 < 64 ? sin(%a[d0]) : %b[d0 - 64] }    ->   map %y[d0 + 64] <32> { %b[d0] }
    """

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        spans = {op: _spans(op) for op in kernel.ops}
        kernel = kernel.with_body(replace_ops(kernel.body, spans.__getitem__))
        changes: dict[TileOp, list[TileOp]] = {}
        for span in (span for parts in spans.values() if len(parts) > 1 for span in parts):
            if (source := _only_copied_by(span, kernel)) is not None:
                moved = replace(span, values=source.values, origins=source.origins)
                changes |= {source: [], span: [moved]}
        return replace_ops(kernel.body, lambda op: changes.get(op, [op]))


def _only_copied_by(span: TileOp, kernel: TileKernel) -> TileOp | None:
    """The map whose buffer is there only for `span` to copy, which can so take its place."""
    access = scalar.plain_read(span.term)
    if access is None or access.tensor.space is Space.GLOBAL or access.indices != span.axes:
        return None
    users = [op for op in kernel.ops if access.tensor in (op.result, *op.operands)]
    source, is_straight = users[0], all(isinstance(step, TileOp) for step in kernel.body)
    if len(users) > 2 or source.kind is not Kind.MAP or source.write != access or not is_straight:
        return None
    is_exact = source.result.dtype in (source.term.dtype, span.result.dtype)
    is_settled = not source.may_fail and not any(tensor.tied for tensor in source.operands)
    return source if is_exact and is_settled and {*source.where} <= {*span.where} else None


def _spans(whole: TileOp) -> list[TileOp]:
    done, waiting = list[TileOp](), [whole]
    while waiting:
        op = waiting.pop()
        seam = next(_seams(op), None) if len(done) + len(waiting) + 1 < _MOST_SPANS else None
        if seam is None:
            done.append(op)
        else:
            waiting += _restricted(op, -1 - seam), _restricted(op, seam)
    return done


def _seams(op: TileOp) -> Iterator[Index]:
    """The conditions, outermost first, under which some reads take the place of others."""
    if op.kind is not Kind.MAP:
        return
    guards = {guard for access in op.reads for guard in access.guards}
    for node in reversed(op.nodes):
        if node.op == "holds" and {node.detail, -1 - node.detail} <= guards:
            own = [position for position in node.detail.axes if position >= op.depth]
            if len(own) < 2 and all(_may_cut(op, node.detail, position) for position in own):
                yield node.detail


def _may_cut(op: TileOp, seam: Index, position: int) -> bool:
    is_short = op.parallel[position - op.depth].hint <= _INTERLEAVED
    return is_bound(seam, position) and not (is_short and op.write.address.stride(position) == 1)


def _restricted(op: TileOp, fact: Index) -> TileOp:
    """The points of `op` at which `fact` is at least zero. Where it can, it has only those."""
    op = op.map_values(lambda value: _assuming(value, fact))
    position = max(fact.axes, default=-1)
    if position >= op.depth and (extent := op.parallel[position - op.depth].constant):
        starts, stops = bounds([fact], position)
        (start,), (stop,) = starts or [ZERO], stops or [Index.of(extent)]
        if start.below(extent) and (stop - start - 1).below(extent) and not (stop - start).axes:
            moved = {position: start + axis(position, stop - start)}
            parallel = (
                stop - start if n == position else x for n, x in enumerate(op.parallel, op.depth)
            )
            at = tuple(index.substitute(moved) for index in op.at)
            return replace(op.substitute(moved), parallel=tuple(parallel), at=at)
    return replace(op, where=conditions((*op.where, fact)))


def _assuming(value: Scalar, fact: Index) -> Scalar:
    def settled(index: Index) -> Index:
        if (index - fact).nonnegative:
            return ZERO
        return Index.of(-1) if (-1 - index - fact).nonnegative else index

    def simplified(node: Scalar) -> Scalar:
        if node.op == "holds":
            return scalar.holds(settled(node.detail))
        if node.op != "read":
            return node
        guards = conditions(map(settled, node.detail.guards))
        return scalar.load(replace(node.detail, guards=guards), *node.args)

    return scalar.rewrite(value, simplified)
