"""Rough costs of scalar ops, stages and kernels."""

from __future__ import annotations

from collections.abc import Iterable

from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, total
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage

# In vector instructions. Anything else costs one.
_OP_COSTS = {
    **dict.fromkeys(("const", "read", "holds", "bitcast"), 0),
    **dict.fromkeys(("div", "sqrt"), 6),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf", "atan"), 16),
    **dict.fromkeys(("pow", "sin", "cos", "atan2", "rem"), 40),
}
_POINTS_PER_CYCLE = 16  # for each instruction: two vector pipes of eight lanes


def instructions(nodes: Iterable[Scalar]) -> int:
    """The arithmetic that computing `nodes` once takes, not counting loads."""
    return sum(_OP_COSTS.get(node.op, 1) for node in nodes)


def point_cost(stage: Stage) -> int:
    """The instructions spent on one point of the stage, loads and the store included."""
    if stage.kind is Kind.CONTRACT:
        return 1
    serial = stage.kind in (Kind.SCAN, Kind.SCATTER)
    return (instructions(stage.nodes) + len(stage.reads) + 1) * (8 if serial else 1)


def work(kernel: Graph) -> Index:
    """About how many cycles the kernel takes on one CPU core."""
    compute = total(stage.volume * point_cost(stage) for stage in kernel.stages)
    stored = total(kernel.producers[tensor].stored_bytes for tensor in kernel.outputs)
    return (compute + stored) // _POINTS_PER_CYCLE
