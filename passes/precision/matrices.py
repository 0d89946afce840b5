"""Quantizes linear layers and embedding tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.stage import Stage
from npucc.dialects.tensor import Access
from npucc.passes.lowering.array import Array, as_array, where
from npucc.passes.lowering.indexing import lookup
from npucc.passes.precision import rounding
from npucc.passes.precision.products import Candidates, Layer
from npucc.passes.precision.rotation import rotated
from npucc.passes.precision.rounding import SIGNED, Bytes

_WIDEST_BALANCE = 256.0  # between the mean squares of one input's weights and of all


class Matrices:
    """Rotates both operands along the depth, and gives each row of each its own scale.

    With `nibbles`, weights have four bits where their depth is whole groups. Tables never do.
    """

    def __init__(self, found: Candidates, form: Bytes, nibbles: bool) -> None:
        self._form = form
        tables = {access.tensor for access in found.lookups.values()}
        self._in_nibbles: dict[Hashable, list[Layer]] = defaultdict(list)
        for layer in found.layers.values() if nibbles else ():
            fits = not layer.is_convolution and layer.stage.reduced[0] % rounding.GROUP == 0
            if fits and layer.weight.tensor not in tables:
                self._in_nibbles[_identity(layer.activation.rows)].append(layer)
        self._activations: dict[Hashable, tuple[Array, Array | None]] = {}
        self._weights: dict[Hashable, tuple[Array, Array]] = {}

    def product(self, layer: Layer) -> Stage:
        rows = layer.activation.rows
        siblings = self._in_nibbles.get(_identity(rows), [])
        key = _identity(rows), layer in siblings
        if key not in self._activations:
            balance = _balance(siblings) if layer in siblings else None
            rows = rows.cast(DType.F32) if balance is None else rows * balance
            self._activations[key] = (
                rounding.through_bytes(rotated(rows), [-1], self._form),
                balance,
            )
        activation, balance = self._activations[key]
        if balance is None:
            stored, scale = self._in_bytes(layer.weight.rows)
            weight = (SIGNED.levels(stored) * scale).stored()
        else:
            weight = rounding.through_nibbles(rotated(layer.weight.rows / balance))
        return layer.multiplying(
            layer.activation.from_rows(activation), layer.weight.from_rows(weight)
        )

    def lookup(self, stage: Stage, access: Access) -> Stage:
        """It reads the bytes that a product with the same table reads, and rotates them back."""
        (row,), shape = stage.term.args, stage.result.shape
        if access != Access(access.tensor, access.indices[:1] + stage.axes[-1:], (), (0,)):
            return stage
        stored, scale = self._in_bytes(Array.reading(access.tensor))
        levels = lookup(stored, (row, stage.axes[-1])).cast(DType.F32)
        rows = Array.of(shape, levels * lookup(scale, (row, scale.axes[-1])))
        return replace(stage, values=(rotated(rows).value,))

    def _in_bytes(self, rows: Array) -> tuple[Array, Array]:
        if (key := _identity(rows)) not in self._weights:
            self._weights[key] = rounding.in_bytes(rotated(rows.cast(DType.F32)), [-1], SIGNED)
        return self._weights[key]


def _identity(rows: Array) -> tuple[Hashable, scalar.Scalar]:
    return rows.shape, rows.value


def _balance(layers: list[Layer]) -> Array:
    """For each input of these layers, a factor to move from its weights to the activations.

    It takes the weights' magnitudes halfway to being equal, so that large ones do not drown the
    small ones in their group.
    """
    squares = as_array(0.0)
    for rows in (layer.weight.rows.unsqueeze(0) for layer in layers):
        own = (rows * rows).sum(range(rows.rank - 1))
        squares += own.reshape(rows.shape[-1:])
    squares = squares.stored()
    ratio = squares / squares.mean()
    return where(ratio.isnan(), 1, ratio).maximum(1 / _WIDEST_BALANCE).sqrt().sqrt().stored()
