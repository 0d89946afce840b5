"""Sees a float value as `(levels - zero) * scale + offset`, however that was spelled."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Tensor
from npucc.passes.analysis.softmax import seen_through
from npucc.passes.analysis.unpacking import NIBBLE

Limits = tuple[int, int]

BYTES = DType.I8, DType.U8
_WIDEST_ZERO = 256  # one that may be further from zero could overflow a sum
_DEEPEST = 12  # ops that are followed to bound an integer


@dataclass(frozen=True)
class Dequantized:
    """`(levels - zero) * scale + offset`, on the axes of the stage that holds the value.

    The three factors read smaller tensors than the levels do. Roundings to 16 bits between the
    steps are left out, so this is never less exact than the value as it was written.
    """

    levels: Scalar
    """An i32 that a byte holds. It is a read wherever the program stores the integers."""
    limits: Limits
    zero: Scalar
    """An integer if it was made from one, and otherwise a float."""
    scale: Scalar
    offset: Scalar

    @property
    def dtype(self) -> DType:
        """The kind of byte that holds the levels."""
        stored = self.levels.detail.tensor.dtype if self.levels.op == "read" else None
        if stored in (DType.I8, DType.U8):
            return stored
        return DType.I8 if self.limits[1] <= DType.I8.highest else DType.U8

    @property
    def factor_axes(self) -> frozenset[int]:
        """The axes along which the zero, the scale or the offset varies."""
        return scalar.axes_used(scalar.walk(self.zero, self.scale, self.offset))

    @property
    def stored_in(self) -> set[Tensor]:
        return {node.detail.tensor for node in scalar.walk(self.levels) if node.op == "read"}

    @property
    def fits_a_nibble(self) -> bool:
        return self.limits[1] - self.limits[0] <= NIBBLE

    def divisors_of(self, position: int) -> list[int]:
        """What its factors' indices divide an axis by: the lengths of their groups."""
        nodes = scalar.walk(self.zero, self.scale, self.offset)
        found = (x for node in nodes for index in node.indices for x in index.quotients)
        return [each.divisor.constant or 1 for each in found if position in each.dividend.axes]

    def shift_into(self, dtype: DType) -> int:
        """What to add to the levels for this kind of byte to hold them."""
        low, high = self.limits
        return -128 if high > dtype.highest else 128 if low < dtype.lowest else 0

    def shifted(self, shift: int) -> Dequantized:
        """The same value, with this added to the levels and to the zero."""
        zero = self.zero + shift if shift else self.zero
        if self.zero.op == "const":
            zero = scalar.const(self.zero.detail + shift, self.zero.dtype)
        limits = self.limits[0] + shift, self.limits[1] + shift
        return replace(self, levels=self.levels + shift, limits=limits, zero=zero)

    def at(self, axes: Mapping[int, Index]) -> Dequantized:
        return self.map_scalars(lambda value: scalar.substitute(value, axes))

    @property
    def value(self) -> Scalar:
        value = (self.levels.cast(DType.F32) - self.zero.cast(DType.F32)) * self.scale
        return value if is_zero(self.offset) else value + self.offset

    def map_scalars(self, change: Callable[[Scalar], Scalar]) -> Dequantized:
        levels, *factors = map(change, (self.levels, self.zero, self.scale, self.offset))
        return Dequantized(levels, self.limits, *factors)


