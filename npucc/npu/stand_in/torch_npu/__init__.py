"""npucc's stand-in for Huawei's `torch_npu`, with its names and defaults."""

from typing import Any

import torch

from npucc.npu import module as npu

from . import attention, experts, formats, layers, optim, profiler, quantization  # noqa: F401
from .formats import Format, empty_with_format, get_npu_format, npu_format_cast_  # noqa: F401
from .registry import FUNCTIONS

__version__ = torch.__version__.partition("+")[0]

globals().update(FUNCTIONS)
npu.make_importable_as(f"{__name__}.npu")


def __getattr__(name: str) -> Any:
    raise AttributeError(f"npucc's stand-in for torch_npu has no {name!r}")
