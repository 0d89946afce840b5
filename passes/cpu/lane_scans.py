"""Scans along the lanes of a vector."""

from __future__ import annotations

from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner
from npucc.dialects.tile import TileOp
from npucc.passes.cpu.evaluator import BodyEmitter, given


def scans_in_lanes(scan: TileOp) -> bool:
    """Whether the order of its points is of no account. Singles are summed in double precision."""
    is_wide_sum = scan.combiner is Combiner.SUM and scan.result.dtype is DType.F32
    return is_wide_sum or scan.result.dtype.is_integer


def scanned(
    evaluator: BodyEmitter, combiner: Combiner, state: Scalar, term: Scalar
) -> tuple[Scalar, Scalar]:
    """The results for a vector of points, and the next state, which need not wait for them."""
    builder, lanes = evaluator.builder, evaluator.lanes
    values = evaluator.values([term.cast(state.dtype), combiner.identity(state.dtype)])
    total, nothing = (builder.broadcast(value, lanes) for value in values)
    nothing = builder.reloaded(nothing)  # known zeros give `vexpand`, which is slow on AMD
    for distance in (2**level for level in range(lanes.bit_length() - 1)):
        earlier = builder.shuffle(nothing, total, range(lanes - distance, 2 * lanes - distance))
        total = evaluator.value(combiner.combine(given(total), given(earlier)))
    last = builder.shuffle(total, total, [lanes - 1] * lanes)
    results = combiner.combine(state, given(total)).cast(term.dtype)
    return results, combiner.combine(state, given(last))