class Dequantizations:
    """What is known of a graph's values, through its views, casts and stored maps."""

    def __init__(self, graph: Graph) -> None:
        self._producers = graph.producers
        self.results: dict[Tensor, Dequantized] = {}
        """The maps that dequantize, each on its own axes."""
        for stage in graph.stages:
            if stage.kind is Kind.MAP and stage.result.dtype.is_float:
                is_near = not self.results.keys().isdisjoint(stage.operands)
                is_near = is_near or any(node.op == "cast" for node in stage.nodes)
                if is_near and (found := self.of(stage.term)):
                    self.results[stage.result] = found

    def of(self, value: Scalar, depth: int = _DEEPEST) -> Dequantized | None:
        if value.dtype is not DType.F32 or depth == 0:
            return None
        match value.op, value.args:
            case "read", () if value.detail.tensor in self.results:
                axes, guards = dict(enumerate(value.detail.indices)), value.detail.guards
                return self.results[value.detail.tensor].map_scalars(
                    lambda each: scalar.protected(scalar.substitute(each, axes), guards)
                )
            case "cast", [integer] if integer.dtype.is_integer:
                return self._of_integer(integer)
            case "narrow", [exact]:
                return self.of(exact, depth - 1)
            case "select", [inside, chosen, fill] if is_zero(fill) and not _largest_read(inside):
                found = self.of(chosen, depth - 1)
                return found and self._padded(found, inside)
            case (("mul" | "add" | "div" | "sub"), [first, second]):
                orders = [(first, second), (second, first)][: 1 + (value.op in ("mul", "add"))]
                for main, other in orders:
                    found = self.of(main, depth - 1)
                    if found and (factor := self._factor(other, found.levels)) is not None:
                        return _combined(found, value.op, factor)
        return None

    def limits(self, value: Scalar, depth: int = _DEEPEST) -> Limits:
        """Bounds on an integer."""
        stored = value.detail.tensor.dtype if value.op == "read" else value.dtype
        dtype = value.detail if value.op == "narrow" else stored
        whole = int(dtype.lowest), int(dtype.highest)
        if value.op == "const":
            return value.detail, value.detail
        if depth == 0:
            return whole
        source = self._producers.get(value.detail.tensor) if value.op == "read" else None
        if source is not None and source.kind is Kind.MAP:
            found: Limits | None = self.limits(source.term, depth - 1)
        else:
            integers = [arg for arg in value.args if arg.dtype.is_integer and value.op != "read"]
            found = limits_of(value.op, [self.limits(arg, depth - 1) for arg in integers])
        return found if found and _is_within(found, dtype) else whole

    def has_small_zero(self, form: Dequantized) -> bool:
        """Whether its zero is an integer that sums of levels can be corrected for in int32."""
        return form.zero.dtype.is_integer and max(map(abs, self.limits(form.zero))) <= _WIDEST_ZERO

    def _of_integer(self, value: Scalar) -> Dequantized | None:
        levels, zero = self._unwidened(value), scalar.const(0, DType.I32)
        source = seen_through(levels, self._producers)
        if not _is_byte(levels) and source.op == "sub":
            first = self._unwidened(source.args[0])
            if (second := self._factor(source.args[1], first)) is not None:
                levels, zero = first, second
        limits = self.limits(levels)
        if not _largest_read(levels) or not any(_is_within(limits, t) for t in BYTES):
            return None
        one, nothing = scalar.const(1, DType.F32), scalar.const(0, DType.F32)
        return Dequantized(levels.cast(DType.I32), limits, zero, one, nothing)

    def _unwidened(self, value: Scalar) -> Scalar:
        """The integer that `value` is a wider copy of."""
        while not _is_byte(value):
            source = seen_through(value, self._producers)
            if source.op == "narrow" and _is_within(self.limits(source.args[0]), source.detail):
                (source,) = source.args
            if source.op == "cast" and source.args[0].dtype is DType.I32:
                (source,) = source.args
            if source is value or source.op not in ("read", "sub"):
                break
            value = source
        return value

    def _factor(self, value: Scalar, levels: Scalar) -> Scalar | None:
        """`value` without its broadcasts, if it is coarser than the levels."""
        for _ in range(_DEEPEST):
            size = _largest_read(value)
            shrunk = scalar.rewrite(value, self._unbroadcast)
            if shrunk is value or _largest_read(shrunk) > size:
                break
            value = shrunk
        return value if _largest_read(value) < max(2, _largest_read(levels)) else None

    def _unbroadcast(self, node: Scalar) -> Scalar:
        source = seen_through(node, self._producers)
        moves = all(each.op in ("read", "const", "cast", "narrow") for each in scalar.walk(source))
        return source if moves else node

    def _padded(self, found: Dequantized, inside: Scalar) -> Dequantized | None:
        """Zeros around a tensor are levels at its zero point."""
        if not found.zero.dtype.is_integer or not is_zero(found.offset):
            return None
        if found.factor_axes & scalar.axes_used(scalar.walk(inside)):
            return None
        low, high = _hull([found.limits, self.limits(found.zero)])
        if not _is_within((low, high), found.dtype):
            return None
        levels = scalar.select(inside, found.levels, found.zero.cast(DType.I32))
        factors = found.map_scalars(_unguarded)
        return replace(factors, levels=levels, limits=(low, high))


def is_zero(value: Scalar) -> bool:
    return value.op == "const" and value.detail == 0


def _combined(found: Dequantized, op: str, factor: Scalar) -> Dequantized:
    if op in ("mul", "div"):
        offset = found.offset if is_zero(found.offset) else scalar.apply(op, found.offset, factor)
        return replace(found, scale=scalar.apply(op, found.scale, factor), offset=offset)
    if op == "sub" and found.scale is scalar.const(1, DType.F32) and is_zero(found.zero):
        return replace(found, zero=_as_integer(factor))
    signed = factor if op == "add" else -factor
    return replace(found, offset=signed if is_zero(found.offset) else found.offset + signed)


def _as_integer(value: Scalar) -> Scalar:
    """The integer that a float was made from, if there is one."""
    if value.op == "const" and abs(value.detail) <= DType.I16.highest and value.detail % 1 == 0:
        return scalar.const(value.detail, DType.I32)
    source = value.args[0] if value.op == "narrow" else value
    is_cast = source.op == "cast" and source.args[0].dtype.is_integer
    return source.args[0] if is_cast and (source is value or _is_byte(source.args[0])) else value


def _unguarded(value: Scalar) -> Scalar:
    return scalar.map_accesses(value, lambda access: replace(access, guards=()))


def _is_byte(value: Scalar) -> bool:
    return value.op == "read" and value.detail.tensor.dtype in BYTES


def _largest_read(value: Scalar) -> int:
    reads = (node.detail for node in scalar.walk(value) if node.op == "read")
    return max((max(1, access.tensor.volume.hint) for access in reads), default=0)


def _is_within(limits: Limits, dtype: DType) -> bool:
    return dtype.lowest <= limits[0] and limits[1] <= dtype.highest


def _hull(parts: Iterable[Limits]) -> Limits:
    lows, highs = zip(*parts)
    return min(lows), max(highs)


def limits_of(op: str, args: list[tuple[Any, Any]]) -> Limits | None:
    """Bounds on an op's exact result, from those on its arguments."""
    match op, args:
        case (("cast" | "narrow" | "select"), [_, *_]):
            return _hull(args)
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "max", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "min", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "and", _ if masks := [high for low, high in args if low >= 0]:
            return 0, min(masks)
        case "shr", [(a, b), (c, _)]:
            return min(0, a >> max(0, c)), max(0, b >> max(0, c))
    return None
