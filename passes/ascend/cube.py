"""Lowers a batch of matrix products for the cube cores.

Each core holds one tile of the result in L0C while it streams slabs of both operands through L1.
From there the instruction itself feeds L0A and L0B, as much of the depth at a time as they hold.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from npucc.dialects.ascend.chip import CAPACITY, FRACTAL, VECTOR_CORES_PER_CUBE, Space
from npucc.dialects.ascend.ops import may_overrun_l0b
from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO, Index, axes_of, axis
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access
from npucc.passes.ascend.builder import Buffer, Builder, Number
from npucc.passes.ascend.matrices import Roles, fastest_first

_SIDES = (16, 32, 64, 128, 256)
_DEEPEST = 512


@dataclass(frozen=True)
class _Side:
    """One of the three dims of a product on one tile: its fastest axis, and the part of it."""

    position: int
    start: Index
    size: int
    count: Number


def is_matrix_product(kernel: Graph) -> bool:
    return kernel.stages[0].kind is Kind.CONTRACT


def _roles(kernel: Graph) -> Roles:
    (stage,) = kernel.stages
    roles = Roles.of(stage, [access.axes for access in (value.detail for value in stage.values)])
    assert roles is not None, "prepare-contracts leaves only matrix products"
    return roles


def _batch(roles: Roles) -> list[int]:
    return [p for p in range(roles.stage.result.rank) if p not in (*roles.rows, *roles.columns)]


def tile_sizes(kernel: Graph, target: Target) -> tuple[int, int, int]:
    """Rows, columns and depth. Loading bounds the cube, so the slowest core should load least."""
    roles, cores = _roles(kernel), target.cores // VECTOR_CORES_PER_CUBE
    m, n, k, batch = map(roles.extent, (roles.rows, roles.columns, roles.depth, _batch(roles)))

    def loaded(tile: Sequence[int]) -> tuple[int, int]:
        tiles = batch.hint * math.ceil(m.hint / tile[0]) * math.ceil(n.hint / tile[1])
        return math.ceil(tiles / cores) * sum(tile), tiles

    fitting = [
        tile
        for tile in itertools.product(_SIDES, _SIDES)
        if 4 * math.prod(tile) <= CAPACITY[Space.ACCUMULATOR]
    ]
    rows, columns = min(fitting, key=loaded)
    # Two copies of two operands share L1.
    room = CAPACITY[Space.L1] // 4 // max(rows, columns) // kernel.inputs[0].dtype.bytes
    whole = math.ceil((k.limit or _DEEPEST) / FRACTAL) * FRACTAL
    return rows, columns, min(room, whole, _DEEPEST)


def lower_cube_kernel(builder: Builder, kernel: Graph, target: Target) -> None:
    roles = _roles(kernel)
    stage, batch = roles.stage, _batch(roles)
    buffers = {tensor: builder.argument(tensor) for tensor in (*kernel.inputs, *kernel.outputs)}
    left, right = (stage.values[n].detail for n in (roles.left, 1 - roles.left))
    runs = roles.rows, roles.columns, fastest_first(left.address, roles.depth)
    sizes = tile_sizes(kernel, target)
    *tiles, slabs = (roles.extent(run).ceil_div(size) for run, size in zip(runs, sizes))
    grid = (*(stage.extents[position] for position in batch), *tiles)
    point = dict(zip(batch, axes_of(grid)))

    def side(n: int, number: Index) -> _Side:
        start = number * sizes[n]
        count = builder.arith("minsi", builder.index(roles.extent(runs[n]) - start), sizes[n])
        return _Side(runs[n][0], start, sizes[n], count)

    def block(access: Access, rows: _Side, columns: _Side) -> ir.Value:
        address, sides = access.address, (rows, columns)
        steps = [address.stride(each.position) or ZERO for each in sides]
        origin = address.substitute(dict.fromkeys(address.axes, ZERO) | point)
        offset = origin + rows.start * steps[0] + columns.start * steps[1]
        strides, counts = [builder.index(step) for step in steps], [rows.count, columns.count]
        return builder.view(buffers[access.tensor], counts, strides, builder.index(offset))

    def loaded(access: Access, rows: _Side, columns: _Side) -> tuple[Buffer, bool]:
        if transposed := access.address.stride(columns.position) != 1:
            rows, columns = columns, rows
        element = buffers[access.tensor].element
        matrix = builder.alloc(element, rows.size, columns.size, space=Space.L1)
        builder.emit("ascend.load_matrix", block(access, rows, columns), matrix.memref)
        return matrix, transposed

    with builder.grid(grid, target.cores // VECTOR_CORES_PER_CUBE) as cores:
        m, n = (side(each, number) for each, number in enumerate(axes_of(grid)[-2:]))
        total = builder.alloc("f32", m.size, n.size, space=Space.ACCUMULATOR)
        with builder.loop(0, builder.index(slabs)) as builder.axes[len(grid)]:
            k = side(2, axis(len(grid), slabs))
            (a, flip_a), (b, flip_b) = loaded(left, m, k), loaded(right, k, n)
            first = builder.at_most(builder.axes[len(grid)], 0)
            width = n.size if flip_b and may_overrun_l0b(b.memref, n.count) else n.count
            operands = a.memref, b.memref, first, m.count, k.count, width, total.memref
            flips = ir.ArrayAttr.get([ir.BoolAttr.get(flip) for flip in (flip_a, flip_b)])
            builder.emit("ascend.matmul", *operands, transposed=flips)
        with builder.when([builder.index(slabs - 1)]):
            corner = builder.corner(total, m.count, n.count)
            builder.emit("ascend.fixpipe", corner, block(stage.write, m, n))
    builder.finish("cube", cores)
