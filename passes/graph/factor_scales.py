"""The `factor-scales` pass."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import axes_of, axis, conditions, product, within
from npucc.dialects.scalar import Scalar, plain_read
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.analysis.quantization import BYTES, Dequantizations, Dequantized, is_zero
from npucc.passes.analysis.roles import plain_operands, unit_of
from npucc.passes.base import GraphPass
from npucc.passes.graph.operand_sums import operand_sums
from npucc.passes.graph.simplify import Simplify
from npucc.passes.graph.store_operands import stored


@dataclass(frozen=True)
class FactorScales(GraphPass):
    """Multiplies the integers of two dequantized operands, and scales the sums instead.

        %x = map<8x64> { (%a[d0, d1] - 3) * 0.1 }     %s = contract<8x4xi32> over 64 { %a, %b }
        %w = map<64x4> { %b[d0, d1] * %t[d1] }   ->   %c = reduce<4> sum over 64 { %b[d1, d0] }
        %y = contract<8x4> over 64 { %x, %w }         %y = map<8x4> {
                                                        (%s[d0, d1] - 3 * %c[d1]) * (0.1 * %t[d1]) }

    No scale or zero may vary along the depth. An image is padded with its zero point, bytes move to
    the signs that the target's fastest unit takes, and a depth that could overflow is cut up.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        known = Dequantizations(graph)
        stages = [new for stage in graph.stages for new in self._factored(stage, known) or [stage]]
        if len(stages) == len(graph.stages):
            return graph
        return Simplify().transform(graph.with_stages(stages))

    def _factored(self, stage: Stage, known: Dequantizations) -> list[Stage] | None:
        if stage.kind is not Kind.CONTRACT:
            return None
        values = stage.values
        if stage.result.dtype is DType.I32 and plain_operands(stage):
            if unit_of(stage, self.target):
                return None
            values = tuple(value.cast(DType.F32) for value in values)  # only their signs must move
        forms = [_with_small_zero(form, known) for form in map(known.of, values) if form]
        if len(forms) < 2 or any(n >= stage.result.rank for x in forms for n in x.factor_axes):
            return None
        if (dtypes := self._fastest(forms)) is None:
            return None
        deepest = int(DType.I32.highest) // max(
            1, _reach(forms[0], known) * _reach(forms[1], known)
        )
        if not (deepest - product(stage.reduced)).nonnegative:
            chunked = _in_chunks(stage, deepest)
            first = chunked and self._factored(chunked[0], known)
            return first and chunked and [*first, chunked[1]]
        made: list[Stage] = []
        for side, dtype in enumerate(dtypes):
            if (form := _in_bytes(stage, side, forms[side], dtype, known, made)) is None:
                return None
            forms[side], stage = _padded(stage, form, known, made)
        return [*made, *_integer_product(stage, *forms)]

    def _fastest(self, forms: Sequence[Dequantized]) -> tuple[DType, ...] | None:
        """The operands' kinds of byte. Of equals, those that keep the second, a weight, signed."""
        costs = {
            pair: (unit.cycles_per_product, pair[1].is_unsigned, pair[0] is not forms[0].dtype)
            for pair in itertools.product(BYTES, repeat=2)
            if (unit := self.target.unit(pair, DType.I32))
        }
        return min(costs, key=costs.__getitem__, default=None)


def _with_small_zero(form: Dequantized, known: Dequantizations) -> Dequantized:
    if known.has_small_zero(form):
        return replace(form, zero=form.zero.cast(DType.I32))
    offset = form.offset - form.zero.cast(DType.F32) * form.scale
    return replace(form, zero=scalar.const(0, DType.I32), offset=offset)


def _reach(form: Dequantized, known: Dequantizations) -> int:
    """How far a level can be from the zero."""
    low, high = known.limits(form.zero)
    return max(form.limits[1] - low, high - form.limits[0])


