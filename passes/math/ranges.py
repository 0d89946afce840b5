"""Finds the arguments of exp that are never above zero, which need a third fewer instructions."""

import itertools
import math
from collections.abc import Iterable

from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.tensor import Access
from npucc.dialects.tile import TileOp

_MOST_AXES = 5


def at_most_zero(op: TileOp, earlier: Iterable[TileOp]) -> set[Scalar]:
    """Such arguments in `op`, given the ops that run before it in the same loop."""
    writers = {writer.result: writer for writer in earlier}

    def is_below_its_maximum(x: Scalar) -> bool:
        if x.op != "sub":
            return False
        value, top = x.args
        while top.op == "max" and value not in top.args:
            top = top.args[0]
        writer = writers.get(top.detail.tensor) if top.op == "read" else None
        return top.op == "max" or (writer is not None and _takes_maximum_of(writer, op, value, top))

    arguments = (node.args[0] for node in op.nodes if node.op == "exp")
    return {x for x in arguments if _sign(x, depth=4) < 0 or is_below_its_maximum(x)}


def _takes_maximum_of(writer: TileOp, reader: TileOp, value: Scalar, top: Scalar) -> bool:
    """Whether the writer visits the reader's very points, and combines `value` into `top`."""
    is_maximum = writer.kind is Kind.REDUCE and writer.combiner is Combiner.MAX
    if not is_maximum or not len(writer.axes) == len(reader.axes) <= _MOST_AXES:
        return False
    for order in itertools.permutations(zip(reader.extents, reader.axes)):
        if tuple(extent for extent, _ in order) == writer.extents:
            axes = {position: axis for position, (_, axis) in enumerate(order, writer.depth)}
            renamed = writer.substitute(axes)
            if (
                renamed.term is value
                and set(renamed.where) <= set(reader.where)
                and top.detail
                == Access(writer.result, tuple(at.substitute(axes) for at in writer.at))
            ):
                return True
    return False


def _sign(x: Scalar, depth: int) -> int:
    """1 if x is never below zero, -1 if it is never above, and 0 if that is not known."""
    if x.op == "const":
        return 1 if x.detail > 0 else -1
    if x.op in ("abs", "sqrt") or (x.op == "mul" and x.args[0] is x.args[1]):
        return 1
    if depth == 0 or x.op not in ("neg", "mul", "min"):
        return 0
    signs = [_sign(arg, depth - 1) for arg in x.args]
    if x.op == "min":
        return min(signs)
    return -signs[0] if x.op == "neg" else math.prod(signs)
