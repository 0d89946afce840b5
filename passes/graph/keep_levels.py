"""The `keep-levels` pass."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import Index, axis
from npucc.dialects.scalar import Scalar, plain_read
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.analysis.constants import made_on_the_way
from npucc.passes.analysis.quantization import BYTES, Dequantizations, Dequantized, is_zero
from npucc.passes.analysis.roles import unit_of, with_value
from npucc.passes.analysis.unpacking import NIBBLE
from npucc.passes.base import GraphPass
from npucc.passes.graph.operand_sums import operand_sums
from npucc.passes.graph.unpacked_weights import with_unpacking

_SHORTEST_GROUP = 8  # a shorter one costs more to scale than to multiply as floats


@dataclass(frozen=True)
class KeepLevels(GraphPass):
    """Has a contraction read the levels of the dequantized operands that `factor-scales` leaves.

        %x = map<8x64> { %a[d0, d1] * %s[d0, d1 floordiv 32] }     contract<8x4> over 2x32 {
        %w = map<4x64> { %b[d0, d1] * %t[d0, d1 floordiv 32] }  ->   %a[d0, 32 * d2 + d3],
        contract<8x4> over 64 { %x[d0, d2], %w[d1, d2] }             %b[d1, 32 * d2 + d3],
                                                                     0, %s[d0, d2] * %t[d1, d2] }

    Two such operands are multiplied as integers, a group at a time, and their zero points go into
    each group's start. Otherwise one is dequantized in registers, by an expression in the
    contraction. Sixteen levels are read as `byte & 15`, so that `pack-weights` can pair them.

    For a unit that takes whole matrices, stages before the product unpack its columns. Any other
    gets floats. `weights` are the constant inputs' positions.
    """

    target: Target
    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        known = Dequantizations(graph)
        if not known.results:
            return graph
        tables = {x.tensor for stage in graph.stages for x in stage.reads if x.lookups}
        keeper = _Keeper(self.target, known, made_on_the_way(graph, self.weights), tables)
        kept = {stage: keeper.kept(stage) for stage in graph.stages}
        stages: list[Stage] = []
        for stage in graph.stages:
            copies = list(keeper.copies.get(stage.result, {}).values())
            stages += (copy for copy, _ in copies)
            if copies and stage.result in tables:
                # A tied table is looked up in the copy too, so that it is held once.
                stage = replace(stage, values=(copies[0][1].value,))
            stages += kept.get(stage) or [stage]
        return graph.with_stages(stages)


@dataclass
class _Keeper:
    target: Target
    known: Dequantizations
    constant: Collection[Tensor]
    tables: Collection[Tensor]
    copies: dict[Tensor, dict[DType, tuple[Stage, Dequantized]]] = field(default_factory=dict)
    """For a dequantized tensor, its levels in each kind of byte, and what it is in those."""

    def kept(self, stage: Stage) -> list[Stage]:
        """What takes the place of `stage`; nothing if it stays."""
        if stage.kind is not Kind.CONTRACT or stage.is_scaled:
            return []
        reads = {side: plain_read(value) for side, value in enumerate(stage.values)}
        operands = {n: x for n, x in reads.items() if x and x.tensor in self.known.results}
        # The weight comes last. It is the one to keep small, and to give the other sign.
        sides = sorted(operands, key=lambda side: self._is_weight(operands[side]))
        scaled = len(sides) == 2 and self._scaled(stage, [operands[n] for n in sides])
        if scaled or not sides:
            return scaled or []
        # Only the operand that will lie in panels is unpacked a whole vector at a time.
        is_second = sides[-1] == 1 and stage.operands[0] not in self.constant
        last = operands[sides[-1]]
        return self._widened(stage, last) if is_second or self._is_weight(last) else []

    def _is_weight(self, operand: Access) -> bool:
        return all(each in self.constant for each in self.known.results[operand.tensor].stored_in)

    def _is_table(self, form: Dequantized) -> bool:
        """Whether its levels are looked up too, so that a copy would hold them twice."""
        forms = (self.known.results[each] for each in self.tables if each in self.known.results)
        return not form.stored_in.isdisjoint(
            itertools.chain(self.tables, *(x.stored_in for x in forms))
        )

    def _widened(self, stage: Stage, operand: Access) -> list[Stage]:
        own = {position for position in operand.axes if position < stage.result.rank}
        unit = self.target.unit([stage.result.dtype], stage.result.dtype)
        form = self.known.results[operand.tensor]
        if unit and unit.takes_matrices:
            repacks = self._is_weight(operand) and not self._is_table(form)
            return with_unpacking(
                stage, operand, form.at(dict(enumerate(operand.indices))), repacks
            )
        if not unit or not unit.unpacks or any(own & c.axes for c in stage.where):
            return []
        value = self._stored(operand, DType.U8 if form.fits_a_nibble else form.dtype).value
        kept = with_value(stage, scalar.load(operand), value)
        return [kept] if unit_of(kept, self.target) else []

    def _scaled(self, stage: Stage, operands: list[Access]) -> list[Stage]:
        forms = [self.known.results[x.tensor].at(dict(enumerate(x.indices))) for x in operands]
        if stage.where or not stage.reduced or not all(map(self._has_small_zero, forms)):
            return []
        if (fastest := min(self._units(forms), key=lambda x: x[0], default=None)) is None:
            return []
        _, unit, dtypes = fastest
        depth = range(stage.result.rank, len(stage.extents))
        group, position = max((_longest_group(stage, n, forms, unit), n) for n in depth)
        if group < _SHORTEST_GROUP:
            return []
        reduced, axes = _in_groups(stage, position, group)
        a, b = (self._stored(*each).at(axes) for each in zip(operands, dtypes))
        grouped, made = replace(stage, reduced=reduced, values=()), list[Stage]()
        start = _start(grouped, a, b, made)
        first = scalar.select(scalar.holds(-grouped.axes[-1]), start, 0)
        levels = (a.levels, b.levels)[:: 1 if stage.values[0].detail == operands[0] else -1]
        scales = a.scale, b.scale
        inner = [x for x in scales if not scalar.axes_used(scalar.walk(x)).isdisjoint(depth)]
        scale = math.prod(inner, start=scalar.const(1, DType.F32))
        grouped = replace(grouped, values=(*levels, first, scale))
        if not (outer := [x for x in scales if x not in inner]):
            return [*made, grouped]
        grouped = replace(grouped, result=replace(stage.result, name=None))
        value = math.prod(outer, start=scalar.load(grouped.write))
        return [*made, grouped, Stage(Kind.MAP, stage.result, (value,), origins=stage.origins)]

    def _has_small_zero(self, form: Dequantized) -> bool:
        """Whether a group's sum, less what its zero points add, is a small integer."""
        return self.known.has_small_zero(form) and is_zero(form.offset)

    def _units(
        self, forms: Sequence[Dequantized]
    ) -> Iterator[tuple[tuple[float, bool], MatrixUnit, tuple[DType, ...]]]:
        """Each pair of kinds of byte that a unit scales, after its cost.

        Moving the other operand's levels would need the weight's sums, which would make it bigger.
        """
        for dtypes in itertools.product(BYTES, repeat=2):
            nibbles = any(x.fits_a_nibble and t.is_unsigned for x, t in zip(forms, dtypes))
            unit = self.target.unit(dtypes, DType.I32, nibbles)
            if unit and unit.longest_group:
                zero = forms[0].shifted(_shift(forms[0], dtypes[0])).zero
                yield (unit.cycles_per_product, not is_zero(zero)), unit, dtypes

    def _stored(self, operand: Access, dtype: DType) -> Dequantized:
        """The operand, with levels that lie in bytes of this kind."""
        tensor, form = operand.tensor, self.known.results[operand.tensor]
        shift, mask = _shift(form, dtype), NIBBLE if form.fits_a_nibble else -1
        source = plain_read(form.levels)
        # Nibbles get a stage that is no view, so that how they were packed stays out of sight.
        if shift or mask == NIBBLE or source is None or source.tensor.dtype is not dtype:
            form = form.shifted(shift)
            copy = Stage(Kind.MAP, Tensor(tensor.shape, dtype), (form.levels & mask,))
            form = replace(form, levels=scalar.load(copy.write) & mask)
            _, form = self.copies.setdefault(tensor, {}).setdefault(dtype, (copy, form))
        return form.at(dict(enumerate(operand.indices)))


