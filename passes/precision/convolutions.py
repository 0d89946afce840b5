"""Quantizes convolutions, with scales that calibration fixed or that each call finds."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.tensor import Tensor
from npucc.passes.analysis.quantization import is_zero
from npucc.passes.lowering.array import Array, emit
from npucc.passes.precision.products import SHALLOWEST, Candidates, Layer, Statistics
from npucc.passes.precision.rounding import SIGNED, Bytes, Forms, through_bytes

_MOST_OVERLAP = 2
_MAY_GIVE_NAN = "sqrt", "log", "log1p", "pow", "rem"


@dataclass(frozen=True)
class _Fixed:
    """An image as `levels * steps + poison`, with a step for each channel and poison by sample.

    Bytes cannot hold a NaN or an infinity, so `poison` is NaN for a sample that had one, else zero.
    """

    levels: Array
    steps: Array
    poison: Array


class Convolutions:
    """Give it each stage in order."""

    def __init__(self, graph: Graph, found: Candidates, forms: Forms) -> None:
        self._graph, self._found, self._forms = graph, found, forms
        self._calibrated: dict[Tensor, dict[Layer, Statistics]] = defaultdict(dict)
        for layer in (each for each in found.layers.values() if each.is_convolution):
            image, dim = layer.activation.tensor, _channel_dim(layer)
            ranges = None if dim is None else found.statistics(layer, image.shape[dim])
            if ranges and all(_channel_dim(each) == dim for each in self._calibrated[image]):
                self._calibrated[image][layer] = ranges
        self._fixed: dict[Tensor, _Fixed] = {}
        self._entries: dict[Tensor, Tensor] = {}
        """For each tensor that is made from bytes alone, the image at which those began."""
        for stage in (each for each in graph.stages if self._calibrated):
            own = found.layers.get(stage)
            if own and _has_own_windows(own) and own.activation.tensor not in self._entries:
                self._calibrated[own.activation.tensor].pop(own, None)
            if self._is_fixed(stage):
                image = found.layers[stage].activation.tensor
                self._entries[stage.result] = self._entries.get(image, image)
            elif stage not in found.layers and (entry := self._inherited_entry(stage)):
                self._entries[stage.result] = entry
        self.unpoisoned: set[Tensor] = set()
        """Those of them that lead only to more bytes, and so need show no NaN."""
        for tensor in reversed(self._entries):
            readers = graph.consumers[tensor]
            if tensor not in graph.outputs and all(self._hides(x, tensor) for x in readers):
                self.unpoisoned.add(tensor)

    def product(self, layer: Layer) -> Stage:
        activation, weight = layer.activation, layer.weight
        image, filters = (Array.reading(each.tensor) for each in (activation, weight))
        if layer not in self._calibrated[activation.tensor]:
            filters = through_bytes(filters, weight.summed_dims, SIGNED)
            return layer.multiplying(self._scaled_in_each_call(layer), weight.from_tensor(filters))

        def by_filter(channels: Array) -> Array:
            value = activation.from_tensor(
                self._by_channel(channels, activation.tensor).broadcast(image.shape)
            )
            return Array.of(filters.shape, scalar.substitute(value, _axes_in(layer)))

        fixed = self._fixed_form(activation.tensor)
        levels = fixed.levels
        if layer.stage.result not in self.unpoisoned:
            levels *= (_by_sample(fixed.poison, image) + 1).stored()
        levels = levels.stored()
        exact = (filters * by_filter(fixed.steps)).stored()
        # The filters of a picture's few channels bear on every later value, and cost little.
        form = SIGNED if layer.stage.reduced[0].hint < SHALLOWEST else self._forms.weights
        rounded = through_bytes(exact, weight.summed_dims, form)
        # An image's mean is seldom zero, so rounding its weights would shift every result.
        means = (self._calibrated[activation.tensor][layer].means / fixed.steps).stored()
        shift = ((exact - rounded) * by_filter(means)).sum(weight.summed_dims)
        operands = activation.from_tensor(levels), weight.from_tensor(rounded)
        return layer.multiplying(*operands, weight.from_tensor(shift))

    def _scaled_in_each_call(self, layer: Layer) -> Scalar:
        """With a scale for each window if they hardly overlap, and otherwise for each sample."""
        activation, form = layer.activation, self._form_of(layer.activation.tensor)
        if not _has_own_windows(layer):
            image = Array.reading(activation.tensor)
            return activation.from_tensor(through_bytes(image, activation.summed_dims, form))
        axes = enumerate(sorted(activation.access.axes))
        depth = [dim for dim, position in axes if position >= layer.stage.result.rank]
        return activation.from_rows(through_bytes(activation.rows, depth, form))

    def other(self, stage: Stage) -> Stage:
        """Between convolutions, a stage such as a residual sum reads their bytes too."""
        for tensor in (each for each in stage.operands if self._reads_bytes(stage, each)):
            fixed = self._fixed_form(tensor)
            values = fixed.levels * self._by_channel(fixed.steps, tensor)
            if stage.result not in self.unpoisoned:
                values += _by_sample(fixed.poison, fixed.levels)
            stage = _reading(stage, tensor, values.stored().tensor or tensor)
        return stage

    def _fixed_form(self, tensor: Tensor) -> _Fixed:
        if tensor not in self._fixed:
            image, form = Array.reading(tensor), self._form_of(tensor)
            ranges = (each.spreads for each in self._calibrated[tensor].values())
            steps = (reduce(Array.maximum, ranges) / form.highest).stored()
            if (entry := self._entries.get(tensor)) is None:
                poison = (image - image).sum(range(1, image.rank)).reshape(image.shape[:1])
            else:
                poison = self._fixed[entry].poison
            stored = self._stored(tensor, self._by_channel((1 / steps).stored(), tensor), form)
            self._fixed[tensor] = _Fixed(form.levels(stored), steps, poison)
        return self._fixed[tensor]

    def _by_channel(self, values: Array, image: Tensor) -> Array:
        after = image.rank - 1 - (_channel_dim(next(iter(self._calibrated[image]))) or 0)
        return values.reshape((*values.shape, *[1] * after))

    def _stored(self, tensor: Tensor, factors: Array, form: Bytes) -> Array:
        """Rounding keeps order, so a max pool can take bytes."""
        pool = self._graph.producers.get(tensor)
        if pool is not None and _is_max_pool(pool) and factors.rank == tensor.rank - 1:
            (read,) = pool.reads
            if self._graph.consumers[read.tensor] == [pool] and not self._calibrated[read.tensor]:
                before = self._stored(read.tensor, factors, form)[read.indices]
                fields = {"reduced": pool.reduced, "combiner": pool.combiner, "where": pool.where}
                pooled = emit(pool.kind, tensor.shape, DType.I32, before, **fields)
                return pooled.maximum(form.dtype.lowest).cast(form.dtype).stored()
        levels = self._before_relu(tensor, form) * factors
        name = tensor.name if factors.rank == tensor.rank - 1 else None  # for `check`, by channel
        return form.clipped(levels, name)

    def _before_relu(self, tensor: Tensor, form: Bytes) -> Array:
        """Clipping to levels that start at zero does a ReLU's work."""
        source = self._graph.producers.get(tensor)
        if source is not None and source.kind is Kind.MAP and form.lowest == 0:
            value = source.term
            if value.op == "max" and is_zero(value.args[1]) and len(source.nodes) == 3:
                return Array.of(tensor.shape, value.args[0])
        return Array.reading(tensor)

    def _is_fixed(self, stage: Stage) -> bool:
        layer = self._found.layers.get(stage)
        return layer is not None and layer in self._calibrated.get(layer.activation.tensor, ())

    def _reads_bytes(self, stage: Stage, tensor: Tensor) -> bool:
        is_fixed = tensor in self._entries and bool(self._calibrated.get(tensor))
        is_free = stage.kind is Kind.MAP and stage not in self._found.kept
        return is_fixed and is_free and tensor.dtype is DType.F32

    def _hides(self, reader: Stage, tensor: Tensor) -> bool:
        """Whether the reader has no use for a NaN in the tensor, since it knows the poison."""
        takes_bytes = self._is_fixed(reader) or self._reads_bytes(reader, tensor)
        return takes_bytes or reader.result in self.unpoisoned

    def _inherited_entry(self, stage: Stage) -> Tensor | None:
        """That of its operands, if it keeps samples apart and finite values finite."""
        reads = [each for each in stage.reads if each.tensor not in self._found.sources]
        if not reads or (entry := self._entries.get(reads[0].tensor)) is None:
            return None
        in_step = stage.result.rank > 0 and all(
            self._entries.get(each.tensor) is entry
            and (each.indices[0], each.tensor.shape[0]) == (stage.axes[0], stage.extents[0])
            for each in reads
        )
        is_finite = stage.result.dtype is DType.F32 and all(map(_stays_finite, stage.nodes))
        return entry if in_step and is_finite and stage.kind is not Kind.SCATTER else None

    def _form_of(self, tensor: Tensor) -> Bytes:
        is_unsigned = self._is_nonnegative(Array.reading(tensor).value)
        return self._forms.unsigned if is_unsigned else self._forms.signed

    def _is_nonnegative(self, value: Scalar, depth: int = 12) -> bool:
        parts = value.args[value.op == "select" :]
        if value.op == "read":
            source = self._graph.producers.get(value.detail.tensor)
            if source is None or source.kind not in (Kind.MAP, Kind.REDUCE):
                return False
            parts = source.values
        elif value.op not in ("max", "min", "select", "add", "mul", "div", "narrow"):
            return value.op == "const" and value.detail >= 0
        found = (depth > 0 and self._is_nonnegative(each, depth - 1) for each in parts)
        return any(found) if value.op == "max" else all(found)


