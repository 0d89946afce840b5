"""The `winograd` pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.hardware import MatrixUnit
from npucc.dialects.index import ZERO, Index, axes_of, product, within
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Shape, Tensor, dense_strides
from npucc.passes.analysis.constants import made_of_weights, only_pads
from npucc.passes.analysis.roles import Roles, plain_operands, product_of, roles_of
from npucc.passes.base import GraphPass
from npucc.passes.cpu.products.panels import PanelMaker
from npucc.passes.graph.reshaping import Replacements, fixed_dims

_TAPS, _PAIR, _POINTS = 3, 2, 4  # along a dim, four products make two results of three taps
_TRANSFORM_CYCLES = 4  # for a vector of the image's points, or of the sums'
_LEAST_GAIN = 1.2

Axes = dict[int, Index]


@dataclass(frozen=True)
class Winograd(GraphPass):
    """Makes each 2x2 results of a 3x3 convolution from 16 products, and not 36, where that pays.

        contract<8x8x64> over 3x3x32 {        %v = map<4x4x4x4x32> { sums of pixels of %x }
          %x[d0 + d3, d1 + d4, d5],      ->   %u = map<4x4x1x32x64> { sums of taps of %w }
          %w[d2, d5, d3, d4] }                %m = contract<4x4x4x4x64> over 32 { %v, %u }
                                              %y = map<4x2x4x2x64> { sums of %m }

    Each result still depends on its own window alone, so a NaN or a huge pixel spreads no further,
    and it is as accurate. Neither holds for larger tiles. `weights` are the constant inputs.
    """

    target: Target
    weights: tuple[int, ...] = ()

    def transform(self, graph: Graph) -> Graph:
        constant = made_of_weights(graph, self.weights)
        stages: list[Stage] = []
        paired: dict[Tensor, tuple[int, ...]] = {}
        grown = Replacements()
        for original in graph.stages:
            stage = grown.update(original)
            found = _Convolution.of(stage, self.target)
            if found and not fixed_dims(graph, original) and self._pays(found, constant):
                stages += found.stages(graph)
                result = stages[-1].result
                paired[result] = tuple(window.output for window in found.windows)
                if result is not stage.result and stage.result in graph.outputs:
                    stages.append(
                        _map(stage, stage.result, scalar.read(result, stage.write.indices))
                    )
                elif result is not stage.result:
                    grown.rename(stage.result, result)
            else:
                stages.append(stage)
        return _in_pairs(graph.with_stages(stages), paired) if paired else graph

    def _pays(self, found: _Convolution, constant: set[Tensor]) -> bool:
        roles, unit = found.roles, found.unit
        rows, columns, depth = (
            product(roles.extents[n] for n in side).hint
            for side in (roles.rows, roles.columns, roles.depth)
        )
        points = product(found.in_tiles[n] for n in roles.rows).hint * _POINTS**2
        channels = depth // _TAPS**2
        # Other filters are written and read again in each call.
        is_stored = roles.right.tensor in constant and roles.right.tensor.dtype is DType.F32
        moved = _POINTS**2 * (1 if is_stored else 2)
        cycles = (
            points * channels * columns * unit.cycles_per_product
            + points * (math.ceil(channels / unit.n) + columns / unit.n) * _TRANSFORM_CYCLES
            + channels * columns * moved * unit.sums.bytes / self.target.bytes_per_cycle
        )
        direct = rows * depth * columns * unit.cycles_per_product
        return channels >= 2 * unit.n and cycles * _LEAST_GAIN < direct


@dataclass(frozen=True)
class _Window:
    """The axes of the results and of the taps along one dim. A gradient's taps run backwards."""

    output: int
    tap: int
    is_flipped: bool

    def at(self, pixel: Index, tap: int) -> Axes:
        return {self.output: pixel, self.tap: Index.of(_TAPS - 1 - tap if self.is_flipped else tap)}


