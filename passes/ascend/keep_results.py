"""The `keep-results` pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from npucc.dialects import scalar
from npucc.dialects.index import axes_of, within
from npucc.dialects.stage import Kind
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Space, Tensor, dense_strides
from npucc.dialects.tile import (
    Statement,
    TileKernel,
    TileOp,
    filling,
    ops_in,
    ops_with_paths,
    own_element,
    replace_ops,
    scratch,
)
from npucc.passes.ascend.bounds import loop_extents, own_extents, sweep
from npucc.passes.ascend.tile_ops import in_two_steps, is_on_cube
from npucc.passes.base import TilePass


@dataclass(frozen=True)
class KeepResults(TilePass):
    """Keep a tile of each output that the kernel reads back in the scratchpad, and store it once.

        reduce %mean[8 * d0 + d1] ...                 reduce %tile[d1] ...
        map %y[...] { ... %mean[8 * d0 + d1] }   ->   map %mean[8 * d0 + d1] { %tile[d1] }
                                                      map %y[...] { ... %tile[d1] }

    A reduce that resumes reads its result back too: it becomes a fresh reduce and a map.
    """

    target: Target

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        body = tuple(replace_ops(kernel.body, _without_resume))
        cubes = {t for op in kernel.ops if is_on_cube(op) for t in (op.result, *op.operands)}
        read = {
            tensor for op in ops_in(body) for tensor in op.operands if _is_back(op, tensor, body)
        }
        writers = {op.result: (op, path) for op, path in ops_with_paths(body)}
        # Beside a cube, the scheduler has left room for little more than a strip.
        room = self.target.scratchpad.capacity // (64 if cubes else 4)
        for tensor, (op, path) in writers.items():
            loops = loop_extents(path, len(kernel.grid))
            if tensor.space is not Space.GLOBAL or tensor not in read - cubes or loops is None:
                continue
            swept = [sweep(index, loops | own_extents(op)) for index in op.at]
            origin = [each[0] for each in swept if each]
            tile = scratch([each[1] + 1 for each in swept if each], tensor.dtype)
            if (size := tile.volume.hint * tensor.dtype.compute.bytes) <= room:
                room -= size
                tile = replace(tile, strides=dense_strides(tile.shape, tensor.order))
                body = _kept(body, Access(tensor, tuple(origin)), tile, len(kernel.grid))
        return body


def _is_back(reader: TileOp, tensor: Tensor, body: tuple[Statement, ...]) -> bool:
    """Whether `reader` sees what the kernel wrote, and not what a tied buffer held before."""
    earlier = itertools.takewhile(lambda op: op is not reader, ops_in(body))
    return not tensor.tied or any(op.result is tensor for op in earlier)


def _without_resume(op: TileOp) -> Iterable[TileOp]:
    if not op.resume or op.kind in (Kind.SCATTER, Kind.SORT) or is_on_cube(op):
        return [op]
    return in_two_steps(op, op.term, partial(op.combiner.combine, scalar.load(op.write)))


def _kept(
    body: tuple[Statement, ...], corner: Access, tile: Tensor, depth: int
) -> tuple[Statement, ...]:
    """`body` with `tile` standing for the part of a tensor that starts at `corner`."""
    tensor = corner.tensor

    def moved(access: Access) -> Access:
        if access.tensor is not tensor:
            return access
        indices = tuple(index - start for index, start in zip(access.indices, corner.indices))
        return replace(access, tensor=tile, indices=indices)

    def redirected(op: TileOp) -> list[TileOp]:
        write = moved(op.write)
        op = op.map_accesses(moved) if _is_back(op, tensor, body) else op
        return [replace(op, result=write.tensor, at=write.indices)]

    at = tuple(start + own for start, own in zip(corner.indices, axes_of(tile.shape, depth)))
    where = [c for index, extent in zip(at, tensor.shape) for c in within(index, extent)]
    store = replace(filling(tile, own_element(tile, depth), depth, where), result=tensor, at=at)
    end = max(
        n for n, step in enumerate(body, 1) if any(op.result is tensor for op in ops_in([step]))
    )
    steps = tuple(replace_ops(body, redirected))
    return (*steps[:end], store, *steps[end:])