def _in_chunks(stage: Stage, deepest: int) -> tuple[Stage, Stage] | None:
    """A product for each part of the depth, and their sum."""
    rank, reduced = stage.result.rank, list(stage.reduced)
    cut = max(range(len(reduced)), key=lambda n: (reduced[n].constant is None, reduced[n].hint))
    others = product((*reduced[:cut], *reduced[cut + 1 :])).limit
    if not others or others > deepest:
        return None
    length, extent = 1 << (deepest // others).bit_length() - 1, reduced[cut]
    count = extent.ceil_div(length)
    reduced[cut] = product([length])
    parts = Tensor((count, *stage.result.shape), stage.result.dtype)
    chunk, *axes = axes_of((*parts.shape, *reduced))
    axes[rank + cut] += chunk * length
    inner = stage.substitute(dict(enumerate(axes)))
    where = conditions((*inner.where, extent - 1 - axes[rank + cut]))
    part = scalar.read(parts, (axis(rank, count), *stage.write.indices))
    return (
        replace(inner, result=parts, reduced=tuple(reduced), where=where),
        Stage(Kind.REDUCE, stage.result, (part,), (count,), origins=stage.origins),
    )


def _in_bytes(
    stage: Stage,
    side: int,
    form: Dequantized,
    dtype: DType,
    known: Dequantizations,
    made: list[Stage],
) -> Dequantized | None:
    """`form`, with levels that are a plain read of this dtype."""
    if (access := plain_read(form.levels)) is not None:
        if access.tensor.dtype is dtype:
            return form
        levels = scalar.read(access.tensor, axes_of(access.tensor.shape)).cast(DType.I32)
    elif (access := plain_read(stage.values[side])) is not None:
        levels = known.results[access.tensor].levels
    else:
        return None
    shift, copy = form.shift_into(dtype), Tensor(access.tensor.shape, dtype)
    made.append(Stage(Kind.MAP, copy, (levels + shift,), origins=stage.origins))
    return replace(form.shifted(shift), levels=scalar.read(copy, access.indices))


def _padded(
    stage: Stage, form: Dequantized, known: Dequantizations, made: list[Stage]
) -> tuple[Dequantized, Stage]:
    """With a border of its zero point in place of conditions, every window needs one correction."""
    access: Access = form.levels.detail
    tensor, (low, high) = access.tensor, known.limits(form.zero)
    if is_zero(form.zero) or not is_zero(form.offset):
        return form, stage
    if low < tensor.dtype.lowest or high > tensor.dtype.highest:
        return form, stage
    shape, indices, edges = list(tensor.shape), list(access.indices), set()
    for dim, index in enumerate(access.indices):
        ends = {*within(index, shape[dim])} & {*stage.where}
        if ends and index.lower is not None and index.upper is not None:
            shape[dim], indices[dim] = index.upper - index.lower + 1, index - index.lower
            edges |= ends
    axes = axes_of(shape)
    own = {index.as_axis: at for index, at in zip(indices, axes) if index.as_axis is not None}
    if not edges or edges != {*stage.where} or sum(map(_overhangs, stage.reads)) > 1:
        return form, stage
    if not scalar.axes_used(scalar.walk(form.zero)) <= own.keys():
        return form, stage
    source = [at + old - new for at, old, new in zip(axes, access.indices, indices)]
    inside = [each for pair in zip(source, tensor.shape) for each in within(*pair)]
    value = scalar.guarded(inside, scalar.read(tensor, source), scalar.substitute(form.zero, own))
    padded = Tensor(tuple(shape), tensor.dtype)
    made.append(Stage(Kind.MAP, padded, (value,), origins=stage.origins))
    return replace(form, levels=scalar.read(padded, indices)), replace(stage, where=())


def _overhangs(access: Access) -> bool:
    return any(map(within, access.indices, access.tensor.shape))


def _integer_product(stage: Stage, a: Dequantized, b: Dequantized) -> list[Stage]:
    """Sums that nothing reads, because a zero or an offset is absent, are dropped later."""
    sums = replace(stage.result, dtype=DType.I32, name=None)
    made = [replace(stage, result=sums, values=(a.levels, b.levels))]
    one = scalar.const(1, DType.I32)
    of_a, of_b, count = (operand_sums(stage, x, made) for x in (a.levels, b.levels, one))

    def is_whole(value: Scalar) -> bool:
        axes = scalar.axes_used(scalar.walk(value))
        return product(stage.extents[n] for n in axes) == sums.volume

    def times(factor: Scalar, value: Scalar) -> Scalar:
        """The product, in a stage of its own if that is smaller than the result."""
        if is_zero(factor):
            return factor
        if is_whole(both := factor * value):
            return both
        small, read = stored(stage, both, both.dtype, sorted(scalar.axes_used(scalar.walk(both))))
        made.append(small)
        return read

    # Integers wrap, so only the whole must fit.
    from_a, from_b = of_a - times(a.zero, count), of_b - times(b.zero, count)
    exact = scalar.load(made[0].write) - times(a.zero, of_b) - times(b.zero, from_a)
    if stage.result.dtype.is_integer:
        return [*made, Stage(Kind.MAP, stage.result, (exact,), origins=stage.origins)]
    if is_whole(a.scale * b.scale):  # two broadcasts cost less than an outer product
        value = exact.cast(DType.F32) * b.scale * a.scale
    else:
        value = exact.cast(DType.F32) * times(a.scale, b.scale)
    of_x = from_a.cast(DType.F32) * a.scale
    of_y = from_b.cast(DType.F32) * b.scale + count.cast(DType.F32) * b.offset
    for offset, total in ((b.offset, of_x), (a.offset, of_y)):
        value = value if is_zero(offset) else value + times(offset, total)
    return [*made, Stage(Kind.MAP, stage.result, (value,), origins=stage.origins)]
