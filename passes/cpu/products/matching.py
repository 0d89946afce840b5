"""Finds the tile ops that one microkernel computes: a packed contraction and the map after it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import Index, axes_of
from npucc.dialects.scalar import is_plain
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Space, dense_strides
from npucc.dialects.tile import Loop, TileKernel, TileOp
from npucc.passes.analysis.roles import Roles, packed_width, product_of, roles_of
from npucc.passes.cpu.products.instructions import feature_for
from npucc.passes.cpu.products.matrix_vector import MatrixVector, matrix_vector_of

_MOST_NODES = 80  # an epilogue is repeated for every accumulator


@dataclass(frozen=True)
class PackedProduct:
    op: TileOp
    roles: Roles
    unit: MatrixUnit
    width: int
    packing: TileOp | None
    """The op that has just filled the right operand."""
    packs: bool
    """Whether the microkernel does that op itself."""
    epilogue: TileOp | None
    """The map that takes the sums straight from the registers."""
    keeps_sums: bool
    """Whether anything but the epilogue needs the finished sums."""


def with_products(
    steps: Sequence[TileOp | Loop], kernel: TileKernel, target: Target
) -> Iterator[TileOp | Loop | PackedProduct | MatrixVector]:
    """`steps`, with a `PackedProduct` in place of the ops that it computes."""
    epilogue = None
    for previous, step, following in zip([None, *steps], steps, [*steps[1:], None]):
        if step is epilogue:
            continue
        found = product_of(step, target) if isinstance(step, TileOp) else None
        if isinstance(step, Loop) or found is None or not (width := packed_width(*found)):
            if not _packs_groups(step, following, target):
                yield step if isinstance(step, Loop) else matrix_vector_of(step, target) or step
            continue
        roles, unit = found
        epilogue = (
            following if isinstance(following, TileOp) and is_epilogue(following, step) else None
        )
        earlier = (op for op in steps if isinstance(op, TileOp) and op.kind is Kind.MAP)
        packing = next((op for op in earlier if op.result is roles.right.tensor), None)
        others = any(step.result in op.operands for op in kernel.ops if op is not epilogue)
        keeps = others or step.result.space is Space.GLOBAL
        packs = _packs_groups(previous, step, target)
        yield PackedProduct(step, roles, unit, width, packing, packs, epilogue, keeps)


def features_used(kernel: TileKernel, target: Target) -> tuple[str, ...]:
    """What the kernel's products need beyond the target's own features."""
    units = [found[1] for op in kernel.ops if (found := product_of(op, target))]
    units += [sums.unit for op in kernel.ops if (sums := matrix_vector_of(op, target))]
    needed = (feature_for(unit, target) for unit in units)
    return tuple(sorted({feature for feature in needed if feature} - {*target.features}))


def _packs_groups(op: TileOp | Loop | None, then: TileOp | Loop | None, target: Target) -> bool:
    """Whether `op` only copies the next op's right operand into whole panels of groups."""
    if not isinstance(op, TileOp) or not isinstance(then, TileOp) or op.kind is not Kind.MAP:
        return False
    if (found := product_of(then, target)) is None or found[1].k == 1 or not packed_width(*found):
        return False
    panels, value = found[0].right.tensor, op.values[0]
    is_copy = is_plain(value) and value.detail.tensor.dtype is panels.dtype
    is_whole = op.result is panels and op.at == axes_of(panels.shape, op.depth)
    is_dense = panels.space is Space.SCRATCH and panels.layout == dense_strides(panels.shape)
    return is_copy and is_whole and is_dense


def is_epilogue(op: TileOp, product: TileOp) -> bool:
    """Whether `op` maps each of the product's sums by itself, a whole vector at a time."""
    roles = roles_of(product)
    if roles is None or op.kind is not Kind.MAP or op.parallel != product.parallel:
        return False
    if op.result in op.operands or not roles.is_rectangular(product.where):
        return False
    sums = {access for access in op.reads if access.tensor is product.result}
    bounds = {c for c in product.where if c.axes.isdisjoint(roles.depth)}
    steps = (access.address.stride(roles.vector) for access in op.reads)
    return (
        sums == {product.write}
        and bounds == {*op.where} - {*outer_conditions(op)}
        and all(step in (0, 1) for step in steps)
        and not any(access.lookups for access in op.reads)
        and op.write.address.stride(roles.vector) == 1
        and len(op.nodes) <= _MOST_NODES
    )


def outer_conditions(op: TileOp) -> list[Index]:
    """The conditions that decide whether the op runs at all."""
    return [c for c in op.where if all(position < op.depth for position in c.axes)]
