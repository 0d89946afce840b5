"""The `fold-positions` pass."""

from __future__ import annotations

from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import Index
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Stage
from npucc.passes.base import GraphPass

_SMALL = 2**31
_EXACT = 2**24  # in a float too


@dataclass(frozen=True)
class FoldPositions(GraphPass):
    """Turns a comparison of positions into a condition on the axes.

        map<8x8> { index(d1) - index(d0) <= 0 }   ->   map<8x8> { holds(d0 - d1) }

    Such a mask costs nothing to compute where it is read, and can bound a loop. A position that
    is compared with data is compared in 32 bits, which vector units do well.
    """

    def transform(self, graph: Graph) -> Graph:
        return graph.with_stages(map(_with_conditions, graph.stages))


def _with_conditions(stage: Stage) -> Stage:
    if all(node.op != "index" for node in stage.nodes):
        return stage
    return stage.map_values(lambda value: scalar.rewrite(value, _folded))


def _folded(node: Scalar) -> Scalar:
    if node.op in ("lt", "le"):
        low, high = map(_position, node.args)
        if low is not None and high is not None:
            return scalar.holds(high - low - (node.op == "lt"))
        for side, position in enumerate((low, high)):
            data = node.args[1 - side]
            if position is not None and _is_worth_narrowing(position, data):
                clamped = scalar.apply("min", scalar.apply("max", data, -_EXACT), _EXACT)
                pair = scalar.index_value(position, DType.I32), clamped.cast(DType.I32)
                return scalar.apply(node.op, pair[side], pair[1 - side])
    return node


def _is_worth_narrowing(position: Index, data: Scalar) -> bool:
    is_small = all(x.limit is not None and x.limit < _EXACT for x in (position, -position))
    is_spread = not position.axes <= scalar.axes_used(scalar.walk(data))
    return data.dtype is DType.I64 and is_small and is_spread


def _position(value: Scalar, depth: int = 6) -> Index | None:
    """The index that an integer is, if its arithmetic cannot wrap."""
    if not value.dtype.is_integer or depth == 0:
        return None
    if value.op == "index" or (value.op == "const" and abs(value.detail) < _SMALL):
        return Index.of(value.detail)
    if value.op not in ("cast", "add", "sub") or value.dtype is not DType.I64:
        return None
    first, last = (_position(value.args[n], depth - 1) for n in (0, -1))
    if first is None or last is None:
        return None
    return {"cast": first, "add": first + last, "sub": first - last}[value.op]
