"""Finds the products and the tables whose precision can be reduced."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, axes_of, product
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.analysis.roles import plain_operands
from npucc.passes.lowering.array import Array, contract, emit

SHALLOWEST = 16
"""A shorter sum gains nothing from narrow operands."""

_RESCALING = "read", "const", "narrow", "mul", "div"


def is_within(module: str, names: Iterable[str]) -> bool:
    """Whether it is one of these modules or inside one. A `*` in a name stands for any text."""
    patterns = (name.replace("[", "[[]") for name in names)
    return any(fnmatchcase(module, x) or fnmatchcase(module, f"{x}.*") for x in patterns)


@dataclass(frozen=True, eq=False)
class Operand:
    stage: Stage
    side: int

    @property
    def access(self) -> Access:
        return self.stage.reads[self.side % len(self.stage.reads)]

    @property
    def tensor(self) -> Tensor:
        return self.access.tensor

    @cached_property
    def rows(self) -> Array:
        """On those of the product's axes that it uses, of which the last is the depth."""
        positions = sorted(self.access.axes)
        shape = tuple(self.stage.extents[position] for position in positions)
        value = scalar.substitute(scalar.load(self.access), dict(zip(positions, axes_of(shape))))
        return Array(shape, self.tensor.dtype, value)

    def stored_rows(self) -> Array:
        """If they are all of the tensor in its order they take its name, by which `check` goes."""
        rows, whole = self.rows, Array.reading(self.tensor)
        is_whole = rows.count() == whole.count() and whole.reshape(rows.shape).value is rows.value
        name = self.tensor.name if is_whole else None
        return (
            rows if rows.tensor else emit(Kind.MAP, rows.shape, rows.dtype, rows.value, name=name)
        )

    def from_rows(self, rows: Array) -> Scalar:
        return rows[[self.stage.axes[position] for position in sorted(self.access.axes)]]

    def from_tensor(self, whole: Array) -> Scalar:
        return whole[self.access.indices]

    @property
    def summed_dims(self) -> list[int]:
        """The tensor's dims along which one sum reads several elements, or may read outside."""
        stage = self.stage
        moving = set(range(stage.result.rank, len(stage.extents)))
        moving.update(*(condition.axes for condition in stage.where))
        return [dim for dim, index in enumerate(self.access.indices) if index.axes & moving]

    @property
    def uses(self) -> int:
        """How many sums each element takes part in, at the example's sizes."""
        dims = enumerate(self.stage.result.shape)
        return product(extent for dim, extent in dims if dim not in self.access.axes).hint


@dataclass(frozen=True, eq=False)
class Layer:
    """A product of what a call computes and a weight."""

    stage: Stage
    activation: Operand
    weight: Operand

    @property
    def is_convolution(self) -> bool:
        return len(self.stage.reduced) > 1 or bool(self.stage.where)

    def multiplying(self, activation: Scalar, weight: Scalar, plus: Scalar | None = None) -> Stage:
        """The stage that gives its result from these operands, with `plus` added to the sums."""
        stage = self.stage
        values = (weight, activation) if self.activation.side else (activation, weight)
        if plus is None:
            return replace(stage, values=values)
        sums = contract(stage.result.shape, stage.reduced, *values, stage.where)
        return Stage(Kind.MAP, stage.result, (sums.value + plus,), origins=stage.origins)


@dataclass(frozen=True)
class Statistics:
    """What calibration found of each channel that a weight multiplies."""

    tensor: Tensor

    @property
    def means(self) -> Array:
        return self._row(0)

    @property
    def spreads(self) -> Array:
        """Ranges for a convolution, and standard deviations for a matrix."""
        return self._row(1)

    def _row(self, number: int) -> Array:
        rows = Array.reading(self.tensor)
        return rows.view(rows.shape[1:], lambda channel: (Index.of(number), channel))