def _shift(form: Dequantized, dtype: DType) -> int:
    """What brings the levels into a nibble if they fit one, and otherwise into `dtype`."""
    low, high = form.limits
    if form.fits_a_nibble:
        return 0 if low >= 0 and high <= NIBBLE else -low
    return form.shift_into(dtype)


def _longest_group(
    stage: Stage, position: int, forms: Sequence[Dequantized], unit: MatrixUnit
) -> int:
    """The longest run of an axis that divides it, and along which no factor changes."""
    extent = stage.extents[position].constant or 0
    factors = [x for form in forms for x in (form.zero, form.scale)]
    common = math.gcd(extent, *(each for form in forms for each in form.divisors_of(position)))
    runs = (n for n in range(min(common, unit.longest_group), 0, -1) if common % n == 0)
    if not extent or not (group := next(runs, 0)):
        return 0
    reduced, axes = _in_groups(stage, position, group)
    used = scalar.axes_used(scalar.walk(*(scalar.substitute(x, axes) for x in factors)))
    return 0 if stage.result.rank + len(reduced) - 1 in used else group


def _in_groups(
    stage: Stage, position: int, group: int
) -> tuple[tuple[Index, ...], dict[int, Index]]:
    """The reduced axes when one of them counts groups, and a new last one runs through a group."""
    count, rank = stage.extents[position] // group, stage.result.rank
    extents = [count if n == position else x for n, x in enumerate(stage.extents)]
    at = axis(position, count) * group + axis(len(extents), group)
    return (*extents[rank:], Index.of(group)), {position: at}


def _start(stage: Stage, a: Dequantized, b: Dequantized, made: list[Stage]) -> Scalar:
    """What turns a group's sum of `a * b` into that of `(a - a.zero) * (b - b.zero)`."""
    groups = Tensor(stage.extents[:-1], DType.I32)
    each = replace(stage, result=groups, reduced=stage.reduced[-1:])
    zeros = [form.zero.cast(DType.I32) for form in (a, b)]
    start = scalar.const(0, DType.I32)
    if zeros[1].op == "const" and not is_zero(zeros[1]):
        start = operand_sums(each, (zeros[0] - a.levels) * zeros[1], made)
    elif not is_zero(zeros[1]):
        start = operand_sums(each, zeros[0] - a.levels, made) * zeros[1]
    if not is_zero(zeros[0]):
        start -= zeros[0] * operand_sums(each, b.levels, made)
    return start
