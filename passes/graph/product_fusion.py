"""Which stages may share a kernel with a matrix product."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from npucc.dialects.graph import Graph
from npucc.dialects.index import product
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.passes.analysis.locality import points
from npucc.passes.analysis.roles import product_of
from npucc.passes.schedule.loops import loop_passes
from npucc.passes.schedule.search import choose
from npucc.passes.schedule.sketch import sketch_kernel

_NARROW = 256  # the widest head, or the shallowest product, whose other operand a tile can repack


def refusal(members: Mapping[Stage, Sequence[int]], target: Target) -> str | None:
    """Why these stages, each with its shared axes, would slow a product among them.

    A product keeps every axis free to be tiled, so that it fuses with the pointwise work after it.
    The exception is narrow products around a reduction of whole rows: that is attention.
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
    for stage, (roles, _) in products.items():
        shared = set(members[stage])
        if not shared.issuperset([*roles.batch, *roles.rows]):
            return "a product could not be tiled by rows"
        sides = (product(roles.extents[n] for n in side) for side in (roles.columns, roles.depth))
        narrow = any(side.hint <= _NARROW for side in sides)
        whole_rows = reduces and narrow and roles.vector not in shared
        if not (whole_rows or shared.issuperset(roles.columns)):
            return "a product could not be tiled by columns"
    return None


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
