"""The `double-scans` pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from npucc.dialects import scalar
from npucc.dialects.stage import Combiner, Kind
from npucc.dialects.tensor import dense_strides
from npucc.dialects.tile import Statement, TileKernel, TileOp, own_element, replace_ops, scratch
from npucc.passes.base import TilePass


@dataclass(frozen=True)
class DoubleScans(TilePass):
    """Turns a scan that the target has no step for into maps, each of which reaches twice as far.

        scan %y[d0] <4> log_sum { %x[d0] }   ->   map %a[d0] <4> { %x[d0] }
                                                  map %b[d0] <4> { log_sum(%a[d0 - 1], %a[d0]) }
                                                  map %y[d0] <4> { log_sum(%b[d0 - 2], %b[d0]) }

    The schedule has cut such a scan into pieces of a static length.
    """

    extremes: bool = False
    """Whether to take running maxima and minima too."""

    def body(self, kernel: TileKernel) -> Iterable[Statement]:
        wanted = (Combiner.LOG_SUM, *(Combiner.MAX, Combiner.MIN) * self.extremes)
        return replace_ops(
            kernel.body,
            lambda op: _doubled(op) if op.kind is Kind.SCAN and op.combiner in wanted else [op],
        )


def _doubled(scan: TileOp) -> Iterator[TileOp]:
    (dim,), value = scan.along, scan.term
    step = replace(scan, kind=Kind.MAP, along=(), combiner=Combiner.SUM)
    strides = dense_strides(scan.parallel, scan.result.order)
    for level in range((scan.parallel[dim].hint - 1).bit_length()):
        before = replace(scratch(scan.parallel, value.dtype), strides=strides)
        yield replace(step, result=before, at=scan.axes, values=(value,))
        at = [index - 2**level * (n == dim) for n, index in enumerate(scan.axes)]
        identity = scan.combiner.identity(value.dtype)
        earlier = scalar.guarded([at[dim]], scalar.read(before, at), identity)
        value = scan.combiner.combine(earlier, own_element(before, scan.depth))
    yield replace(step, values=(value,))
