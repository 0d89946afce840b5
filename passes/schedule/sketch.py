"""A stage, reduced to the numbers that its footprint and its cost depend on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from npucc.dialects.graph import Graph
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import Index
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.analysis.bands import Side
from npucc.passes.analysis.cost import point_cost
from npucc.passes.analysis.finishes import Finish, finish_of
from npucc.passes.analysis.locality import Walk, hints, points, walk_of
from npucc.passes.analysis.roles import Roles, packed_width, product_of, slowest_first
from npucc.passes.analysis.softmax import data_bounds, live_turns

_DYNAMIC = 128  # a product's dynamic axis is scheduled for at least this: examples are often tiny

Sketches = tuple["Sketch", ...]


@dataclass(frozen=True)
class Use:
    """One way in which a stage walks a tensor."""

    tensor: int
    walk: Walk
    element_bytes: int
    total_bytes: int
    local: bool


@dataclass(frozen=True)
class ProductSketch:
    """The axes of `Roles`, on the unit that computes them."""

    unit: MatrixUnit
    batch: tuple[int, ...]
    rows: Side
    columns: Side
    depth: tuple[int, ...]
    width: int
    """The columns in one of the unit's blocks."""
    right: Use
    ready: bool
    """Whether the unit can take the right operand as it lies."""
    turned: bool
    """Whether the two operands hold the axes of the depth in different orders."""
    operand_bytes: int
    """Of both whole operands."""
    biased: bool
    """Whether its sums start from a bias."""
    peers: int
    """How many products of the kernel have its extents, itself included."""


@dataclass(frozen=True)
class Sketch:
    extents: tuple[int, ...]
    dynamic: frozenset[int]
    shared: tuple[int, ...]
    instructions: float
    """For each point."""
    uses: tuple[Use, ...]
    """The last is the result. A product has no other."""
    scattered: tuple[int, ...] = ()
    """A scatter's `along`, then its first reduced axis: no point walks both."""
    loop: tuple[int, ...] = ()
    where: tuple[Index, ...] = ()
    """The conditions under which it takes part in a turn of its loop."""
    product: ProductSketch | None = None
    absorbed: bool = False
    """Whether the product before it does its work."""
    bounded: bool = False
    """Whether data says which turns of its loop it takes."""

    @property
    def keeps_a_dynamic_size(self) -> bool:
        """Whether its result stays on the core, with a side that no tile or loop makes static."""
        result, cut = self.uses[-1], {*self.shared, *self.loop[:1]}
        return result.local and not self.dynamic.intersection(result.walk.axes) <= cut

    def tile(self, sizes: Sequence[int]) -> list[int]:
        """Its extents on a tile of the shared axes, in one turn of its loop. Zero is whole."""
        extents = list(self.extents)
        for position, size in zip(self.shared, sizes, strict=True):
            extents[position] = size or extents[position]
        if self.loop:
            extents[self.loop[0]] = self.loop[1]
        return extents

    def points(self, tile: Sequence[int]) -> int:
        if not self.scattered:
            return math.prod(tile)
        *along, rank = self.scattered
        return max(math.prod(tile[:rank]), math.prod(tile) // math.prod(tile[n] for n in along))


def sketch(
    members: Mapping[Stage, Sequence[int]], local: Collection[Tensor], target: Target
) -> Sketches:
    """`members` gives each stage's shared axes; `local` tensors never leave the core."""
    numbers: dict[Tensor, int] = {}
    products = {stage: found for stage in members if (found := product_of(stage, target))}
    producers = {stage.result: stage for stage in members}
    finishes = dict(_finishes(products, members, local))

    def use(access: Access) -> Use:
        tensor = access.tensor
        number, nbytes = numbers.setdefault(tensor, len(numbers)), tensor.dtype.bytes
        walk = walk_of(access.address)
        return Use(number, walk, nbytes, tensor.volume.hint * nbytes, tensor in local)

    def product(stage: Stage, roles: Roles, unit: MatrixUnit) -> ProductSketch:
        extents = list(map(_typical, stage.extents))
        return ProductSketch(
            unit,
            tuple(roles.batch),
            Side.rows(roles, unit, extents),
            Side.columns(roles, unit, extents),
            tuple(roles.depth),
            width=unit.width(roles.extents[roles.vector].constant),
            right=use(roles.right),
            ready=not unit.panels or packed_width(roles, unit) is not None,
            turned=slowest_first(roles.depth, roles.left) != roles.depth,
            operand_bytes=sum(t.typical_bytes for t in stage.operands),
            biased=stage in finishes and finishes[stage][1].bias is not None,
            peers=sum(each.extents == stage.extents for each in products),
        )

    def one(stage: Stage, shared: Sequence[int]) -> Sketch:
        reads = () if stage in products else stage.reads
        uses = (
            *dict.fromkeys(map(use, reads)),
            use((finishes[stage][0] if stage in finishes else stage).write),
        )
        extents = list(map(_typical, stage.extents)) if products else hints(stage.extents)
        scatters = stage.kind is Kind.SCATTER
        busy = min(1, points(stage) / max(1, stage.result.volume.hint)) if scatters else 1
        return Sketch(
            tuple(extents),
            frozenset(n for n, extent in enumerate(stage.extents) if extent.constant is None),
            tuple(shared),
            point_cost(stage, target.native_math) * busy,
            uses,
            (*stage.along, stage.result.rank) if scatters else (),
            stage.loop,
            (*stage.where, *live_turns(stage, producers))
            if stage.loop and stage.loop[0] >= stage.result.rank
            else (),
            product(stage, *products[stage]) if stage in products else None,
            any(stage is last for last, _ in finishes.values()),
            bool(stage.loop and data_bounds(stage, producers)),
        )

    return tuple(one(*member) for member in members.items())


def _finishes(
    products: Mapping[Stage, tuple[Roles, MatrixUnit]],
    stages: Mapping[Stage, Sequence[int]],
    local: Collection[Tensor],
) -> Iterator[tuple[Stage, tuple[Stage, Finish]]]:
    """Each product whose unit does the work of the one map that reads it."""
    for stage, following in itertools.pairwise(stages):
        if stage in products and stage.result in local and following.extents == stage.result.shape:
            alone = sum(stage.result in each.operands for each in stages) == 1
            # Each would cut a dynamic side of its own, and so they would keep all the sums.
            own = (x for dim, x in enumerate(stage.result.shape) if dim not in stages[stage])
            alone = alone and all(extent.constant is not None for extent in own)
            if alone and (finish := finish_of(following, stage.write, *products[stage])):
                yield stage, (following, finish)


def sketch_kernel(kernel: Graph, target: Target) -> Sketches:
    members = dict.fromkeys(kernel.stages, range(kernel.shared or 0))
    return sketch(members, kernel.producers.keys() - kernel.outputs, target)


def _typical(extent: Index) -> int:
    return max(1, extent.hint, min(_DYNAMIC, _DYNAMIC if extent.limit is None else extent.limit))
