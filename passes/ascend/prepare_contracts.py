"""The `prepare-contracts` pass."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.ascend.chip import SECTOR
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import ZERO, Index, axes_of, product
from npucc.dialects.scalar import Scalar, is_plain
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor, dense_strides
from npucc.passes.analysis.constants import made_of_weights, read_once
from npucc.passes.analysis.finishes import finish_if_upright
from npucc.passes.analysis.locality import walk_of
from npucc.passes.analysis.roles import (
    Roles,
    roles_of,
    slowest_first,
    unit_of,
    with_operand,
)
from npucc.passes.base import GraphPass
from npucc.passes.graph.operand_copies import dense_copy, edges_of
from npucc.passes.graph.store_operands import stored, zero_padded

_FEWEST_PRODUCTS = 512
_SHORTEST_RUNS = 4, 16  # of a side and of the depth, if they have several
_SHALLOW = 32  # a run of the depth whose DMA takes less time than its latency
_PATCH_ROWS = range(8, 128)


@dataclass(frozen=True)
class PrepareContracts(GraphPass):
    """Leave only the contractions of strided matrices, which is what the cube unit takes.

        contract<30x8> over 4x3 where ... {        %p = map<32x4> { %x[d1, d0 - 1] or zero }
          %x[d2, d0 + d3 - 1], %w[d1, d2, d3] } -> %k = map<3x4x8> { %w[d2, d1, d0] }
                                                   contract<30x8> over 4x3 {
                                                     %p[d0 + d3, d2], %k[d3, d2, d1] }

    So a convolution reads a padded, channels-last image at a shift for each tap. Only windows that
    no such image gives are written out. A contraction too small to be worth it becomes a sum.
    `weights` are the positions of the constant inputs, whose copies cost a call nothing.
    """

    target: Target
    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        constant = made_of_weights(graph, self.weights)
        free, stages = read_once(graph, constant), list[Stage]()
        for stage in graph.stages:
            is_product = stage.kind is Kind.CONTRACT
            readers = graph.consumers[stage.result]
            stages += self._prepared(stage, free, constant, readers) if is_product else [stage]
        return graph.with_stages(stages)

    def _prepared(
        self,
        stage: Stage,
        free: Collection[Tensor],
        constant: Collection[Tensor],
        readers: Sequence[Stage],
    ) -> list[Stage]:
        roles, unit = roles_of(stage), unit_of(stage, self.target)
        if roles is not None and unit is not None and _pays(roles, constant):
            copies, padded = _with_padded_images(stage, roles, unit.operands)
            if (roles := roles_of(padded)) is not None and (operands := zero_padded(padded)):
                biased = len(readers) == 1 and _adds_a_bias(readers[0], stage, roles, unit)
                matrices = _on_matrices(padded, roles, operands, unit.operands, free, biased)
                return [*copies, *matrices]
        return [replace(stage, kind=Kind.REDUCE, values=(stage.term,))]


def _adds_a_bias(reader: Stage, stage: Stage, roles: Roles, unit: MatrixUnit) -> bool:
    is_next = reader.extents == stage.result.shape
    finish = finish_if_upright(reader, stage.write, roles, unit) if is_next else None
    return finish is not None and finish.bias is not None


def _pays(roles: Roles, constant: Collection[Tensor]) -> bool:
    """One row goes to the cube too if it meets weights, which then have one layout for any rows."""
    rows, columns, depth = (
        product(roles.extents[position] for position in side).hint
        for side in (roles.rows, roles.columns, roles.depth)
    )
    has_matrix = bool(roles.rows) or roles.right.tensor in constant
    return has_matrix and depth > 1 and rows * columns * depth >= _FEWEST_PRODUCTS


def _with_padded_images(stage: Stage, roles: Roles, dtype: DType) -> tuple[list[Stage], Stage]:
    copies = []
    for access, side in ((roles.left, roles.rows), (roles.right, roles.columns)):
        edges = edges_of(stage, side)
        is_ready = _depth_order(roles, access, side) and _depth_run(roles, access) > _SHALLOW
        if not edges and (is_ready or not _slides(roles, access) or _is_patches(roles, access)):
            continue
        found = dense_copy(stage, access, edges, dtype)
        if found is not None and _depth_run(roles, found[1]) <= _SHALLOW:
            found = _in_planes(roles, side, *found) or found
        if found is not None and _depth_order(roles, found[1], side):
            copies.append(found[0])
            where = tuple(condition for condition in stage.where if condition not in edges)
            stage = replace(with_operand(stage, access, found[1]), where=where)
    return copies, stage


def _depth_run(roles: Roles, access: Access) -> float:
    """How much of the depth one DMA takes; infinity if that is all of it."""
    depth = slowest_first(sorted(roles.depth), access)
    run = _last_run(roles, access.address, depth)
    return math.inf if run == depth else product(roles.extents[n] for n in run).hint


def _is_patches(roles: Roles, access: Access) -> bool:
    """Whether windows lie apart in rows that a copy can join, at no more than the image's size."""
    apart = _slides(roles, access) and _points(roles, access) <= access.tensor.volume.hint
    return apart and _depth_run(roles, access) in _PATCH_ROWS


