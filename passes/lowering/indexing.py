"""Reads and writes at positions that are data. A position out of range fails the kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, ZERO, Index, conditions, product
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.tensor import Shape
from npucc.passes.lowering.array import (
    Array,
    Int,
    Operand,
    as_array,
    broadcast_shapes,
    checked,
    emit,
    loops,
    replaced,
    where,
)
from npucc.passes.lowering.pointwise import floor_divide
from npucc.passes.lowering.reductions import norm
from npucc.passes.lowering.registry import Out, lowering

_COMBINERS = {
    None: Combiner.SET,
    "add": Combiner.SUM,
    "sum": Combiner.SUM,
    "mean": Combiner.SUM,
    "multiply": Combiner.PROD,
    "prod": Combiner.PROD,
    "amax": Combiner.MAX,
    "amin": Combiner.MIN,
}


def in_range(index: Array, extent: Index, op: str, wrap: bool = False) -> Array:
    """`index`, made safe to use, and in i32 if that is enough. `wrap` allows negative ones."""
    index = where(index < 0, index + extent, index) if wrap else index
    size = "" if extent.constant is None else f" for a dimension of size {extent}"
    valid = checked((index >= 0) & (index < extent), f"{op}: index out of range{size}")
    return where(valid, index.cast(as_array(extent).dtype), 0).stored()


def lookup(x: Array, at: Sequence[Index | Scalar]) -> Scalar:
    """The element of `x` at indices of which some are data, and in range unless `x` is empty."""
    tensor = x.stored().tensor
    assert tensor is not None
    element = scalar.read(tensor, at)
    places = [(index, extent) for index, extent in zip(at, x.shape) if isinstance(index, Scalar)]
    if empty := [index for index, extent in places if extent == 0]:
        return empty[0].cast(element.dtype)  # nothing to read, but its check must still fail
    guards = conditions(extent - 1 for _, extent in places)
    return scalar.load(replace(element.detail, guards=guards), *element.args)


def take(x: Array, dim: int, index: Array) -> Array:
    """`x` with dimension `dim` replaced by those of `index`, whose values are in range."""
    shape = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    at, _ = loops(shape, ())
    end = dim + index.rank
    return Array(shape, x.dtype, lookup(x, (*at[:dim], index[at[dim:end]], *at[end:])))


def scatter(
    combiner: Combiner,
    x: Array,
    reduced: Shape,
    update: Scalar,
    places: Mapping[int, Scalar],
) -> Array:
    """`x` with `update` combined in at `places`, for each point of the reduced axes in turn."""
    if 0 in reduced or 0 in x.shape:
        return x
    fields = {"reduced": reduced, "combiner": combiner, "along": tuple(places)}
    values = x.value, update, *places.values()
    dtype = x.dtype if combiner is Combiner.SET else x.dtype.compute
    return emit(Kind.SCATTER, x.shape, dtype, *values, **fields)


def put_slices(x: Array, dim: int, index: Array, source: Array) -> Array:
    """`x` with `source` where `take` would find it."""
    at, steps = loops(x.shape, index.shape)
    update = source.cast(x.dtype)[(*at[:dim], *steps, *at[dim + 1 :])]
    return scatter(Combiner.SET, x, index.shape, update, {dim: index[steps]})


def overwritten(x: Array, source: Array, starts: Mapping[int, Index], step: Int = 1) -> Array:
    """`x` with `source` as its slice from `starts` on some dims, which must lie inside it."""
    starts = {
        d: at for d, at in starts.items() if (at, source.shape[d], step) != (0, x.shape[d], 1)
    }
    if not starts:
        return source.cast(x.dtype)
    reduced = tuple(source.shape[dim] for dim in starts)
    steps = dict(zip(starts, loops(x.shape, reduced)[1]))
    update = source.cast(x.dtype)[[steps.get(*pair) for pair in enumerate(x.axes)]]
    places = {dim: scalar.index_value(starts[dim] + steps[dim] * step) for dim in starts}
    return scatter(Combiner.SET, x, reduced, update, places)


@lowering("embedding")
def embedding(out: Out, weight: Array, index: Array, *options: Any) -> Array:
    return take(weight, 0, in_range(index, weight.shape[0], "embedding"))


@lowering("embedding_renorm")
def embedding_renorm(out: Out, weight: Array, index: Array, most: Operand, order: float) -> Array:
    rows = weight.shape[:1]
    _, steps = loops(rows, index.shape)
    place = in_range(index, rows[0], "embedding", wrap=True)[steps]
    one = scalar.const(1, DType.I32)
    used = scatter(Combiner.SET, as_array(0).broadcast(rows), index.shape, one, {0: place})
    length = norm(weight, order, 1)
    scale = as_array(most, length.dtype) / (length + 1e-7)
    return weight * where(used.unsqueeze(1).ne(0) & (length > most), scale, 1)


@lowering("index_select")
def index_select(out: Out, x: Array, dim: int, index: Array) -> Array:
    x = _at_least_1d(x)
    return take(x, dim % x.rank, in_range(index, x.shape[dim], "index_select"))


@lowering("gather")
def gather(out: Out, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if 0 in index.shape:
        return as_array(0)
    x, index = _at_least_1d(x), _at_least_1d(index)
    place = in_range(index, x.shape[dim], "gather").value
    return Array(index.shape, x.dtype, lookup(x, replaced(index.axes, dim, place)))


@lowering("index.Tensor", "_unsafe_index.Tensor")
def index(out: Out, x: Array, indices: Sequence[Array | None]) -> Array:
    places, shape, first = _advanced(x, indices, "index")
    at, _ = loops(out.shape, ())
    inner = slice(first, first + len(shape))
    others = iter((*at[: inner.start], *at[inner.stop :]))
    source = [places[d][at[inner]] if d in places else next(others) for d in range(x.rank)]
    return Array(out.shape, x.dtype, lookup(x, source))


@lowering("index_put", "_unsafe_index_put")
def index_put(
    out: Out, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool
) -> Array:
    values = values.cast(x.dtype)
    for dim, mask in enumerate(indices):
        if mask is not None and mask.dtype in (DType.BOOL, DType.U8):
            mask = mask.reshape((*mask.shape, *[1] * (x.rank - dim - mask.rank)))
            return where(mask, x + values if accumulate else values, x)
    places, shape, first = _advanced(x, indices, "index_put")
    at, inner = loops(x.shape, shape)
    others = [at[dim] for dim in range(x.rank) if dim not in places]
    source = (*others[:first], *inner, *others[first:])
    values = values.reshape(values.shape[max(values.rank - len(source), 0) :])
    update = values[source[len(source) - values.rank :]]
    combiner = Combiner.SUM if accumulate else Combiner.SET
    return scatter(combiner, x, shape, update, {dim: place[inner] for dim, place in places.items()})


@lowering("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter_elements(
    out: Out, x: Array, dim: int, index: Array, source: Operand, how: str | None = None
) -> Array:
    """`index` may be smaller than `x`, and then only that corner of it changes."""
    if 0 in index.shape:
        return x
    x, index, values = _at_least_1d(x), _at_least_1d(index), as_array(source, x.dtype)
    dim %= x.rank
    corner = x.view(replaced(index.shape, dim, x.shape[dim]), lambda *at: at)
    at, (step,) = loops(corner.shape, [index.shape[dim]])
    at = replaced(at, dim, step)
    place = in_range(index, x.shape[dim], "scatter")[at]
    update = values[at] if values.rank else values.value
    corner = scatter(_COMBINERS[how], corner, (index.shape[dim],), update, {dim: place})
    return overwritten(x.cast(corner.dtype), corner, dict.fromkeys(range(x.rank), ZERO))


lowering("scatter_add")(
    lambda out, x, dim, index, y: scatter_elements(out, x, dim, index, y, "add")
)


@lowering("scatter_reduce.two")
def scatter_reduce(
    out: Out, x: Array, dim: int, index: Array, source: Array, how: str, include_self: bool
) -> Array:
    if not include_self:
        identity = Array.of((), _COMBINERS[how].identity(x.dtype))
        x = scatter_elements(out, x.cast(identity.dtype), dim, index, identity)
    result = scatter_elements(out, x, dim, index, source, how)
    if how != "mean":
        return result
    counts = as_array(int(include_self)).broadcast(x.shape)
    counts = scatter_elements(out, counts, dim, index, 1, "add").maximum(1).cast(result.dtype)
    return result / counts if x.dtype.is_float else floor_divide(result, counts)


@lowering("index_add")
def index_add(out: Out, x: Array, dim: int, index: Array, source: Array, alpha: Operand) -> Array:
    update = source * as_array(alpha, x.dtype)
    width = product(replaced(x.shape, dim, ONE)).constant if x.rank else 1
    if x.dtype.is_float and width is not None and width < 16:
        update = update.cast(x.dtype)  # eager fuses the product only in whole vectors
    return _write_slices(Combiner.SUM, x, dim, index, update, "index_add")


@lowering("index_copy")
def index_copy(out: Out, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _write_slices(Combiner.SET, x, dim, index, source, "index_copy")


@lowering("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(out: Out, x: Array, dim: int, index: Array, value: Operand) -> Array:
    """Unlike `index_copy`, this takes negative indices."""
    x, index = _at_least_1d(x), _at_least_1d(index)
    _, steps = loops(x.shape, index.shape)
    places = {dim % x.rank: in_range(index, x.shape[dim], "index_fill", wrap=True)[steps]}
    return scatter(Combiner.SET, x, index.shape, as_array(value, x.dtype).value, places)


@lowering("max_unpool2d", "max_unpool3d")
def max_unpool(out: Out, x: Array, indices: Array, size: Sequence[Any], *options: Any) -> Array:
    planes, pooled = x.shape[: -len(size)], x.shape[-len(size) :]
    zeros = as_array(0, x.dtype).broadcast((*planes, product(size)))
    at, steps = loops(zeros.shape, pooled)
    place = in_range(indices, zeros.shape[-1], "max_unpool")[(*at[:-1], *steps)]
    return scatter(Combiner.SET, zeros, pooled, x[(*at[:-1], *steps)], {len(planes): place})


def _write_slices(
    combiner: Combiner, x: Array, dim: int, index: Array, source: Array, op: str
) -> Array:
    x, index, source = map(_at_least_1d, (x, index, source))
    at, (step,) = loops(x.shape, index.shape)
    places = {dim % x.rank: in_range(index, x.shape[dim], op)[[step]]}
    return scatter(combiner, x, index.shape, source[replaced(at, dim, step)], places)


def _advanced(
    x: Array, indices: Sequence[Array | None], op: str
) -> tuple[dict[int, Array], Shape, int]:
    """NumPy's rules: each indexed dim's positions, their shape, and where in the result it goes."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    shape = broadcast_shapes(*(index.shape for index in given.values()))
    places = {
        dim: in_range(index, x.shape[dim], op, wrap=True).broadcast(shape)
        for dim, index in given.items()
    }
    adjacent = max(given) - min(given) + 1 == len(given)
    return places, shape, min(given) if adjacent else 0


def _at_least_1d(x: Array) -> Array:
    return x if x.rank else x.reshape([1])
