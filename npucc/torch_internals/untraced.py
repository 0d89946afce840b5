"""`torch.compiler.disable` without its wrapper, which would double the cost of a small call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from npucc.torch_internals import relying_on

Function = TypeVar("Function", bound=Callable[..., Any])

with relying_on("frame hooks"):
    _frames: Any = torch._C._dynamo.eval_frame
    _SKIP_ALL = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
    _set_strategy = _frames.set_code_exec_strategy


def untraced(function: Function) -> Function:
    """Dynamo breaks its graph at this function, and leaves it and all that it calls alone."""
    vars(function)["_torchdynamo_disable"] = True
    _set_strategy(function.__code__, _SKIP_ALL)
    return function
