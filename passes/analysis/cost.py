"""Rough costs of scalar ops and stages."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage

# In vector instructions. Anything else costs one.
_FUNCTION, _NATIVE = 16, 2
_OP_COSTS = {
    **dict.fromkeys(("const", "read", "holds", "bitcast", "masked", "bounded"), 0),
    **dict.fromkeys(("div", "sqrt"), 6),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf", "atan"), _FUNCTION),
    **dict.fromkeys(("pow", "sin", "cos", "atan2", "rem"), 40),
}


def instructions(nodes: Iterable[Scalar]) -> int:
    """The arithmetic that computing `nodes` once takes, not counting loads."""
    return sum(_OP_COSTS.get(node.op, 1) for node in nodes)


def point_cost(stage: Stage, native: Collection[str] = ()) -> int:
    """The instructions spent on one point of the stage, loads and the store included.

    `native` are the functions that the target has instructions for.
    """
    if stage.kind is Kind.CONTRACT:
        return 1
    serial = stage.kind in (Kind.SCAN, Kind.SCATTER)
    spared = sum(
        _FUNCTION - _NATIVE
        for node in stage.nodes
        if node.op in native and _OP_COSTS.get(node.op) == _FUNCTION
    )
    if stage.combiner.states > 1:  # the other states are small beside the last
        return _NATIVE + len(stage.reads) + 1
    body = instructions(stage.nodes) - spared + len(stage.reads) + 1
    if stage.kind is Kind.SORT:  # a network has half as many steps, of two instructions each
        return body + stage.extents[stage.along[1]].hint.bit_length() ** 2
    return body * (8 if serial else 1)
