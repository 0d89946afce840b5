"""Statistics of the memory that npu tensors hold. Nothing more is reserved for them."""

from npucc.npu.memory import Allocation
from npucc.npu.module.devices import DeviceLike, get_device_properties
from npucc.runtime.memory import release_idle

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
]


def memory_allocated(device: DeviceLike = None) -> int:
    return Allocation.total_bytes


def max_memory_allocated(device: DeviceLike = None) -> int:
    return Allocation.peak_bytes


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    Allocation.peak_bytes = Allocation.total_bytes


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
empty_cache = release_idle


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes of the host's memory that no npu tensor holds, and all of them."""
    total = get_device_properties(device).total_memory
    return max(total - memory_allocated(), 0), total


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    amounts = {"current": memory_allocated(), "peak": max_memory_allocated()}
    return {
        f"{kind}_bytes.all.{moment}": amount
        for kind in ("active", "allocated", "requested", "reserved")
        for moment, amount in amounts.items()
    } | {"num_alloc_retries": 0, "num_ooms": 0}


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    free, total = mem_get_info(device)
    rows = {"allocated": memory_allocated(), "peak": max_memory_allocated()}
    rows |= {"free": free, "total": total}
    return "\n".join(f"{name:<10}{amount:>18,} B" for name, amount in rows.items())