def _in_planes(
    roles: Roles, side: Sequence[int], image: Stage, access: Access
) -> tuple[Stage, Access] | None:
    """The image with a row of pixels for each channel and each tap along the row.

    One row of the result then reads one matrix, which has all the rows of its window.
    """
    pixel = side[-1]
    dims = [dim for dim, at in enumerate(access.indices) if pixel in at.axes]
    taps = [position for dim in dims for position in access.indices[dim].axes - {pixel}]
    if len(dims) != 1 or len(taps) != 1 or roles.extents[pixel].hint < _SHALLOW:
        return None
    (dim,), (tap,), old, at = dims, taps, image.result.shape, access.indices
    shape = (*old[:dim], roles.extents[tap], *old[dim + 1 :], roles.extents[pixel])
    axes = axes_of(shape)
    column = at[dim].substitute({tap: axes[dim], pixel: axes[-1]})
    planes = Tensor(shape, image.result.dtype, dense_strides(shape))
    indices = (*at[:dim], roles.axis(tap), *at[dim + 1 :], roles.axis(pixel))
    return replace(image.substitute({dim: column}), result=planes), Access(planes, indices)


def _slides(roles: Roles, access: Access) -> bool:
    return any(at.axes & {*roles.depth} and at.axes - {*roles.depth} for at in access.indices)


def _points(roles: Roles, access: Access) -> int:
    return product(roles.extents[n] for n in access.axes & roles.extents.keys()).hint


def _axes(value: Scalar) -> frozenset[int]:
    return scalar.axes_used(scalar.walk(value))


def _last_run(roles: Roles, address: Index, axes: Sequence[int]) -> list[int]:
    """The last of `axes`, after those that carry on from it in `address` as if they were one."""
    run = list(axes[-1:])
    for position in reversed(axes[:-1]):
        if address.stride(position) != (address.stride(run[0]) or ZERO) * roles.extents[run[0]]:
            break
        run.insert(0, position)
    return run


def _depth_order(roles: Roles, access: Access, side: Sequence[int]) -> list[int] | None:
    """The depth as `access` holds it, if that ends in matrices that are worth a DMA each."""
    address, depth = access.address, slowest_first(sorted(roles.depth), access)
    steps = [address.stride(position) for position in (*side, *depth)]
    if any(step is None or step == 0 or not step.nonnegative for step in steps):
        return None
    runs = [_last_run(roles, address, axes) for axes in (side, depth)]
    lengths = [product(roles.extents[position] for position in run).hint for run in runs]
    short = any(
        run != axes and length < least
        for run, axes, length, least in zip(runs, (side, depth), lengths, _SHORTEST_RUNS)
    )
    short = short or _is_patches(roles, access)
    return None if short or 1 not in [address.stride(run[-1]) for run in runs if run] else depth


def _on_matrices(
    stage: Stage,
    roles: Roles,
    operands: Sequence[Scalar],
    dtype: DType,
    free: Collection[Tensor],
    biased: bool,
) -> Iterator[Stage]:
    """Weights lie along the depth, so that a tile of few columns still loads long runs of them.

    But a product that starts from a bias takes no transposed operand.
    """
    values, is_left = list(operands), [value.detail == roles.left for value in stage.values]
    sides = [roles.rows if left else roles.columns for left in is_left]
    tensors = [value.detail.tensor for value in stage.values]
    orders = [
        _depth_order(roles, value.detail, side)
        if is_plain(value) and tensor.dtype is dtype
        else None
        for value, side, tensor in zip(values, sides, tensors)
    ]
    # The dearer operand to copy says in which order the depth goes, and how long its runs are.
    sizes = [_points(roles, value.detail) for value in stage.values]
    dearest = max(
        (0, 1),
        key=lambda n: (orders[n] is not None, tensors[n] not in free, sizes[n]),
    )
    depth = orders[dearest] or sorted(roles.depth)
    run = (
        _last_run(roles, stage.values[dearest].detail.address, depth) if orders[dearest] else depth
    )
    for n, value in enumerate(values):
        ready = orders[n] == depth and len(_last_run(roles, value.detail.address, depth)) >= len(
            run
        )
        is_deep = product(roles.extents[position] for position in run).hint * dtype.bytes >= SECTOR
        along_depth = is_left[n] or (is_deep and not biased)
        is_laid = ready and (value.detail.address.stride(depth[-1]) == 1) == along_depth
        if not ready or (tensors[n] in free and not is_laid):
            along_depth = along_depth if tensors[n] in free else _is_along(value, depth, sides[n])
            matrix = [*sides[n], *depth] if along_depth else [*depth, *sides[n]]
            positions = [*sorted(_axes(value) - {*matrix}), *matrix]
            strides = dense_strides([stage.extents[position] for position in positions])
            copy, values[n] = stored(stage, value, dtype, positions, strides)
            yield copy
    contract = replace(stage, values=tuple(values), where=())
    if (points := product(stage.reduced) - 1).nonnegative:
        yield contract
        return
    # A sum of nothing is zero, but the cube writes its result only once it has multiplied.
    result = replace(stage.result, name=None)
    yield replace(contract, result=result)
    total = scalar.guarded([points], scalar.read(result, stage.write.indices), 0)
    yield Stage(Kind.MAP, stage.result, (total,), origins=stage.origins)


def _is_along(value: Scalar, depth: Sequence[int], side: Sequence[int]) -> bool:
    """Whether the memory that `value` reads runs along the depth, rather than along its side."""
    walks = [walk_of(node.detail.address).axes for node in scalar.walk(value) if node.op == "read"]
    fastest = max(walks, key=len, default=[])[:1]
    return bool(fastest) and fastest[0] in depth and list(side[-1:]) != fastest