class Candidates:
    """What may be reduced in a freshly lowered graph, outside the modules that are `kept`.

    A weight that one of those reads stays as it is for all, and so does one that is quantized.
    """

    def __init__(
        self, graph: Graph, weights: Collection[int], kept: Sequence[str], statistics: Sequence[int]
    ) -> None:
        inputs = [graph.inputs[position] for position in statistics]
        self._producers = graph.producers
        self._statistics = dict(zip(inputs[::2], inputs[1::2]))
        self.sources: dict[Tensor, tuple[Tensor, ...]] = {
            graph.inputs[at]: (graph.inputs[at],) for at in weights
        }
        """For each tensor that no call changes, the weights that it is made from."""
        for stage in graph.stages:
            is_static = all(extent.constant is not None for extent in stage.extents)
            if is_static and all(tensor in self.sources for tensor in stage.operands):
                found = (each for tensor in stage.operands for each in self.sources[tensor])
                self.sources[stage.result] = tuple(dict.fromkeys(found))
        self.kept = {s for s in graph.stages if any(is_within(x.module, kept) for x in s.origins)}
        read = (tensor for stage in self.kept for tensor in stage.operands)
        self._exact = {each for tensor in read for each in self.sources.get(tensor, ())}
        calls = [s for s in graph.stages if s.result not in self.sources and s not in self.kept]
        products = [(Operand(s, 0), Operand(s, 1)) for s in calls if _is_deep_product(s)]
        self.layers = {
            first.stage: Layer(first.stage, first, second)
            for pair in products
            for first, second in (pair, pair[::-1])
            if self._is_weight(second.tensor) and _has_static_depth(second)
        }
        self.others = {
            pair[0].stage: pair
            for pair in products
            if not any(each.tensor in self.sources for each in pair)
        }
        """The products of two activations, such as attention's."""
        self.lookups = {
            stage: access
            for stage in calls
            if any(origin.op.endswith("aten.embedding") for origin in stage.origins)
            for access in stage.reads
            if access.lookups and self._is_weight(access.tensor)
            if access.tensor.shape[-1].hint >= SHALLOWEST and stage.term.op == "read"
        }

    def statistics(self, layer: Layer, channels: Index) -> Statistics | None:
        """What calibration found of the layer's input, if that had this many channels."""
        found = map(self._statistics.get, self.sources[layer.weight.tensor])
        return next((Statistics(x) for x in found if x and x.shape == (2, channels)), None)

    def is_mixture(self, operand: Operand) -> bool:
        """Whether it is a product of two activations, that at most was scaled or rearranged."""
        stage = self._producers.get(operand.tensor)
        while stage is not None and stage.kind is Kind.MAP and stage.operands:
            if any(node.op not in _RESCALING for node in stage.nodes):
                return False
            stage = self._producers.get(max(stage.operands, key=lambda each: each.volume.hint))
        return stage in self.others

    def _is_weight(self, tensor: Tensor) -> bool:
        sources = self.sources.get(tensor, ())
        is_quantized = any(each.dtype.is_integer and each.dtype.bits == 8 for each in sources)
        is_float = tensor.dtype.compute is DType.F32 and any(x.dtype.is_float for x in sources)
        is_free = not is_quantized and self._exact.isdisjoint(sources)
        return is_float and is_free and tensor.volume != 0


def _is_deep_product(stage: Stage) -> bool:
    """A convolution of single channels, such as a depthwise one, has no use for a matrix unit."""
    if stage.kind is not Kind.CONTRACT or stage.result.dtype is not DType.F32:
        return False
    rank, operands = stage.result.rank, plain_operands(stage)
    is_deep = product(stage.reduced).hint >= SHALLOWEST and 0 not in stage.extents
    return is_deep and operands is not None and all(rank in each.axes for each in operands)


def _has_static_depth(weight: Operand) -> bool:
    stage = weight.stage
    return all(stage.extents[position].constant for position in weight.access.axes) or (
        len(stage.reduced) > 1
    )
