"""The `load-matrices` pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import ZERO, Index, axes_of, conditions, dot
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space
from npucc.dialects.tile import (
    Loop,
    Statement,
    TileKernel,
    TileOp,
    filling,
    ops_with_paths,
    replace_ops,
    scratch,
)
from npucc.passes.analysis.bands import Side
from npucc.passes.analysis.finishes import Finish, finish_of
from npucc.passes.analysis.roles import Roles, product_of
from npucc.passes.ascend.bounds import static
from npucc.passes.base import TilePass


@dataclass(frozen=True)
class LoadMatrices(TilePass):
    """Copy a product's operands into the cube's memory, and its sums out once they are whole.

        map %s { 0 }                        map %sums { %bias }
        loop (4) {                          loop (4) {
          contract %s resume { %x, %w }  ->   map %a { %x }   map %b { %w }
        }                                     contract %sums resume { %a, %b } }
        map %y { relu(%s + %bias) }         map %y { relu(%sums) }

    Each matrix keeps the order of its source, so one may be the transpose of what is multiplied.
    A side with several axes, such as an image's rows and columns, lies in bands.
    """

    target: Target

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        return self._statements(kernel.body, kernel)

    def _statements(self, body: Sequence[Statement], kernel: TileKernel) -> Iterator[Statement]:
        waiting = list(reversed(body))
        while waiting:
            statement = waiting.pop()
            if isinstance(statement, Loop):
                yield replace(statement, body=tuple(self._statements(statement.body, kernel)))
            elif (found := self._product(statement, waiting[-1:])) is None:
                yield statement
            else:
                turns = statement if found.op is statement else waiting.pop()
                if (finish := found.finish(waiting[-1:], kernel)) is None:
                    yield from found.statements(turns, statement, Finish(None, relu=False))
                else:
                    yield from found.statements(turns, *finish)
                    waiting.pop()

    def _product(self, start: TileOp, following: Sequence[Statement]) -> _Product | None:
        """The product that `start` is, or that adds to what it clears in loops of nothing else."""
        match [(start, ())] if start.kind is Kind.CONTRACT else list(ops_with_paths(following)):
            case [(op, loops)] if op.result is start.result and (op.resume or op is start):
                found = product_of(op, self.target)
                return found and _Product(op, *found, tuple(loop.count for loop in loops))
        return None


@dataclass(frozen=True)
class _Product:
    op: TileOp
    roles: Roles
    unit: MatrixUnit
    turns: tuple[Index, ...]

    def finish(
        self, following: Sequence[Statement], kernel: TileKernel
    ) -> tuple[TileOp, Finish] | None:
        """The map after the product, if only that reads it and the cube can do its work."""
        op, roles = self.op, self.roles
        readers = [each for each in kernel.ops if op.result in each.operands]
        if readers != following or not readers or op.result.space is Space.GLOBAL:
            return None
        (last,), inward = readers, self._axes(op.depth - len(self.turns), op.depth)
        inside = replace(last.substitute(inward), at=tuple(i.substitute(inward) for i in last.at))
        if last.parallel != op.parallel or last.reads_its_result:
            return None
        if (finish := finish_of(inside, op.write, roles, self.unit)) is None:
            return None
        too_wide = finish.bias and roles.extents[roles.vector].hint > self.unit.bias_columns
        return None if too_wide else (last, finish)

    def statements(self, turns: Statement, last: TileOp, finish: Finish) -> Iterator[Statement]:
        """`last` gives the place that the sums go to."""
        op, roles = self.op, self.roles
        depth, dtype = op.depth - len(self.turns), op.result.dtype
        outward = self._axes(op.depth, depth)
        sums = self._matrix([roles.rows, roles.columns], dtype, Space.SUMS)
        start = scalar.const(0, dtype)
        if finish.bias is not None:
            row = self._matrix([None, roles.columns], finish.bias.tensor.dtype, Space.OPERANDS)
            yield self._load(row, finish.bias, roles.columns, depth)
            start = scalar.read(row.tensor, [ZERO, axes_of(sums.tensor.shape, depth)[1]])
        yield filling(sums.tensor, start, depth)
        yield from replace_ops([turns], lambda _: self._multiplying(sums))

        value = scalar.substitute(scalar.load(sums), outward)
        yield TileOp(
            Kind.MAP,
            last.result,
            (scalar.apply("max", value, 0) if finish.relu else value,),
            where=conditions((*self._edges(outward), *(count - 1 for count in self.turns))),
            origins=op.origins,
            parallel=op.parallel,
            at=last.at,
            depth=depth,
        )

    def _multiplying(self, sums: Access) -> Iterator[TileOp]:
        roles, reads = self.roles, list[Scalar]()
        for access, sides in (
            (roles.left, [roles.rows, roles.depth]),
            (roles.right, [roles.depth, roles.columns]),
        ):
            sides.sort(key=lambda side: bool(side) and access.address.stride(side[-1]) == 1)
            matrix = self._matrix(sides, access.tensor.dtype, Space.OPERANDS)
            yield self._load(matrix, access, [*itertools.chain(*sides)], self.op.depth)
            reads.append(scalar.load(matrix))
        yield replace(
            self.op, result=sums.tensor, at=sums.indices, values=tuple(reads), resume=True
        )

    def _side(self, axes: Sequence[int] | None) -> tuple[int, Index]:
        """The length of a matrix's side that these axes walk, and their place on it."""
        if axes is None:
            return 1, ZERO
        roles, unit = self.roles, self.unit
        extents = {position: static(extent) for position, extent in roles.extents.items()}
        side = Side(tuple(axes), (1,), max(unit.m, unit.k), ())
        if axes in (roles.rows, roles.columns):
            side = (Side.rows if axes == roles.rows else Side.columns)(roles, unit, extents)
        place = dot(map(roles.axis, axes), map(Index.of, side.pitches)) if axes else ZERO
        return side.length(extents), place

    def _matrix(self, sides: Sequence[Sequence[int] | None], dtype: DType, space: Space) -> Access:
        """A new matrix, at the element that the product's axes name."""
        shape, indices = zip(*map(self._side, sides))
        return Access(scratch(shape, dtype, space), indices)

    def _load(self, matrix: Access, source: Access, axes: Sequence[int], depth: int) -> TileOp:
        extents = tuple(self.roles.extents[position] for position in axes)
        own = dict(zip(axes, axes_of(extents, depth)))
        foreign = {*range(depth, self.op.depth), *self.roles.extents} - own.keys()
        return TileOp(
            Kind.MAP,
            matrix.tensor,
            (scalar.substitute(scalar.load(source), own),),
            where=tuple(c.substitute(own) for c in self.op.where if c.axes.isdisjoint(foreign)),
            origins=self.op.origins,
            parallel=extents,
            at=tuple(index.substitute(own) for index in matrix.indices),
            depth=depth,
        )

    def _edges(self, outward: dict[int, Index]) -> Iterator[Index]:
        """The conditions that say where the tile of sums ends."""
        inner = {*range(self.op.depth - len(self.turns), self.op.depth), *self.roles.depth}
        return (c.substitute(outward) for c in self.op.where if c.axes.isdisjoint(inner))

    def _axes(self, old: int, new: int) -> dict[int, Index]:
        """Moves the parallel axes from one depth of loops to another."""
        return dict(enumerate(axes_of(self.op.parallel, new), old))
