"""`torch.npu`: what torch and scripts ask of a device's module. Every op is synchronous."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from npucc.dialects.targets import Target
from npucc.npu.memory import DEVICE, Allocation, is_npu, require_device
from npucc.runtime.memory import release_idle

DeviceLike = torch.device | str | int | None

default_generator = torch.Generator()
default_generator.manual_seed(torch.initial_seed())

config = SimpleNamespace(allow_internal_format=False)
amp = SimpleNamespace(
    autocast=partial(torch.amp.autocast, "npu"), GradScaler=partial(torch.amp.GradScaler, "npu")
)


def target() -> Target:
    """The target that `NPUCC_TARGET` names, or `cpu`."""
    return Target.parse(os.environ.get("NPUCC_TARGET") or "cpu")


def is_available() -> bool:
    return True


is_initialized = is_bf16_supported = is_available


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return DEVICE.index


def set_device(device: DeviceLike) -> None:
    if device is None or (isinstance(device, int) and device < 0):
        return
    chosen = torch.device("npu", device) if isinstance(device, int) else torch.device(device)
    if not is_npu(chosen):
        raise ValueError(f"expected an npu device, not {chosen}")
    require_device(chosen)


@contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    set_device(device)
    yield


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name


def get_device_properties(device: DeviceLike = None) -> SimpleNamespace:
    """Scripts branch on these, so the `cpu` target stands in for the default chip."""
    set_device(device)
    chip = target() if target().chip else Target.parse("ascend910b")
    return SimpleNamespace(
        name=chip.chip,
        vector_core_num=chip.cores,
        cube_core_num=chip.cores // 2,
        total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    )


def synchronize(device: DeviceLike = None) -> None:
    set_device(device)


def memory_allocated(device: DeviceLike = None) -> int:
    return Allocation.total_bytes


def max_memory_allocated(device: DeviceLike = None) -> int:
    return Allocation.peak_bytes


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    Allocation.peak_bytes = Allocation.total_bytes


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
empty_cache = release_idle


def set_option(options: dict[str, str]) -> None:
    """These tune Huawei's own compiler, which the device does not use."""


def set_compile_mode(jit_compile: bool = False) -> None:
    """Every op is compiled for its shapes in either mode."""


def use_compatible_impl(enabled: bool) -> None:
    """Every op follows torch's own semantics either way."""


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed(seed: int) -> None:
    default_generator.manual_seed(seed)


manual_seed_all = manual_seed
seed = seed_all = default_generator.seed
initial_seed = default_generator.initial_seed


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return default_generator.get_state()


def set_rng_state(state: torch.Tensor, device: DeviceLike = None) -> None:
    default_generator.set_state(state)


def current_stream(device: DeviceLike = None) -> torch.Stream:
    set_device(device)
    return torch.accelerator.current_stream()


default_stream = current_stream
Stream = partial(torch.Stream, DEVICE)


@contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    yield


def set_stream(stream: torch.Stream) -> None:
    """There is one stream."""


class Event:
    """A moment on the host's clock."""

    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._seconds: float | None = None

    def record(self, stream: torch.Stream | None = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        """In milliseconds."""
        if self._seconds is None or end._seconds is None:
            raise RuntimeError("both events must be recorded first")
        return 1000 * (end._seconds - self._seconds)

    def query(self) -> bool:
        return True

    def wait(self, stream: torch.Stream | None = None) -> None:
        """What was recorded has already happened."""

    synchronize = wait
