"""Running maxima and minima along the lanes of a vector."""

from __future__ import annotations

from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner
from npucc.dialects.tile import TileOp
from npucc.passes.cpu.evaluator import BodyEmitter, given


def scans_in_lanes(scan: TileOp) -> bool:
    """Whether neither the order of its points nor taking one twice changes a result."""
    return scan.combiner in (Combiner.MAX, Combiner.MIN) and scan.result.dtype.is_integer


def scanned(
    evaluator: BodyEmitter, combiner: Combiner, state: Scalar, term: Scalar
) -> tuple[Scalar, Scalar]:
    """The results for a vector of points, and the next state, which need not wait for them."""
    builder, lanes = evaluator.builder, evaluator.lanes
    total = builder.broadcast(evaluator.value(term), lanes)
    for level in range(lanes.bit_length() - 1):
        earlier = builder.shuffle(total, total, [max(0, n - 2**level) for n in range(lanes)])
        total = evaluator.value(combiner.combine(given(total), given(earlier)))
    last = builder.shuffle(total, total, [lanes - 1] * lanes)
    return combiner.combine(state, given(total)), combiner.combine(state, given(last))