@dataclass(frozen=True)
class _Convolution:
    stage: Stage
    roles: Roles
    unit: MatrixUnit
    windows: Sequence[_Window]

    @staticmethod
    def of(stage: Stage, target: Target) -> _Convolution | None:
        operands, found = plain_operands(stage), product_of(stage, target)
        if not operands or not found or stage.where:
            return None
        roles, unit = found
        dtypes = roles.left.tensor.dtype, unit.operands, roles.right.tensor.dtype.compute
        if any(dtype is not DType.F32 for dtype in dtypes):
            return None
        windows = [
            _Window(output, tap, index.stride(tap) == -1)
            for index in roles.left.indices
            if len(index.axes) == 2
            for output, tap in [sorted(index.axes)]
            if output in roles.rows and tap in roles.depth and roles.extents[tap] == _TAPS
            if index.stride(output) == 1 and index.stride(tap) in (1, -1)
        ]
        uses = sum(
            not i.axes.isdisjoint((w.output, w.tap)) for i in roles.left.indices for w in windows
        )
        is_static = all(roles.extents[n].constant for n in (*roles.columns, *roles.depth))
        if len(windows) < 2 or uses != len(windows) or not is_static:
            return None
        taps = [window.tap for window in windows[-2:]]
        is_along = roles.left.address.stride(roles.inner) == 1 and roles.inner not in taps
        return _Convolution(stage, roles, unit, windows[-2:]) if is_along else None

    @property
    def in_tiles(self) -> Axes:
        """The extents of the stage's axes but for the taps, with results counted in pairs."""
        extents = dict(enumerate(self.stage.extents))
        for window in self.windows:
            extents[window.output] = extents[window.output].ceil_div(_PAIR)
            del extents[window.tap]
        return extents

    def stages(self, graph: Graph) -> Iterator[Stage]:
        """The last has the convolution's result, or one that is rounded up to whole pairs."""
        stage, roles, extents = self.stage, self.roles, self.in_tiles
        channels = [n for n in extents if n in roles.depth]
        channels.sort(key=lambda position: position == roles.inner)
        parallel = [*roles.batch, *roles.rows, *roles.columns]

        def over(positions: Sequence[int]) -> tuple[Shape, tuple[Index, ...], Axes]:
            """Dims for the points and for these axes; the points; and where each axis then is."""
            shape = (*[Index.of(_POINTS)] * 2, *map(extents.__getitem__, positions))
            axes = axes_of(shape)
            return shape, axes[:2], dict(zip(positions, axes[2:]))

        left = [*roles.batch, *roles.rows, *channels]
        shape, points, at = over(left)
        pixels = _map(stage, _dense(shape), self._pixels(graph, points, at))
        yield pixels

        shape, points, at = over([*parallel, *channels])
        rank = 2 + len(parallel)
        right = [*roles.batch, *channels, *roles.columns]
        reads = [
            scalar.read(tensor, [*points, *map(at.__getitem__, positions)])
            for tensor, positions in ((pixels.result, left), (_dense(over(right)[0]), right))
        ]
        sums = replace(stage, result=_dense(shape[:rank]), reduced=shape[rank:], values=(*reads,))

        # The filters go straight into panels, and are turned once before their taps are summed.
        dtype = roles.right.tensor.dtype
        turned, tap = _packed(stage, roles, self.unit, scalar.load(roles.right), dtype)
        new_roles = roles_of(sums)
        assert new_roles is not None
        filters, read = _packed(sums, new_roles, self.unit, self._filters(tap, points, at))
        if dtype is not DType.F32:  # pinned, so that the narrow filters are what is stored
            filters = replace(filters, along=(filters.result.rank - 1,))
        yield from (turned, filters, replace(sums, values=(reads[0], read)))
        yield self._results(sums.result, parallel)

    def _pixels(self, graph: Graph, points: Sequence[Index], at: Axes) -> Scalar:
        def pixel(places: Sequence[Index]) -> Scalar:
            axes = dict(at)
            for window, place in zip(self.windows, places):
                axes |= window.at(at[window.output] * _PAIR + place, 0)
            access = self.roles.left.map_indices(lambda index: index.substitute(axes))
            value, source = scalar.load(access), graph.producers.get(access.tensor)
            if source is not None and _pads_channels_last(source):
                value = scalar.substitute(source.term, dict(enumerate(access.indices)))
            ends = zip(access.indices, access.tensor.shape)
            return scalar.guarded([c for end in ends for c in within(*end)], value, 0)

        def combined(point: Index, along: Callable[[Index], Scalar]) -> Scalar:
            first, second = along((point + 2) // 3), along(point // 3 + 2)
            return scalar.select(scalar.holds(point - 1, 1 - point), first + second, first - second)

        return _on_each_dim(points, combined, pixel)

    def _filters(self, tap: Scalar, points: Sequence[Index], at: Axes) -> Scalar:
        def weight(places: Sequence[Index]) -> Scalar:
            taps = (w.at(ZERO, place.offset) for w, place in zip(self.windows, places))
            return scalar.substitute(tap, at | {n: x for each in taps for n, x in each.items()})

        def combined(point: Index, along: Callable[[Index], Scalar]) -> Scalar:
            first, middle, last = (along(Index.of(number)) for number in range(_TAPS))
            ends = first + last
            inner = scalar.select(scalar.holds(1 - point), middle + ends, middle - ends) * 0.5
            outer = scalar.select(scalar.holds(-point), first, last)
            return scalar.select(scalar.holds(point - 1, 2 - point), inner, outer)

        return _on_each_dim(points, combined, weight)

    def _results(self, sums: Tensor, parallel: Sequence[int]) -> Stage:
        result, outputs = self.stage.result, [window.output for window in self.windows]
        shape = tuple(
            self.in_tiles[dim] * _PAIR if dim in outputs else extent
            for dim, extent in enumerate(result.shape)
        )
        if shape != result.shape:
            result = Tensor(shape, result.dtype, dense_strides(shape, result.order))
        axes = axes_of(shape)
        own = [axes[dim] // _PAIR if dim in outputs else axes[dim] for dim in parallel]

        def combined(member: Index, along: Callable[[Index], Scalar]) -> Scalar:
            first, rest = along(member), along(member + 1) + along(member + 2)
            return scalar.select(scalar.holds(-member), first + rest, first - rest)

        members = [axes[dim] % _PAIR for dim in outputs]
        value = _on_each_dim(members, combined, lambda places: scalar.read(sums, [*places, *own]))
        return _map(self.stage, result, value)


def _on_each_dim(
    places: Sequence[Index],
    combined: Callable[[Index, Callable[[Index], Scalar]], Scalar],
    element: Callable[[Sequence[Index]], Scalar],
) -> Scalar:
    """Apply a transform along one dim after the other. `combined` gives its result at a place."""
    first, second = places
    return combined(first, lambda y: combined(second, lambda x: element((y, x))))


def _in_pairs(graph: Graph, paired: dict[Tensor, tuple[int, ...]]) -> Graph:
    """Split those dims into pairs, and so in the maps that follow, which then share the kernel."""
    replacements, stages = Replacements(), []
    for stage in graph.stages:
        if stage.kind is Kind.MAP and stage.result not in paired and not fixed_dims(graph, stage):
            sources = (a.tensor for a in stage.reads if a.indices == stage.axes)
            if alike := [t for t in sources if t in paired and t.shape == stage.extents]:
                paired[stage.result] = paired[alike[0]]
        dims, updated = paired.get(stage.result, ()), replacements.update(stage)
        factors = [
            (extent // _PAIR, Index.of(_PAIR)) if dim in dims else (extent,)
            for dim, extent in enumerate(stage.extents)
        ]
        stages.append(replacements.refactor(updated, factors) if dims else updated)
    return replacements.finish(graph, stages)


def _packed(
    stage: Stage, roles: Roles, unit: MatrixUnit, value: Scalar, dtype: DType = DType.F32
) -> tuple[Stage, Scalar]:
    panels = PanelMaker(roles, unit, (), roles.depth).of_operand(value)
    result = replace(_dense(panels.shape), dtype=dtype)
    return _map(stage, result, scalar.guarded(panels.where, panels.value, 0)), panels.read(result)


def _pads_channels_last(stage: Stage) -> bool:
    """Whether it copies an image that is already contiguous along the channels."""
    if stage.kind is not Kind.MAP or not only_pads(stage):
        return False
    (access,) = stage.reads
    return not access.lookups and access.address.stride(stage.result.order[-1]) == 1


def _dense(shape: Shape) -> Tensor:
    return Tensor(shape, DType.F32, dense_strides(shape))


def _map(source: Stage, result: Tensor, value: Scalar) -> Stage:
    return Stage(Kind.MAP, result, (value,), origins=source.origins)
