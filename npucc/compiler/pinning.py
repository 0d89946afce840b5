"""Narrows a captured graph to one value of a dynamic size."""

from npucc.capture import Captured
from npucc.passes.lowering.pin_size import PinSize
from npucc.passes.runner import run_passes


def pin_at_one(captured: Captured, number: int) -> None:
    with captured.module.context:
        run_passes(captured.module, [PinSize(number)])
