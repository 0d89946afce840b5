"""Where each copy of a nest's body is, and whether a block of them is clear of every edge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from npucc.dialects import scalar
from npucc.dialects.index import Index, axis, conditions, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Access
from npucc.dialects.tile import TileOp
from npucc.passes.cpu.indices import LANE, at_lane, lanes_of
from npucc.passes.cpu.memory import is_mapped


@dataclass(frozen=True)
class Point:
    axes: dict[int, Index] = field(default_factory=dict)
    ragged: tuple[Index, ...] = ()
    """Negative in the lanes whose results are not stored."""
    excluded: tuple[Index, ...] = ()
    """Negative in the lanes that must not add to a result."""
    result: int = 0
    """Which of the block's results this adds to."""
    turn: int = 0
    """Which of that result's accumulators it uses."""

    @property
    def guards(self) -> tuple[Index, ...]:
        return (*self.ragged, *self.excluded)

    def place(self, value: Scalar) -> Scalar:
        return scalar.protected(scalar.substitute(value, self.axes), self.guards)

    def term(self, op: TileOp) -> Scalar:
        """What `op` stores here, or adds to its result."""
        if op.kind is Kind.MAP:
            return self.place(op.term.narrow(op.result.dtype))
        identity = op.combiner.identity(op.result.dtype)
        return scalar.select(scalar.holds(*self.excluded), self.place(op.term), identity)

    def folded(self, rows: int, columns: int, width: int, lanes: int) -> Iterator[Point]:
        """This vector of rows, each of `width` columns, as vectors that run on from row to row."""
        for start in range(0, width * lanes, lanes):
            flat = start + axis(LANE, lanes)
            row = {LANE: flat // width}
            axes = self.axes | {rows: self.axes[rows].substitute(row), columns: flat % width}
            yield Point(axes, conditions(guard.substitute(row) for guard in self.ragged))

    def target(self, op: TileOp) -> Access:
        at = tuple(index.substitute(self.axes) for index in op.at)
        return Access(op.result, at, self.guards, op.along if op.kind is Kind.SCATTER else ())


def with_loose_guards(root: Scalar) -> Scalar:
    """Guard a read that always hangs over an edge only against leaving its buffer.

    That nearly always holds. Masking is no dearer only for whole, neighbouring words.
    """

    def loosened(access: Access) -> Access:
        tensor, address = access.tensor, access.address
        cheap = tensor.dtype.bytes >= 4 and address.stride(LANE) in (0, 1)
        if cheap or access.lookups or not any(map(_fails_in_some_lane, access.guards)):
            return access
        return replace(
            access, guards=() if is_mapped(tensor, address) else within(address, tensor.span)
        )

    return scalar.map_accesses(root, loosened)


def interior_tests(roots: Sequence[Scalar]) -> dict[Index, tuple[Index, Index]]:
    """For each open guard of a read, scalar conditions under which it holds in every lane.

    There are none if the guards cannot all hold at once, as those of a concatenation cannot.
    """
    reads = (node.detail for node in scalar.walk(*roots) if node.op == "read")
    tests = {}
    for guard in dict.fromkeys(guard for access in reads for guard in access.guards):
        if guard.stride(LANE) is not None and not _fails_in_some_lane(guard):
            tests[guard] = _at_ends(guard)
    highest: dict[Index, int] = {}
    for guard in tests:
        varying = guard - guard.offset
        highest[varying] = min(guard.offset, highest.get(varying, guard.offset))
    exclusive = any(
        -varying in highest and x + highest[-varying] < 0 for varying, x in highest.items()
    )
    return {} if exclusive else tests


def tightest(conditions: Sequence[Index]) -> list[Index]:
    """Of conditions that differ only by a constant, the one that implies the others."""
    by_strength = sorted(conditions, key=lambda condition: -condition.offset)
    return list({c - c.offset: c for c in by_strength if not c.nonnegative}.values())


def assuming(root: Scalar, facts: Sequence[Index]) -> Scalar:
    def settled(node: Scalar) -> Scalar:
        if node.op == "holds" and node.detail in facts:
            return scalar.holds()
        if node.op != "read":
            return node
        guards = tuple(guard for guard in node.detail.guards if guard not in facts)
        return scalar.load(replace(node.detail, guards=guards), *node.args)

    return scalar.rewrite(root, settled)


def _at_ends(guard: Index) -> tuple[Index, Index]:
    return at_lane(guard, 0), at_lane(guard, max(0, lanes_of(guard) - 1))


def _fails_in_some_lane(guard: Index) -> bool:
    return any((-1 - end).nonnegative for end in _at_ends(guard))
