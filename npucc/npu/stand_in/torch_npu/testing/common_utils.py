"""Random test tensors and decorators that choose devices."""

import unittest
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from npucc.npu import module as npu


def get_npu_device() -> str:
    return f"npu:{npu.current_device()}"


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str = "npu"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same uniform values on the CPU and the device. `item` is [dtype, format, shape]."""
    dtype, _, shape = item[:3]
    values = torch.from_numpy(np.asarray(np.random.uniform(minValue, maxValue, shape), dtype))
    return values, values.to(device)


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[..., Any]:
    """Skip a test that is meant for other chips."""
    name = npu.get_device_name()
    return unittest.skipUnless(name.rstrip("234") in supported_devices, f"not meant for the {name}")


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[..., Any]:
    """The stand-in does not depend on the toolkit, so no version of it is too old."""
    return lambda test: test
