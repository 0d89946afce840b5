"""Quantized weights for a matrix unit that takes only plain matrices from memory.

The vector cores dequantize the columns of one tile in the product's own kernel, so no whole float
copy exists. Levels that fit a nibble are stored two to a byte.
"""

from __future__ import annotations

import math
from dataclasses import replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO, Index, axes_of, axis, unflatten
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Shape, Tensor, dense_strides
from npucc.passes.analysis.constants import dequantizes
from npucc.passes.analysis.quantization import Dequantized
from npucc.passes.analysis.roles import product_of, with_operand
from npucc.passes.analysis.unpacking import NIBBLE


def with_unpacking(stage: Stage, operand: Access, form: Dequantized, repacks: bool) -> list[Stage]:
    """The stages that take a product's place. `form` is `operand`'s, on the product's axes.

    With `repacks`, the levels get a copy in the order in which they are unpacked.
    """
    rank, others = stage.result.rank, [each for each in stage.reads if each != operand]
    columns = sorted(operand.axes - {rank})
    if stage.where or len(stage.reduced) != 1 or len(others) != 1 or rank not in operand.axes:
        return []
    if not columns or not others[0].axes.isdisjoint(columns):
        return []
    shape = tuple(stage.extents[position] for position in (*columns, rank))
    if not all(extent.constant for extent in shape):
        return []
    form, made = form.at(dict(zip((*columns, rank), axes_of(shape)))), list[Stage]()
    depth, group = shape[-1].hint, _group(form, shape)
    halves = 2 if repacks and form.fits_a_nibble and depth % 2 == 0 else 1
    group = math.gcd(group, depth // halves)
    steps = tuple(map(Index.of, (halves, depth // halves // group, group)))
    *outer, half, number, within = axes_of((*shape[:-1], *steps))
    place = number * group + within

    def add(own: Shape, dtype: DType, value: Scalar, pinned: int = 0) -> Tensor:
        along = tuple(n for n in range(len(own) - pinned, len(own)) if own[n] != 1)
        result = Tensor(own, dtype, dense_strides(own))
        made.append(Stage(Kind.MAP, result, (value,), along=along, origins=stage.origins))
        return result

    if halves == 2:
        low, high = form.limits
        form = form.shifted(0 if low >= -8 and high <= 7 else -8 - low)
        pairs = add((*shape[:-1], shape[-1] // 2), DType.U8, _paired(form.levels, shape))
        # A shift by a tensor is no vector instruction, so a product takes each nibble to the top.
        top = scalar.index_value(16 - 15 * half, DType.I32) << 24
        levels = scalar.read(pairs, (*outer, place)) * top >> 28
    elif repacks:
        levels = scalar.read(add(shape, form.dtype, form.levels), (*outer, place))
    form = form.at({len(outer): half * (depth // 2) + place})
    form = replace(form, levels=levels) if repacks else form
    grouped = add((*shape[:-1], *steps), DType.F32, form.value, pinned=3)
    *own, last = axes_of(shape)
    flat = scalar.read(grouped, (*own, *unflatten(last, steps)))
    rows = add(shape, operand.tensor.dtype, flat, pinned=1)
    indices = tuple(stage.axes[position] for position in (*columns, rank))
    return [*made, with_operand(stage, operand, Access(rows, indices))]


def _group(form: Dequantized, shape: Shape) -> int:
    """The length of the runs of the depth along which no factor changes, if there are such."""
    position, depth = len(shape) - 1, shape[-1].hint
    group = math.gcd(depth, *form.divisors_of(position))
    at = axis(position, depth // group) * group + axis(position + 1, group)
    return depth if position + 1 in form.at({position: at}).factor_axes else group


def _paired(levels: Scalar, shape: Shape) -> Scalar:
    """The first half of the depth in the low nibbles, and the second in the high ones."""
    position, length = len(shape) - 1, shape[-1] // 2
    places = (axis(position, length) + start for start in (ZERO, length))
    low, high = (scalar.substitute(levels, {position: at}) & NIBBLE for at in places)
    return low | high << 4


def unpacking_kernels(graph: Graph, target: Target) -> dict[Stage, tuple[Stage, ...]]:
    """For each of those stages that a call runs, all that make one kernel with it."""
    found: dict[Stage, tuple[Stage, ...]] = {}
    for grouped in filter(dequantizes, graph.stages):
        chain = [grouped]
        while len(chain) < 3 and len(readers := graph.consumers[chain[-1].result]) == 1:
            chain += readers
        if len(chain) == 3 and (product := product_of(chain[-1], target)):
            roles, unit = product
            if unit.takes_matrices and roles.right.tensor is chain[1].result:
                found |= dict.fromkeys(chain, tuple(chain))
    return found