def _has_own_windows(layer: Layer) -> bool:
    """Whether a copy of each window is hardly larger than the image."""
    activation = layer.activation
    is_small = activation.rows.count().hint <= _MOST_OVERLAP * activation.tensor.volume.hint
    return layer.is_convolution and is_small and not layer.stage.where


def _channel_dim(layer: Layer) -> int | None:
    """The image's dim of channels, if its first is the samples and each weight has one channel."""
    stage, image = layer.stage, layer.activation.access
    channel = stage.result.rank
    dims = [dim for dim, index in enumerate(image.indices) if channel in index.axes]
    by_sample = (image.indices[0], image.tensor.shape[0]) == (stage.axes[0], stage.extents[0])
    if len(dims) != 1 or not by_sample or image.indices[dims[0]].stride(channel) != 1:
        return None
    own = _axes_in(layer).keys()
    is_dense = own >= layer.weight.access.axes  # unlike a transposed convolution with strides
    return dims[0] if is_dense and image.indices[dims[0]].axes <= own else None


def _axes_in(layer: Layer) -> dict[int, Index]:
    """Each of the product's axes that is a whole dim of the weight, as the weight's own axis."""
    access = layer.weight.access
    pairs = zip(access.indices, Array.reading(access.tensor).axes, access.tensor.shape)
    return {
        index.as_axis: own
        for index, own, extent in pairs
        if index.as_axis is not None and layer.stage.extents[index.as_axis] == extent
    }


def _by_sample(values: Array, image: Array) -> Array:
    return values.reshape((*values.shape, *[1] * (image.rank - 1)))


def _reading(stage: Stage, old: Tensor, new: Tensor) -> Stage:
    return stage.map_accesses(lambda a: replace(a, tensor=new) if a.tensor is old else a)


def _is_max_pool(stage: Stage) -> bool:
    """Whether it takes the greatest within each sample and channel."""
    read = scalar.plain_read(stage.values[0])
    if read is None or (stage.kind, stage.combiner) != (Kind.REDUCE, Combiner.MAX):
        return False
    alike = read.tensor.rank == stage.result.rank and read.tensor.shape[:2] == stage.extents[:2]
    return alike and read.indices[:2] == stage.axes[:2]


def _stays_finite(node: Scalar) -> bool:
    if node.op != "div":
        return node.op not in _MAY_GIVE_NAN
    divisor = node.args[1]
    is_sigmoid = divisor.op == "add" and {each.op for each in divisor.args} == {"const", "exp"}
    return is_sigmoid or (divisor.op == "const" and divisor.detail != 0)
