"""Moves what passes between the cube and the vector cores into global memory, their only link."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import Index, axes_of, conditions
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Access, Space, Tensor, dense_strides
from npucc.dialects.tile import (
    EnclosingLoops,
    Statement,
    TileKernel,
    TileOp,
    ops_with_paths,
    replace_ops,
)
from npucc.passes.ascend.bounds import loop_extents, own_extents
from npucc.passes.ascend.boxes import Box, box_of, load_of, points
from npucc.passes.ascend.tile_ops import is_on_cube, ragged_edges
from npucc.passes.schedule.blocks import round_up

_WORTH_TWO_PARTS = 32 << 10  # bytes, which take fixpipe about as long as two flags
_COLUMNS = 32  # whole fractals, and whole sectors of float32


def with_workspaces(kernel: TileKernel) -> TileKernel:
    cube = [op for op in kernel.ops if is_on_cube(op)]
    vector = [op for op in kernel.ops if not is_on_cube(op)]
    crossing = (t for op in cube for t in (*op.operands, op.result) if t.space is Space.SCRATCH)
    far = {t: replace(t, space=Space.GLOBAL, dtype=_narrowest(t, kernel)) for t in crossing}
    # What vector ops both write and read stays near them too.
    kept = far.keys() & {op.result for op in vector} & {t for op in vector for t in op.operands}

    def moved(op: TileOp) -> Iterator[TileOp]:
        def placed(access: Access) -> Access:
            stays = access.tensor not in far or (access.tensor in kept and not is_on_cube(op))
            return access if stays else replace(access, tensor=far[access.tensor])

        yield replace(op.map_accesses(placed), result=placed(op.write).tensor)
        if op.result in kept:
            copy = replace(
                op, kind=Kind.MAP, reduced=(), along=(), resume=False, where=ragged_edges(op)
            )
            yield replace(copy, result=far[op.result], values=(scalar.load(op.write),))

    arguments = (*kernel.arguments, *far.values())
    wider = replace(kernel, arguments=arguments, workspaces=len(far))
    return wider.with_body(replace_ops(kernel.body, moved))


def with_early_loads(
    body: Sequence[Statement], workspaces: Collection[Tensor], depth: int
) -> tuple[Statement, ...]:
    """Load all that a vector core takes from a workspace before its strips, and not in each.

    The cube may fill it again as soon as the last load is over.
    """
    reads: dict[Tensor, list[tuple[Box, TileOp] | None]] = defaultdict(list)
    for op, path in ops_with_paths(body):
        for access in (each for each in op.reads if each.tensor in workspaces):
            reads[access.tensor].append(_early_load(op, access, path, depth))
    boxes = {
        tensor: first
        for tensor, (first, *others) in reads.items()
        if first and all(x and (x[0], x[1].where) == (first[0], first[1].where) for x in others)
    }

    def near(access: Access) -> Access:
        if access.tensor not in boxes:
            return access
        box, load = boxes[access.tensor]
        return replace(access, tensor=load.result, indices=box.place_of(access))

    loads = (load for _, load in boxes.values())
    return (*loads, *replace_ops(body, lambda op: [op.map_accesses(near)]))


def in_two_parts(kernel: TileKernel, workspace: Tensor) -> TileKernel:
    """Hand a large tile of sums over in two workspaces, by columns.

    Fixpipe then fills one while the flags and the load of the other are under way.
    """
    users = [op for op in kernel.ops if workspace in (op.result, *op.operands)]
    dim = max(range(workspace.rank), key=lambda n: (workspace.layout[n] == 1, n))
    length = workspace.shape[dim]
    places = [(op.write if op.result is workspace else op.reads[0]).indices[dim] for op in users]
    is_whole = all(at.as_axis is not None and at.upper == length - 1 for at in places)
    is_large = workspace.typical_bytes >= _WORTH_TWO_PARTS
    if len(users) != 2 or not is_whole or not is_large or length.hint < 2 * _COLUMNS:
        return kernel
    middle = round_up(length.hint / 2, _COLUMNS)
    parts = {}
    for start, size in ((0, Index.of(middle)), (middle, length - middle)):
        shape = (*workspace.shape[:dim], size, *workspace.shape[dim + 1 :])
        parts[start] = replace(
            workspace, shape=shape, strides=dense_strides(shape, workspace.order)
        )

    def on_part(op: TileOp, start: int) -> TileOp:
        part, column = parts[start], places[users.index(op)].as_axis
        sizes = [part.shape[dim] if n == column else x for n, x in enumerate(op.parallel, op.depth)]
        axes = dict(enumerate(axes_of(sizes, op.depth), op.depth))
        moved = {n: at + start * (n == column) for n, at in axes.items()}

        def placed(access: Access) -> Access:
            if access.tensor is not workspace:
                return access
            indices = (at - start * (n == dim) for n, at in enumerate(access.indices))
            return replace(access, tensor=part, indices=tuple(indices))

        write = placed(op.write.map_indices(lambda index: index.substitute(moved)))
        op = op.substitute(moved).map_accesses(placed)
        return replace(op, result=write.tensor, at=write.indices, parallel=tuple(sizes))

    body = replace_ops(
        kernel.body, lambda op: [on_part(op, n) for n in parts] if op in users else [op]
    )
    arguments = (*(each for each in kernel.arguments if each is not workspace), *parts.values())
    return replace(kernel, arguments=arguments, workspaces=kernel.workspaces + 1).with_body(body)


def is_early_load(op: TileOp, workspaces: Collection[Tensor]) -> bool:
    """Whether the op is one that `with_early_loads` has added."""
    access = op.term.detail
    copies = op.kind is Kind.MAP and op.term.op == "read" and access.tensor in workspaces
    return copies and op.result.strides is None and op.result.dtype is access.tensor.dtype


def _early_load(
    op: TileOp, access: Access, path: EnclosingLoops, depth: int
) -> tuple[Box, TileOp] | None:
    """The box that a read reaches in all its loops, and a load of what the cube wrote of that."""
    extents = (loop_extents(path, depth) or {}) | own_extents(op)
    box = box_of(access, extents, points(access, extents))
    if box is None or max(box.axes, default=-1) >= depth or access.lookups:
        return None
    load = load_of(box, depth)
    shifts = zip(access.indices, load.reads[0].indices)
    ends = [(c + at, new) for at, new in shifts for c in op.where if at.axes & c.axes & {*extents}]
    edges = (end - new for end, new in ends if end.axes.isdisjoint(extents))
    outer = (c for c in (*op.where, *access.guards) if c.axes.isdisjoint(extents))
    return box, replace(load, where=conditions((*load.where, *edges, *outer)))


def _narrowest(tensor: Tensor, kernel: TileKernel) -> DType:
    """Sums that every reader first rounds are rounded by the cube, which halves its stores."""
    if not all(is_on_cube(op) for op in kernel.ops if op.result is tensor):
        return tensor.dtype

    def is_read(node: Scalar) -> bool:
        return node.op == "read" and node.detail.tensor is tensor

    readers = [op for op in kernel.ops if tensor in op.operands]
    users = (node for op in readers for node in op.nodes if any(map(is_read, node.args)))
    dtypes = {node.detail if node.op == "narrow" else tensor.dtype for node in users}
    dtypes |= {
        op.result.dtype if op.kind is Kind.MAP else tensor.dtype
        for op in readers
        if any(map(is_read, op.values))
    }
    return (
        dtypes.pop()
        if dtypes in ({DType.F16}, {DType.BF16}) and tensor.dtype.is_float
        else tensor.dtype
    )
