"""What the Ascend's passes ask of a tile op."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

from npucc.dialects.index import Index
from npucc.dialects.scalar import Scalar, const, select, walk
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Space
from npucc.dialects.tile import Loop, Statement, TileOp, Turns, ops_in, own_element, scratch
from npucc.passes.ascend.bounds import end_set_by


def is_load(op: TileOp) -> bool:
    """After `insert-dma`, only loads read global memory."""
    return any(tensor.space is Space.GLOBAL for tensor in op.operands)


def ragged_edges(op: TileOp) -> tuple[Index, ...]:
    """The conditions that say where a parallel axis ends, and so which elements are written."""
    own = range(op.depth, op.depth + len(op.parallel))
    parallel = (c for c in op.where if max(c.axes, default=-1) < own.stop)
    return tuple(c for c in parallel if c.axes.isdisjoint(own) or end_set_by(c, own))


def in_two_steps(
    reduce: TileOp, term: Scalar, finish: Callable[[Scalar], Scalar]
) -> tuple[TileOp, TileOp]:
    """A fresh reduce of `term` into a buffer of its own, and a map from there to the result."""
    partial, fresh = scratch(reduce.parallel, term.dtype), replace(reduce, resume=False)
    total = finish(own_element(partial, reduce.depth))
    return (
        replace(
            fresh, kind=Kind.REDUCE, result=partial, values=(term,), at=fresh.axes[: partial.rank]
        ),
        replace(fresh, kind=Kind.MAP, values=(total,), reduced=(), where=ragged_edges(reduce)),
    )


def replace_nodes(root: Scalar, change: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    """As `scalar.rewrite`, but nothing is folded, and `change` also gets each node as it was."""
    new: dict[Scalar, Scalar] = {}
    for node in walk(root):
        args = tuple(new[arg] for arg in node.args)
        new[node] = change(node, Scalar(node.op, node.dtype, args, node.detail))
    return new[root]


def switched(position: Scalar, on: Scalar) -> Scalar:
    """A scatter's position, for updates that are seldom needed. -1 is on no tile."""
    return select(on, position, -1)


def switch_of(position: Scalar) -> Scalar | None:
    is_switched = position.op == "select" and position.args[2] is const(-1, position.dtype)
    return position.args[0] if is_switched else None


def is_on_cube(op: TileOp) -> bool:
    return any(t.space in (Space.OPERANDS, Space.SUMS) for t in (op.result, *op.operands))


def is_staggered(statement: Statement) -> bool:
    return isinstance(statement, Loop) and statement.turns is Turns.STAGGERED


def runs(body: Iterable[Statement]) -> list[tuple[bool, tuple[Statement, ...]]]:
    """Neighbouring statements, and whether the cube has a part in them."""
    groups = itertools.groupby(body, key=lambda each: any(map(is_on_cube, ops_in([each]))))
    return [(on_cube, tuple(run)) for on_cube, run in groups]


def quarters_of(body: Iterable[Statement]) -> list[tuple[Statement, ...]]:
    """The runs of a staggered loop: a product, vector work, a product, and perhaps more work."""
    return [*(run for _, run in runs(body)), ()][:4]
