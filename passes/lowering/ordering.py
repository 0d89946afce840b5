"""Sorting, and the elements of given ranks. Equal elements keep their order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, ZERO, Index, axes_of, within
from npucc.dialects.stage import Combiner, Kind
from npucc.passes.lowering.array import Array, Int, as_array, emit, replaced, where
from npucc.passes.lowering.indexing import lookup
from npucc.passes.lowering.keys import Order, places_along
from npucc.passes.lowering.reductions import scan
from npucc.passes.lowering.registry import Out, lowering

Found = tuple[Array, Array]
"""Values, and the places that they came from."""

_GROUP_SIZES = (32, 16, 8)
_FEW_CANDIDATES = 1024
_CHUNK_SIZES = range(2048, 255, -16)
_LONG_ROW = 2**15
_SHORT_ROW = 256  # sorting one costs less than choosing from it in two rounds


def sorted_words(words: Sequence[Array]) -> list[Array]:
    """The records that these words make, in rising order along the last dim."""
    shape = words[0].shape
    if shape[-1] in (0, 1):
        return list(words)
    values = (word[axes_of(shape, first=1)] for word in words)
    result = emit(
        Kind.SORT, (Index.of(len(words)), *shape), DType.I32, *values, along=(0, len(shape))
    )
    return [result.view(shape, lambda *at, n=n: (Index.of(n), *at)) for n in range(len(words))]


def sorted_values(x: Array) -> Array:
    """In rising order along the last dim. With no places to keep, -0.0 comes before 0.0."""
    order = Order(x.dtype)
    # A sign goes into its key, which moves one further from zero.
    key = order.key(x) - (order.sign(x).cast(order.bits) * ~x.isnan() << order.spare_bits)
    key = order.from_words(sorted_words(order.words(key)))
    sign = (key < 0).cast(order.bits) if x.dtype.is_float else as_array(0, order.bits)
    return order.value(key + (sign << order.spare_bits), sign)


def _sorted(x: Array, order: Order, tag: Array | None = None) -> Found:
    tag = order.tag(x, places_along(x)) if tag is None else tag
    *words, tag = sorted_words([*order.words(order.key(x)), tag])
    return order.value(order.from_words(words), tag), tag >> 1


def _first(x: Array, order: Order, count: Index) -> Found:
    """The first few elements in this order, along the last dim.

    They all lie in the groups of neighbours whose own first elements come first. So a long row
    takes one pass to find those, and only short ones are sorted.
    """
    *rows, length = x.shape
    ratio = length.hint // count.constant if count.constant and length.hint >= _SHORT_ROW else 0
    sizes = [n for n in _GROUP_SIZES if n * n <= 2 * ratio]
    if not sizes:
        values, places = (each.along(-1, count, lambda n: n) for each in _sorted(x, order))
        return values, places

    size = next((n for n in sizes if n * count.hint <= _FEW_CANDIDATES), sizes[-1])
    # A dynamic row may turn out to have too few groups of its own.
    shape = (*rows, length.ceil_div(size) + count * (length.constant is None), Index.of(size))
    *at, group, member = axes_of(shape)
    place = group * size + member
    padded = scalar.guarded(within(place, length), x[(*at, place)], order.last)
    groups = Array(shape, x.dtype, padded).stored()
    leaders = order.key(groups).reduce(Combiner.MIN, -1).reshape(shape[:-1])
    chosen = _first(leaders, Order(order.bits), count)[1].stored()

    shape = (*rows, count, Index.of(size))
    *at, rank, member = axes_of(shape)
    number = chosen[(*at, rank)]
    members = Array(shape, x.dtype, lookup(groups, (*at, number, member))).stored()
    origins = Array.of(shape, number * size + scalar.index_value(member, DType.I32))
    tag = order.tag(members, origins).stored()
    flat = (*rows, count * size)
    found = _sorted(members.reshape(flat), order, tag.reshape(flat))
    values, places = (each.along(-1, count, lambda n: n) for each in found)
    return values, places


def _along(x: Array, dim: int, find: Callable[[Array], Found]) -> Found:
    """What `find` gives for the last dim, for any one."""
    x = x if x.rank else x.reshape([1])
    dims = [*(each for each in range(x.rank) if each != dim % x.rank), dim % x.rank]
    back = [dims.index(each) for each in range(x.rank)]
    values, places = find(x.permute(dims))
    return values.permute(back), places.permute(back)


def _at(x: Array, place: Int | Array) -> Array:
    """One element of each row. A place that is data is in range."""
    if not isinstance(place, Array):
        return x.along(-1, ONE, lambda _: Index.of(place))
    return Array(place.shape, x.dtype, _looked_up(x, place))


def _looked_up(x: Array, place: Array) -> scalar.Scalar:
    """`x` is computed from stored rows, of which only one element each is then decoded."""
    last = x.rank - 1

    def at_place(node: scalar.Scalar) -> scalar.Scalar:
        if node.op != "read" or last not in node.detail.axes:
            return node
        return scalar.read(node.detail.tensor, replaced(node.detail.indices, -1, place.value))

    return scalar.rewrite(x.value, at_place)


@lowering("sort")
def sort(out: Out, x: Array, dim: int, descending: bool) -> Found:
    return _along(x, dim, lambda rows: _sorted(rows, Order(x.dtype, descending)))


lowering("sort.stable")(lambda out, x, stable, dim, descending: sort(out, x, dim, descending))


@lowering("topk")
def topk(out: Out, x: Array, k: Int, dim: int, largest: bool, sorted: bool) -> Found:
    return _along(x, dim, lambda rows: _first(rows, Order(x.dtype, largest), Index.of(k)))


@lowering("kthvalue")
def kthvalue(out: Out, x: Array, k: Int, dim: int, keepdim: bool) -> Found:
    def find(rows: Array) -> Found:
        values, places = _first(rows, Order(x.dtype), Index.of(k))
        return _at(values, k - 1), _at(places, k - 1)

    return _along(x, dim, find)


@lowering("median.dim")
def median_along(out: Out, x: Array, dim: int, keepdim: bool) -> Found:
    """The lower of two middles, or else the first NaN."""

    def find(rows: Array) -> Found:
        found = _sorted(rows, Order(x.dtype, nan_is_least=True))
        has_nan, middle = _at(found[0], ZERO).isnan(), (rows.shape[-1] - 1) // 2
        values, places = (where(has_nan, _at(each, ZERO), _at(each, middle)) for each in found)
        return values, places

    return _along(x, dim, find)


@lowering("nanmedian.dim")
def nanmedian_along(out: Out, x: Array, dim: int, keepdim: bool) -> Found:
    def find(rows: Array) -> Found:
        middle = _middle_of_numbers(rows)
        values, places = (_at(each, middle) for each in _sorted(rows, Order(x.dtype)))
        return values, places

    return _along(x, dim, find)


def _middle_of_numbers(rows: Array) -> Int | Array:
    if not rows.dtype.is_float or rows.shape[-1] == 1:
        return (rows.shape[-1] - 1) // 2
    numbers = (~rows.isnan()).cast(DType.I32).sum(-1)
    return ((numbers - 1).maximum(0) >> 1).stored()


@lowering("median")
def median(out: Out, x: Array) -> Array:
    return _of_all(x, lambda row, ordered: _unless_nan(ordered, (row.shape[0] - 1) // 2))


@lowering("nanmedian")
def nanmedian(out: Out, x: Array) -> Array:
    return _of_all(x, lambda row, ordered: _at(ordered, _middle_of_numbers(row)))


def _unless_nan(ordered: Array, place: Index) -> Array:
    last = _at(ordered, ordered.shape[-1] - 1)
    return where(last.isnan(), last, _at(ordered, place))


def _of_all(x: Array, choose: Callable[[Array, Array], Array]) -> Array:
    """`choose` gets the elements as one row, and that row in order."""
    # For integers, this is what eager's conversion of NaN gives on x86-64.
    of_none = math.nan if x.dtype.is_float else x.dtype.lowest * (x.dtype.bits > 16)
    if x.count() == 0:
        return as_array(of_none)
    row = x.reshape([x.count()])
    chosen = choose(row, sorted_values(row))
    return Array.of(chosen.shape, scalar.guarded([x.count() - 1], chosen.value, of_none))


@lowering("mode")
def mode(out: Out, x: Array, dim: int, keepdim: bool) -> Found:
    """The least of the commonest values, and its last place. No NaN equals another."""

    def find(rows: Array) -> Found:
        found = _sorted(rows, Order(x.dtype))
        if rows.shape[-1] == 1:
            return found
        values, rank = found[0], places_along(rows).cast(DType.I32)
        *at, last = rows.axes
        repeats = scalar.guarded([last - 1], values[(*at, last - 1)].eq(values.value), False)
        run = rank - scan(Combiner.MAX, where(Array.of(rows.shape, repeats), 0, rank), -1)
        end = where(run.eq(run.max(-1)), rank, DType.I32.highest).reduce(Combiner.MIN, -1)
        return _at(found[0], end), _at(found[1], end)

    return _along(x, dim, find)


def _running(x: Array, dim: int, descending: bool) -> Found:
    """The last in this order of the elements so far. A NaN is last, as is the later of equals."""
    if x.count(dim) == 1:
        return x, as_array(0)
    order, dim = Order(x.dtype, descending, nan_is_least=descending), dim % x.rank
    best, tag = _running_best(order.key(x), order.tag(x, places_along(x, dim)), dim)
    return order.value(best, tag), tag >> 1


def _running_best(key: Array, tag: Array, dim: int) -> Found:
    """The greatest key so far, and the greatest tag that it has had.

    A long row goes in chunks, which any core can take once it knows the best before them.
    """
    shape, length = key.shape, key.shape[dim]
    if length.hint < _LONG_ROW:
        best = scan(Combiner.MAX, key, dim)
        return best, scan(Combiner.MAX, where(key.eq(best), tag, 0), dim)
    size = next((n for n in _CHUNK_SIZES if length % n == 0), _CHUNK_SIZES[0])
    key, tag, inner = _chunked(key, dim, size), _chunked(tag, dim, size), dim + 1
    leader = key.max(inner)
    before = _running_best(leader, where(key.eq(leader), tag, 0).max(inner), dim)
    at = replaced(leader.axes, dim, leader.axes[dim] - 1)
    old_best, old_tag = (
        Array.of(leader.shape, scalar.guarded([at[dim]], each[at], each.dtype.lowest)).stored()
        for each in before
    )
    best = scan(Combiner.MAX, key.maximum(old_best), inner)
    tag = scan(Combiner.MAX, where(key.eq(best), tag, old_tag), inner)

    def place(*at: Index) -> tuple[Index, ...]:
        return *at[:dim], at[dim] // size, at[dim] % size, *at[inner:]

    return best.view(shape, place), tag.view(shape, place)


def _chunked(x: Array, dim: int, size: int) -> Array:
    """The last chunk is filled up with the least value."""
    shape = (*x.shape[:dim], x.shape[dim].ceil_div(size), Index.of(size), *x.shape[dim + 1 :])
    at = axes_of(shape)
    place = at[dim] * size + at[dim + 1]
    value = x[(*at[:dim], place, *at[dim + 2 :])]
    return Array.of(shape, scalar.guarded(within(place, x.shape[dim]), value, x.dtype.lowest))


lowering("cummax")(lambda out, x, dim: _running(x, dim, descending=False))
lowering("cummin")(lambda out, x, dim: _running(x, dim, descending=True))
