"""When each op of a trace starts, on the pipes of one core, or of the three cores of a block."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from npucc.dialects.ascend.chip import DMA_LATENCY, FLAG_LATENCY
from npucc.runtime.simulator.costs import SCALAR_CYCLES
from npucc.runtime.simulator.tracing import Alternate, Drain, Step, Switch, TraceItem


@dataclass(slots=True)
class _Hazards:
    """The cycles at which a buffer's last write and last use end."""

    written: float = -FLAG_LATENCY
    used: float = -FLAG_LATENCY


@dataclass
class _Core:
    issued: float = 0
    """The cycle at which its scalar unit can issue another op."""
    ended: float = 0
    free: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    hazards: dict[int, _Hazards] = field(default_factory=lambda: defaultdict(_Hazards))
    other_copy: dict[int, _Hazards] = field(default_factory=lambda: defaultdict(_Hazards))


def schedule(
    trace: Sequence[TraceItem], cycles: Mapping[Step, float]
) -> Iterator[tuple[int, Step, float, float]]:
    """Each step with its core, the cycle at which it starts and that at which its work is done.

    As with the flags and barriers that Huawei's compiler inserts, an op waits for every earlier
    one on the same buffer, whichever parts they touch, unless both only read. On one core only
    its pipe waits. For a flag from the other kind of core the scalar unit waits, and so all do.
    """
    cores = [_Core(), _Core(), _Core()]
    number, core, mixed = 0, cores[0], any(isinstance(step, Switch) for step in trace)
    for step in trace:
        hazards = core.hazards
        if isinstance(step, Switch):
            number, core = step.core, cores[step.core]
            continue
        if isinstance(step, Alternate):
            at = step.buffer
            hazards[at], core.other_copy[at] = core.other_copy[at], hazards[at]
            continue
        if isinstance(step, Drain):
            core.issued = max(core.issued, core.ended) + SCALAR_CYCLES
            continue
        cost = step.cost
        if mixed and cost.transfer:
            for other in cores[:1] if number else cores[1:]:
                theirs = other.hazards[cost.transfer.argument]
                flag = theirs.used if cost.pipe == "store" else theirs.written
                core.issued = max(core.issued, flag + FLAG_LATENCY)
        pipe = "cube" if cost.pipe == "feed" else cost.pipe
        start = max(
            core.issued,
            core.free[pipe],
            *[hazards[buffer].written for buffer in step.reads],
            *[hazards[buffer].used for buffer in step.writes],
        )
        core.free[pipe] = done = start + cycles[step]
        if cost.transfer:
            done += DMA_LATENCY
        core.issued = done if cost.blocks else core.issued + SCALAR_CYCLES
        core.ended = max(core.ended, done)
        for buffer in step.reads:
            hazards[buffer].used = max(hazards[buffer].used, done)
        for buffer in step.writes:
            hazards[buffer].written = hazards[buffer].used = done
        yield number, step, start, done
