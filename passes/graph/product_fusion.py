"""Which stages may share a kernel with a matrix product."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from npucc.dialects.graph import Graph
from npucc.dialects.index import product
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor
from npucc.passes.analysis.locality import points
from npucc.passes.analysis.roles import product_of
from npucc.passes.schedule.loops import loop_passes
from npucc.passes.schedule.search import choose
from npucc.passes.schedule.sketch import sketch_kernel

_EXPANSION = 2
_MANY_BLOCKS = 4  # of rows for each core, which then needs no columns to share out
_NARROW = 256  # the widest head, or the shallowest product, whose other operand a tile can repack


def refusal(members: Mapping[Stage, Sequence[int]], target: Target) -> str | None:
    """Why these stages, each with its shared axes, would slow a product among them.

    A product keeps every axis free to be tiled, so that it fuses with the pointwise work after it.
    One exception is narrow products around a reduction of whole rows: that is attention. The other
    is transforms around a product, whose operand and sums are too large to be worth storing.
    """
    products = {stage: found for stage in members if (found := product_of(stage, target))}
    for _, unit in products.values():
        if not (_reaches(unit.sums_in, target.core.scratchpad, target) or target.cache_of(unit)):
            return "a product's sums cannot reach the memory of the other stages"
    if any(stage.kind is Kind.SORT for stage in members):
        return "a sort would set the tiles of a product"
    later = itertools.dropwhile(lambda stage: stage not in products, members)
    reduces = any(stage.kind is Kind.REDUCE for stage in later)
    if max(members, key=lambda stage: (points(stage), stage in products)) not in products:
        return "the product would set the tiles of a larger stage"
    for stage, (roles, unit) in products.items():
        shared = set(members[stage])
        mixed = unit.panels and any(_mixes(each, stage.result) for each in members)
        if not shared.issuperset(roles.rows if mixed else [*roles.batch, *roles.rows]):
            return "a product could not be tiled by rows"
        sides = (product(roles.extents[n] for n in side) for side in (roles.columns, roles.depth))
        narrow = any(side.hint <= _NARROW for side in sides)
        whole_rows = reduces and narrow and roles.vector not in shared
        rows, columns = (
            product(roles.extents[n] for n in x).hint for x in (roles.rows, roles.columns)
        )
        if unit.panels and rows >= max(columns, _MANY_BLOCKS * unit.rows * target.core.count):
            whole_rows |= any(s.result is roles.left.tensor and _expands(s) for s in members)
        if not (whole_rows or shared.issuperset(roles.columns)):
            return "a product could not be tiled by columns"
    return None


def _mixes(stage: Stage, tensor: Tensor) -> bool:
    """Whether it is a map that makes each element from many of the tensor's, and so is smaller."""
    reads = sum(access.tensor is tensor for access in stage.reads)
    return stage.kind is Kind.MAP and reads > _EXPANSION


def _expands(stage: Stage) -> bool:
    """Whether it is a map whose result is far larger than the one tensor that it mixes."""
    read = sum(tensor.volume.hint for tensor in stage.operands)
    return len(stage.reads) > _EXPANSION and stage.result.volume.hint > _EXPANSION * read


def _reaches(source: str, destination: str, target: Target) -> bool:
    return source == destination or target.rate(source, destination) > 0


def fits(kernel: Graph, target: Target) -> bool:
    """Whether a finished kernel leaves a scratchpad that cannot spill ample room beside a product.

    That cannot be asked sooner: attention fits only once all of it is there to share a loop.
    """
    multiplies = any(stage.kind is Kind.CONTRACT for stage in kernel.stages)
    if target.scratchpad.spills or not multiplies or len(kernel.stages) == 1:
        return True
    half = target.set(scratchpad_bytes=target.scratchpad.capacity // 2)
    for each in loop_passes(half):
        kernel = each.transform(kernel)
    sketches = sketch_kernel(kernel, half)
    is_static = not any(each.keeps_a_dynamic_size for each in sketches)
    return is_static and choose(sketches, half).resident
