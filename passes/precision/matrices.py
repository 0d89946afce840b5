"""Quantizes linear layers and embedding tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from npucc.dialects.dtypes import DType
from npucc.dialects.stage import Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access
from npucc.passes.lowering.array import Array, as_array, where
from npucc.passes.lowering.indexing import lookup
from npucc.passes.precision import rounding
from npucc.passes.precision.products import Candidates, Layer, Statistics
from npucc.passes.precision.rotation import rotated
from npucc.passes.precision.rounding import SIGNED, Forms

_WIDEST_BALANCE = 256.0  # between the mean square of one channel and that of all


@dataclass(frozen=True)
class _Scheme:
    """How the layers that read one activation make its rows, and their weights' rows, even."""

    activation: Hashable
    nibbles: bool
    statistics: Statistics | None
    is_even: bool = False
    """Whether its rows are taken as they are."""

    @property
    def rotates(self) -> bool:
        return self.nibbles or (self.statistics is None and not self.is_even)


@dataclass(frozen=True)
class _Input:
    """`rounded` stands for `(x - centre) * balance`, rotated if the scheme says so."""

    rounded: Array
    centre: Array | None
    balance: Array | None


class Matrices:
    """Gives each row of each operand one scale, once no few of its elements dwarf the others.

    With `nibbles`, weights have four bits where their depth is whole groups. Tables never do.
    A unit that takes whole matrices cannot scale groups, so it multiplies those in bfloat16.
    """

    def __init__(self, found: Candidates, forms: Forms, nibbles: bool, target: Target) -> None:
        self._forms, self._rotated = forms, partial(rotated, shortest_run=target.core.shortest_run)
        self._scales_groups = not any(unit.takes_matrices for unit in target.units)
        tables = {access.tensor for access in found.lookups.values()}
        self._schemes: dict[Layer, _Scheme] = {}
        self._layers: dict[_Scheme, list[Layer]] = defaultdict(list)
        first: dict[_Scheme, _Scheme] = {}  # so that one copy of the statistics serves all
        for layer in (each for each in found.layers.values() if not each.is_convolution):
            (depth,), is_table = layer.stage.reduced, layer.weight.tensor in tables
            in_nibbles = nibbles and not is_table and depth % rounding.GROUP == 0
            scheme = _Scheme(_identity(layer.activation.rows), in_nibbles, None)
            # A rotation in runs costs more than it gains on means of rows, such as attention's.
            if target.core.shortest_run > 1 and not is_table and found.is_mixture(layer.activation):
                scheme = replace(scheme, is_even=True)
            if not is_table and (statistics := found.statistics(layer, depth)):
                scheme = first.setdefault(scheme, replace(scheme, statistics=statistics))
            self._schemes[layer] = scheme
            self._layers[scheme].append(layer)
        self._inputs: dict[_Scheme, _Input] = {}
        self._tables: dict[Hashable, tuple[Array, Array]] = {}

    def product(self, layer: Layer) -> Stage:
        scheme, rows = self._schemes[layer], layer.weight.rows
        given = self._input(scheme)
        if given.balance is None and not scheme.rotates:
            weight = rounding.through_bytes(rows, [-1], self._forms.weights)
        elif given.balance is None:
            stored, scale = self._table(rows)
            weight = (SIGNED.levels(stored) * scale).stored()
        elif scheme.nibbles:
            weight = rounding.through_nibbles(self._rotated(rows / given.balance))
            weight = weight if self._scales_groups else weight.cast(DType.BF16).stored()
        else:
            weight = rounding.through_bytes(rows / given.balance, [-1], self._forms.weights)
        operands = layer.activation.from_rows(given.rounded), layer.weight.from_rows(weight)
        missing = None if given.centre is None else (rows * given.centre).sum(-1)
        return layer.multiplying(
            *operands, None if missing is None else layer.weight.from_rows(missing)
        )

    def lookup(self, stage: Stage, access: Access) -> Stage:
        """It reads the bytes that a product with the same table reads, and rotates them back."""
        (row,), shape = stage.term.args, stage.result.shape
        if access != Access(access.tensor, access.indices[:1] + stage.axes[-1:], (), (0,)):
            return stage
        stored, scale = self._table(Array.reading(access.tensor))
        levels = lookup(stored, (row, stage.axes[-1])).cast(DType.F32)
        rows = Array.of(shape, levels * lookup(scale, (row, scale.axes[-1])))
        return replace(stage, values=(self._rotated(rows).value,))

    def _input(self, scheme: _Scheme) -> _Input:
        if scheme not in self._inputs:
            layers = self._layers[scheme]
            rows, centre, balance = layers[0].activation.rows, None, None
            rows = layers[0].activation.stored_rows() if scheme.rotates else rows
            if scheme.nibbles or scheme.statistics:
                balance = _halfway(_squares(layers))
            if scheme.statistics and balance is not None:
                centre, spread = scheme.statistics.means, scheme.statistics.spreads
                rows, balance = rows - centre, (balance / _halfway(spread * spread)).stored()
            rows = rows if balance is None else rows * balance
            rows = (
                self._rotated(rows, is_pinned=balance is not None)
                if scheme.rotates
                else rows.stored()
            )
            if scheme.nibbles and not self._scales_groups:
                rounded = rows.cast(DType.BF16).stored()
            else:
                rounded = rounding.through_bytes(rows, [-1], self._forms.signed)
            self._inputs[scheme] = _Input(rounded, centre, balance)
        return self._inputs[scheme]

    def _table(self, rows: Array) -> tuple[Array, Array]:
        if (key := _identity(rows)) not in self._tables:
            self._tables[key] = rounding.in_bytes(self._rotated(rows), [-1], self._forms.weights)
        return self._tables[key]


def _identity(rows: Array) -> Hashable:
    return rows.shape, rows.value


def _squares(layers: Sequence[Layer]) -> Array:
    """For each channel, the sum of the squares of the weights that it meets."""
    total = as_array(0.0)
    for rows in (layer.weight.rows.unsqueeze(0) for layer in layers):
        total += (rows * rows).sum(range(rows.rank - 1)).reshape(rows.shape[-1:])
    return total


def _halfway(squares: Array) -> Array:
    """What to divide each channel by to take all their magnitudes halfway to being equal."""
    squares = squares.stored()
    ratio = squares / squares.mean()
    return where(ratio.isnan(), 1, ratio).maximum(1 / _WIDEST_BALANCE).sqrt().sqrt().stored()
