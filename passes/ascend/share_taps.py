"""The `share-taps` pass."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, Index, axes_of, conditions
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Access, Space, Tensor
from npucc.dialects.tile import Statement, TileKernel, TileOp, filling, replace_ops, scratch
from npucc.passes.analysis.locality import walk_of
from npucc.passes.ascend.bounds import own_extents, static_steps
from npucc.passes.ascend.tile_ops import is_on_cube, replace_nodes
from npucc.passes.base import TilePass

Shifts = Mapping[int, int]
"""How far a tap is along each axis."""


@dataclass(frozen=True)
class ShareTaps(TilePass):
    """Pad, widen and transform once the rows that several taps of a window read.

        map %y[d0, d1] <8x64> { max(select(d0 - 1 >= 0, exp(%x[d0 - 1, d1]), 0), exp(%x[d0, d1])) }

    becomes

        map %t[d0, d1] <9x64> { select(d0 - 1 >= 0, exp(%x[d0 - 1, d1]), 0) }
        map %y[d0, d1] <8x64> { max(%t[d0, d1], %t[d0 + 1, d1]) }

    Taps that differ along the vector stay apart, since shifting lanes costs more than all that.
    """

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        written = {op.result for op in kernel.ops}
        inputs = {t for t in kernel.arguments if t.space is Space.GLOBAL} - written
        return replace_ops(kernel.body, lambda op: _sharing(op, inputs))


def _sharing(op: TileOp, inputs: Collection[Tensor]) -> Iterator[TileOp]:
    windows: dict[Access, dict[Scalar, Shifts]] = defaultdict(dict)
    if op.kind is Kind.MAP and not is_on_cube(op):
        for node in op.nodes:
            if node.op == "read" and node.detail.tensor in inputs and not node.args:
                first, shifts = _unshifted(node.detail, own_extents(op))
                windows[first][node] = shifts
    for first, taps in windows.items():
        if len(taps) > 1 and (shared := _Window(op, first, taps).shared()):
            rows, op = shared
            yield rows
    yield op


def _unshifted(access: Access, own: Collection[int]) -> tuple[Access, Shifts]:
    """The read with as many whole steps taken out of its offsets as they hold, and those steps."""
    along = [position for position in walk_of(access.address).axes if position in own][:1]
    indices, shifts = list(access.indices), {}
    for dim, index in enumerate(indices):
        steps = static_steps(index, own) or {}
        for position, step in steps.items() if len(steps) == 1 else ():
            if position not in along and sum(position in at.axes for at in indices) == 1:
                shifts[position] = index.offset // step
                indices[dim] -= shifts[position] * step
    return Access(access.tensor, tuple(indices)), shifts


class _Window:
    def __init__(self, op: TileOp, first: Access, taps: Mapping[Scalar, Shifts]) -> None:
        self._op, self._first, self._taps = op, scalar.load(first), taps
        found = {p: [shifts[p] for shifts in taps.values()] for p in next(iter(taps.values()))}
        self._lowest = {p: min(each) for p, each in found.items() if min(each) < max(each)}
        self._spans = {p: max(found[p]) - lowest for p, lowest in self._lowest.items()}
        self._still = {p: each[0] for p, each in found.items() if p not in self._lowest}

    def shared(self) -> tuple[TileOp, TileOp] | None:
        """An op that computes what all the taps have in common, and the op that reads it."""
        op, own = self._op, own_extents(self._op)
        growth = math.prod(1 + span / own[position] for position, span in self._spans.items())
        forms = {tap: self._forms(tap) for tap in self._taps}
        first, *others = forms.values()
        common = [form for form in first if all(form in each for each in others)]
        if not common or not 1 < growth < len(self._taps):
            return None
        form = max(common, key=lambda each: len(scalar.walk(each)))
        values = {each[form]: tap for tap, each in forms.items()}
        padded, fill, sides = self._padding(values)
        used = scalar.axes_used(scalar.walk(form))
        extents = enumerate(op.extents, op.depth)
        shape = [n + self._spans.get(p, 0) if p in used else ONE for p, n in extents]
        starts = {**self._lowest, **self._still}
        axes = enumerate(axes_of(shape, op.depth), op.depth)
        moved = {position: at + starts.get(position, 0) for position, at in axes}
        value = scalar.map_accesses(scalar.substitute(form, moved), _kept_inside)
        if fill is not None:
            bounds = _bounds(scalar.substitute(self._first, moved).detail)
            value = scalar.select(scalar.holds(*(bounds[side] for side in sides)), value, fill)
        rows = scratch(shape, self._dtype(value, {*values, *padded}))
        reads = {node: self._read(rows, tap, tap.detail.guards) for node, tap in values.items()}
        reads |= {node: self._read(rows, tap, ()) for node, tap in padded.items()}
        op = op.map_values(lambda each: replace_nodes(each, reads.get))
        return filling(rows, value, op.depth), op

    def _forms(self, tap: Scalar) -> dict[Scalar, Scalar]:
        """The values that slide with this tap alone, by what they would be at the first place."""
        forms: dict[Scalar, Scalar] = {}
        for node in self._op.nodes:
            if node is tap:
                forms[node] = self._first
            elif node.op == "read":
                if not node.args and node.detail.axes.isdisjoint(self._taps[tap]):
                    forms[node] = scalar.load(replace(node.detail, guards=()))
            elif not node.indices and node.op != "check" and all(x in forms for x in node.args):
                forms[node] = Scalar(
                    node.op, node.dtype, tuple(forms[x] for x in node.args), node.detail
                )
        numbers = ((node, form) for node, form in forms.items() if node.dtype is not DType.BOOL)
        return {form: node for node, form in numbers if self._first in scalar.walk(form)}

    def _padding(
        self, values: Mapping[Scalar, Scalar]
    ) -> tuple[dict[Scalar, Scalar], Scalar | None, list[int]]:
        """The selects that put one number in place of taps outside the tensor, and the sides."""
        padded, fill, sides = {}, None, set[int]()
        for node in (each for each in self._op.nodes if each.op == "select"):
            test, value, other = node.args
            if value not in values or other.op != "const" or fill not in (None, other):
                continue
            access = values[value].detail
            bounds, tests = _bounds(access), scalar.walk(test)
            plain = all(each.op in ("and", "holds") for each in tests)
            tested = {each.detail for each in tests if each.op == "holds"}
            if plain and tested == {*access.guards} and tested <= {*bounds}:
                padded[node], fill = values[value], other
                sides |= {bounds.index(guard) for guard in tested}
        return padded, fill, sorted(sides)

    def _dtype(self, value: Scalar, nodes: Collection[Scalar]) -> DType:
        """Sixteen bits, if they hold the value and nothing but extremes is taken of it."""
        users = (x for x in self._op.nodes if x not in nodes and any(y in nodes for y in x.args))
        fits = value.dtype is DType.F32 and value.narrow(DType.F16) is value
        return DType.F16 if fits and all(x.op in ("max", "min") for x in users) else value.dtype

    def _read(self, rows: Tensor, tap: Scalar, guards: tuple[Index, ...]) -> Scalar:
        shifts = {p: self._taps[tap][p] - lowest for p, lowest in self._lowest.items()}
        axes = enumerate(zip(self._op.axes, rows.shape), self._op.depth)
        indices = tuple((at + shifts.get(p, 0)) * int(n != 1) for p, (at, n) in axes)
        return scalar.load(Access(rows, indices, guards))


def _bounds(access: Access) -> Sequence[Index]:
    pairs = zip(access.indices, access.tensor.shape)
    return [side for at, extent in pairs for side in (at, extent - 1 - at)]


def _kept_inside(access: Access) -> Access:
    return replace(access, guards=conditions(_bounds(access)))
