"""The passes that give a kernel the axes and loops that it is scheduled on."""

from __future__ import annotations

from npucc.dialects.targets import Target
from npucc.passes.base import GraphPass
from npucc.passes.schedule.merge_axes import MergeAxes
from npucc.passes.schedule.online_softmax import OnlineSoftmax


def loop_passes(target: Target) -> list[GraphPass]:
    return [MergeAxes(), OnlineSoftmax(target)]
