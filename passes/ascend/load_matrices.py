"""The `load-matrices` pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.index import axes_of, conditions
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor
from npucc.dialects.tile import (
    Loop,
    Statement,
    TileKernel,
    TileOp,
    filling,
    ops_with_paths,
    own_element,
    replace_ops,
    scratch,
)
from npucc.passes.analysis.roles import Roles, product_of
from npucc.passes.base import TilePass


@dataclass(frozen=True)
class LoadMatrices(TilePass):
    """Copy a product's operands into the cube's memory, and its sums out once they are whole.

        map %y { 0 }                        map %sums { 0 }
        loop (4) {                          loop (4) {
          contract %y resume { %x, %w }  ->   map %a { %x }   map %b { %w }
        }                                     contract %sums resume { %a, %b } }
                                            map %y { %sums }

    Each matrix keeps the order of its source, so one may be the transpose of what is multiplied.
    """

    target: Target

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        return self._statements(kernel.body)

    def _statements(self, body: Sequence[Statement]) -> Iterator[Statement]:
        waiting = list(reversed(body))
        while waiting:
            statement = waiting.pop()
            if isinstance(statement, Loop):
                yield replace(statement, body=tuple(self._statements(statement.body)))
            elif product_of(statement, self.target):
                yield from self._whole(statement, statement, statement, ())
            elif resumed := self._resuming(statement, waiting[-1:]):
                yield from self._whole(statement, waiting.pop(), *resumed)
            else:
                yield statement

    def _resuming(
        self, start: TileOp, following: Sequence[Statement]
    ) -> tuple[TileOp, Sequence[Loop]] | None:
        """The product that adds to what `start` clears, and its loops, if they do nothing else."""
        match list(ops_with_paths(following)):
            case [(op, loops)] if op.resume and op.result is start.result:
                return (op, loops) if product_of(op, self.target) else None
        return None

    def _whole(
        self, start: TileOp, turns: Statement, product: TileOp, loops: Sequence[Loop]
    ) -> Iterator[Statement]:
        """`start` is the op that first writes the product's result: itself, or a map of zeros."""
        found = product_of(product, self.target)
        assert found is not None
        roles, (rows, columns) = found[0], (found[0].rows[-1], found[0].vector)
        sums = scratch(
            [roles.extents[rows], roles.extents[columns]], product.result.dtype, Space.SUMS
        )
        if start is not product:
            yield filling(sums, start.term, start.depth)
        yield from replace_ops([turns], lambda op: _multiplying(op, roles, sums))
        moved = product.depth - start.depth
        own = dict(zip((rows - moved, columns - moved), axes_of(sums.shape, start.depth)))
        depth = [position - moved for position in roles.depth]
        edges = (condition for condition in start.where if condition.axes.isdisjoint(depth))
        where = (*(c.substitute(own) for c in edges), *(loop.count - 1 for loop in loops))
        store = filling(sums, own_element(sums, start.depth), start.depth, conditions(where))
        at = tuple(index.substitute(own) for index in start.at)
        yield replace(store, result=start.result, at=at, origins=product.origins)


def _multiplying(op: TileOp, roles: Roles, sums: Tensor) -> Iterator[TileOp]:
    (row,), (column,), (depth,) = roles.rows, roles.columns, roles.depth
    reads = []
    for access, sides in ((roles.left, [row, depth]), (roles.right, [depth, column])):
        sides.sort(key=lambda position: access.address.stride(position) == 1)
        load = _load(op, roles, access, sides)
        reads.append(scalar.read(load.result, list(map(roles.axis, sides))))
        yield load
    at = roles.axis(row), roles.axis(column)
    yield replace(op, result=sums, at=at, values=tuple(reads))


def _load(op: TileOp, roles: Roles, access: Access, sides: Sequence[int]) -> TileOp:
    matrix = scratch([roles.extents[n] for n in sides], access.tensor.dtype, Space.OPERANDS)
    own = dict(zip(sides, axes_of(matrix.shape, op.depth)))
    others = roles.extents.keys() - own.keys()
    where = [c.substitute(own) for c in op.where if c.axes.isdisjoint(others)]
    value = scalar.substitute(scalar.load(access), own)
    return replace(filling(matrix, value, op.depth, where), origins=op.origins)
