"""Finds the tile ops that one microkernel computes: a packed contraction and the map after it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import Index
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Space
from npucc.dialects.tile import Loop, TileKernel, TileOp
from npucc.passes.analysis.roles import Roles, packed_width, product_of, roles_of

_MOST_NODES = 80  # an epilogue is repeated for every accumulator


@dataclass(frozen=True)
class Product:
    op: TileOp
    roles: Roles
    unit: MatrixUnit
    width: int
    packing: TileOp | None
    """The op that has just filled the streamed operand."""
    epilogue: TileOp | None
    """The map that takes the sums straight from the registers."""
    keeps_sums: bool
    """Whether anything but the epilogue needs the finished sums."""


def with_products(
    steps: Sequence[TileOp | Loop], kernel: TileKernel, target: Target
) -> Iterator[TileOp | Loop | Product]:
    """`steps`, with a `Product` in place of the ops that it computes."""
    epilogue = None
    for step, following in zip(steps, [*steps[1:], None]):
        if step is epilogue:
            continue
        found = product_of(step, target) if isinstance(step, TileOp) else None
        if isinstance(step, Loop) or found is None or not (width := packed_width(*found)):
            yield step
            continue
        roles, unit = found
        epilogue = (
            following if isinstance(following, TileOp) and is_epilogue(following, step) else None
        )
        earlier = (op for op in steps if isinstance(op, TileOp) and op.kind is Kind.MAP)
        packing = next((op for op in earlier if op.result is roles.right.tensor), None)
        others = any(step.result in op.operands for op in kernel.ops if op is not epilogue)
        keeps = others or step.result.space is Space.GLOBAL
        yield Product(step, roles, unit, width, packing, epilogue, keeps)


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
