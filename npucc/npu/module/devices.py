"""The one device, and the chip that it stands for."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from npucc.dialects.targets import Target
from npucc.dynamo.regions import parse_target
from npucc.npu.memory import DEVICE, is_npu, require_device

__all__ = [
    "current_device",
    "device",
    "device_count",
    "get_device_name",
    "get_device_properties",
    "init",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "set_device",
    "synchronize",
    "target",
]

DeviceLike = torch.device | str | int | None

other_names: set[str] = set()  # device types that also mean npu here


def target() -> Target:
    """The target that `NPUCC_TARGET` names, or `cpu`."""
    return parse_target(os.environ.get("NPUCC_TARGET") or "cpu")


def init() -> None:
    """The device is ready as soon as it is registered."""


def is_available() -> bool:
    return True


is_initialized = is_available


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return DEVICE.index


def set_device(device: DeviceLike) -> None:
    if device is None or (isinstance(device, int) and device < 0):
        return
    chosen = torch.device("npu", device) if isinstance(device, int) else torch.device(device)
    if not is_npu(chosen) and chosen.type not in other_names:
        raise ValueError(f"expected an npu device, not {chosen}")
    require_device(chosen)


class device(nullcontext):
    """The context in which a device is the current one, as the only one always is."""

    def __init__(self, device: DeviceLike) -> None:
        super().__init__()
        set_device(device)


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name


def get_device_properties(device: DeviceLike = None) -> SimpleNamespace:
    """Scripts branch on these, so the `cpu` target stands in for the default chip."""
    set_device(device)
    chip = Target.parse("ascend910b") if target().architecture else target()
    return SimpleNamespace(
        name=chip.chip,
        vector_core_num=chip.core.count,
        cube_core_num=chip.kinds[-1].count,
        total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    )


def synchronize(device: DeviceLike = None) -> None:
    set_device(device)
