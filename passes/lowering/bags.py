"""`embedding_bag` and its gradients."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ONE, Index
from npucc.dialects.stage import Combiner
from npucc.passes.lowering.array import Array, Int, as_array, checked, loops, reduce, where
from npucc.passes.lowering.indexing import in_range, scatter, take
from npucc.passes.lowering.keys import places_along
from npucc.passes.lowering.reductions import scan
from npucc.passes.lowering.registry import Out, lowering
from npucc.passes.lowering.searching import places_in

_SUM, _MEAN, _MAX = range(3)
_OP = "embedding_bag"


@dataclass(frozen=True)
class _Bags:
    """`count` bags, which start at `offsets` in `indices`. One more offset ends the last."""

    indices: Array
    offsets: Array
    count: Index
    table_rows: Index
    padding: Int

    @cached_property
    def rows(self) -> Array:
        shape = self.indices.shape if self.size is None else (self.count, self.size)
        rows = in_range(self.indices.reshape(shape), self.table_rows, _OP)
        return rows.reshape(self.indices.shape)

    @cached_property
    def size(self) -> Index | None:
        """Of every bag, if they come from the rows of a matrix."""
        size = self.indices.count().exact_div(self.count)
        is_even = size is not None and self.offsets.formula == self.offsets.axes[0] * size
        return size if is_even else None

    @cached_property
    def _starts(self) -> Array:
        offsets, length = self.offsets.cast(DType.I64), self.indices.shape[0]
        (bag,) = offsets.axes
        rises = scalar.either(bag - 1, offsets[[bag - 1]] <= offsets.value, offsets.value.eq(0))
        valid = Array.of(offsets.shape, rises) & (offsets >= 0) & (offsets <= length)
        message = f"{_OP}: offsets must rise from zero, and stay within the indices"
        return where(checked(valid, message), offsets.cast(as_array(length + 1).dtype), 0).stored()

    @cached_property
    def _begun(self) -> Array:
        """For each index, how many bags start at it or before."""
        length = self.indices.shape[0]
        marks = _tally(self._starts, length + 1, as_array(1))
        return scan(Combiner.SUM, marks, 0).along(0, length, lambda at: at)

    @cached_property
    def owners(self) -> Array:
        """The bag of each index."""
        if self.size is not None:
            return Array.of(self.indices.shape, as_array(self.indices.axes[0] // self.size).value)
        return (self._begun.minimum(self.count) - 1).maximum(0).stored()

    @cached_property
    def is_counted(self) -> Array:
        counts = as_array(True).broadcast(self.indices.shape)
        if self.size is None and self.offsets.shape[0] != self.count:
            counts = self._begun <= self.count
        return counts if self.padding == -1 else counts & self.rows.ne(self.padding)

    def combined(self, combiner: Combiner, terms: Array) -> Array:
        """`terms` has a row for each index, and the result has one for each bag."""
        identity = Array.of((), combiner.identity(terms.dtype))
        terms = where(self.is_counted.unsqueeze(1), terms, identity)
        shape = (self.count, terms.shape[1])
        if self.size is not None:
            (bag, column), (member,) = loops(shape, [self.size])
            return reduce(combiner, shape, [self.size], terms[bag * self.size + member, column])
        return _spread(combiner, identity.broadcast(shape), self.owners, terms)

    def sizes(self) -> Array:
        """As a column."""
        if self.padding != -1:
            return self.combined(Combiner.SUM, as_array(1).broadcast((*self.indices.shape, ONE)))
        if self.size is not None:
            return as_array(self.size).broadcast((self.count, ONE))
        (bag, _), _ = loops((self.count, ONE), ())
        starts, last = self._starts, scalar.index_value(self.indices.shape[0], self._starts.dtype)
        end = scalar.guarded([starts.shape[0] - 2 - bag], starts[[bag + 1]], last)
        return Array.of((self.count, ONE), end - starts[[bag]])

    def first(self, is_candidate: Array) -> Array:
        """The table's row for each bag's first candidate. An empty bag gets any."""
        place = places_along(is_candidate, 0)
        found = self.combined(Combiner.MIN, where(is_candidate, place, place.dtype.highest))
        return take(self.rows, 0, found.minimum(self.indices.shape[0] - 1).maximum(0).stored())


def _spread(combiner: Combiner, start: Array, places: Array, terms: Array) -> Array:
    """`start`, with each row of `terms` combined into the one that `places` gives."""
    (_, column), (step,) = loops(start.shape, places.shape)
    return scatter(combiner, start, places.shape, terms[step, column], {0: places[[step]]})


def _tally(places: Array, length: Index, amounts: Array) -> Array:
    column = amounts.broadcast(places.shape).unsqueeze(1)
    zeros = as_array(0).broadcast((length, ONE))
    return _spread(Combiner.SUM, zeros, places, column).reshape([length])


@lowering("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(out: Out, table: Array, indices: Array, offsets: Array, *options: Any) -> list:
    """The bags, and for the gradient: each index's bag, the bags' sizes, and the rows of maxima."""
    _, mode, _, weights, _, padding = options
    bags = _Bags(indices, offsets, out.shape[0], table.shape[0], padding)
    elements, sizes = take(table, 0, bags.rows), bags.sizes()
    flat = sizes.reshape([bags.count])
    (bag,), _ = loops(out.shapes[2], ())
    winners = flat = Array.of(out.shapes[2], scalar.guarded([bags.count - 1 - bag], flat[[bag]], 0))
    if mode == _MAX:
        result, winners = (where(sizes > 0, each, 0) for each in _maxima(bags, table, elements))
    else:
        terms = elements if weights is None else elements * weights.unsqueeze(1)
        result = bags.combined(Combiner.SUM, terms)
        result = result / sizes.maximum(1) if mode == _MEAN else result
    owners = as_array(0) if 0 in out.shapes[1] else bags.owners
    return [result, owners, flat, winners if mode == _MAX else as_array(0)]


def _maxima(bags: _Bags, table: Array, elements: Array) -> tuple[Array, Array]:
    """And their rows. In eager a later element wins only if it is greater, which no NaN is."""
    best = bags.combined(Combiner.MAX, where(elements.isnan(), -math.inf, elements))
    winners = bags.first(elements.eq(take(best, 0, bags.owners)))
    leaders = bags.first(as_array(True).broadcast((*bags.indices.shape, ONE))).stored()
    leading = take(table, 0, leaders.reshape([bags.count]))
    return where(leading.isnan(), leading, best), where(leading.isnan(), leaders, winners)


@lowering("_embedding_bag_backward")
def embedding_bag_backward(
    out: Out, grad: Array, indices: Array, offsets: Array, *options: Any
) -> Array:
    _, sizes, winners, _, by_frequency, mode, _, weights, padding = options
    zeros = as_array(0, grad.dtype.compute).broadcast(out.shape)
    sizes = sizes.view((grad.shape[0], ONE), lambda bag, _: [bag])
    if mode == _MAX:
        (_, column), (bag,) = loops(out.shape, grad.shape[:1])
        share, rows = where(sizes > 0, grad, 0), in_range(winners, out.shape[0], _OP)
        places = {0: rows[bag, column]}
        return scatter(Combiner.SUM, zeros, grad.shape[:1], share[bag, column], places)
    bags = _Bags(indices, offsets, grad.shape[0], out.shape[0], padding)
    shares = take(grad / sizes.maximum(1) if mode == _MEAN else grad, 0, bags.owners)
    shares = shares if weights is None else shares * weights.unsqueeze(1)
    total = _spread(Combiner.SUM, zeros, bags.rows, where(bags.is_counted.unsqueeze(1), shares, 0))
    return total / _frequencies(bags).unsqueeze(1) if by_frequency else total


def _frequencies(bags: _Bags) -> Array:
    """Eager divides the n-th row in use by how often the n-th of the sorted indices occurs."""
    counts = _tally(bags.rows, bags.table_rows, as_array(1)).stored()
    ranks = scan(Combiner.SUM, counts.minimum(1), 0) - 1
    rows = places_in(scan(Combiner.SUM, counts, 0), ranks, right=True)
    return take(counts, 0, rows.minimum(bags.table_rows - 1).stored()).maximum(1)


@lowering("_embedding_bag_per_sample_weights_backward")
def weights_backward(
    out: Out, grad: Array, table: Array, indices: Array, offsets: Array, *options: Any
) -> Array:
    bags = _Bags(indices, offsets, grad.shape[0], table.shape[0], options[-1])
    products = (take(grad, 0, bags.owners) * take(table, 0, bags.rows)).sum(1)
    return where(bags.is_counted.unsqueeze(1), products, 0)
