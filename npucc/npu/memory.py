"""The device's memory: each npu storage points at the bytes of a CPU storage, its host.

Strides, offsets and aliasing are therefore real, and a tensor changes sides without a copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.fx.node import map_aggregate

from npucc.runtime.errors import UnsupportedError
from npucc.torch_internals import device_storage
from npucc.torch_internals.device_dispatch import kernel, without_autocast
from npucc.torch_internals.device_storage import blank_tensor, borrow

aten = torch.ops.aten

DEVICE = blank_tensor(torch.uint8).device  # before it has its name
CPU = torch.device("cpu")

# The CPU's kernel only writes metadata, so it serves both devices.
_point_at = kernel(aten.set_.source_Storage_storage_offset, "CPU")


def is_npu(value: Any) -> bool:
    """Whether the value is the device, or a tensor or storage on it."""
    device = value.device if isinstance(value, Tensor | UntypedStorage) else value
    return isinstance(device, torch.device) and device.type == DEVICE.type


def require_device(device: torch.device) -> None:
    if device.index not in (None, DEVICE.index):
        raise RuntimeError(f"there is no {device}: npucc has one device, {DEVICE}")


def host_alias(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same bytes."""
    blank = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return _lay_out(blank, _host_of(tensor.untyped_storage()), like=tensor)


class Allocation:
    """Keeps a host alive and counted. The runtime's pool reuses a host that no tensor holds."""

    total_bytes = peak_bytes = 0

    def __init__(self, host: UntypedStorage) -> None:
        self._nbytes = 0
        self.holder = torch.empty(0, dtype=torch.uint8, device=CPU).set_(host)
        self.count(host.nbytes())

    def count(self, nbytes: int) -> None:
        usage = type(self)
        usage.total_bytes += nbytes - self._nbytes
        usage.peak_bytes, self._nbytes = max(usage.peak_bytes, usage.total_bytes), nbytes

    def __del__(self) -> None:
        type(self).total_bytes -= self._nbytes


class HostCall:
    """One call of a function on CPU tensors, made on behalf of npu tensors."""

    def __init__(self) -> None:
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the npu tensor
        self._storages: dict[UntypedStorage, UntypedStorage] = {}  # by host

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """The function's results, still on the host."""
        args = map_aggregate(args, self._to_host)
        try:
            with without_autocast():
                return function(*args)
        finally:
            self._follow_resizes()

    def to_device(self, results: Any) -> Any:
        """The results as npu tensors, which alias the arguments wherever the host's do."""
        return map_aggregate(results, self._to_device)

    def _to_host(self, value: Any) -> Any:
        if not is_npu(value):
            return value
        if isinstance(value, torch.device):
            require_device(value)
            return CPU
        if id(value) not in self._aliases:
            alias = host_alias(value)
            self._aliases[id(value)] = value, alias
            self._storages[alias.untyped_storage()] = value.untyped_storage()
        return self._aliases[id(value)][1]

    def _to_device(self, result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        for tensor, alias in self._aliases.values():
            if alias is result:
                return tensor
        if result.layout != torch.strided or result.is_quantized or result.is_nested:
            raise UnsupportedError(f"{DEVICE} holds no sparse, quantized or nested tensors")
        host = result.untyped_storage()
        if host not in self._storages:
            self._storages[host] = _storage_over(host)
        return _lay_out(blank_tensor(result.dtype), self._storages[host], like=result)

    def _follow_resizes(self) -> None:
        for host, storage in self._storages.items():
            _follow(storage, host)
        for tensor, alias in self._aliases.values():
            if (tensor.shape, tensor.stride()) != (alias.shape, alias.stride()):
                _lay_out(tensor, tensor.untyped_storage(), like=alias)


def install(library: torch.library.Library) -> None:
    """Take over the ways to allocate that bypass the dispatcher.

    A device written in Python cannot give torch an allocator, and torch would call the null one.
    """
    storage_class: Any = UntypedStorage
    storage_class.__new__ = torch.compiler.disable(_new_storage)
    storage_class.new = lambda storage: UntypedStorage(device=storage.device)
    storage_class.resize_ = torch.compiler.disable(_resize_storage)
    library.impl("_lazy_clone", Tensor.clone, "PrivateUse1")
    library.impl("set_", lambda x: x.set_(UntypedStorage(device=DEVICE)), "PrivateUse1")
    library.impl("set_.source_Storage_storage_offset", _set, "PrivateUse1")
    # `Module.to` then moves each parameter in place, so that tied weights stay tied.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _can_exchange_data, key)


def _can_exchange_data(*tensors: Tensor) -> bool:
    return all(
        (x.is_cpu or is_npu(x))
        and x.layout == torch.strided
        and not (x.is_quantized or x.is_nested)
        for x in tensors
    )


def _new_storage(cls: Any, *args: Any, device: Any = None, **kwargs: Any) -> UntypedStorage:
    if device is not None and is_npu(torch.device(device)):
        require_device(torch.device(device))
        return _storage_over(UntypedStorage(*args, **kwargs))
    return device_storage.new_storage(cls, *args, device=device, **kwargs)


def _resize_storage(storage: UntypedStorage, size: int) -> UntypedStorage:
    if not is_npu(storage):
        return device_storage.resize_storage(storage, size)
    _follow(storage, _host_of(storage).resize_(size))
    return storage


def _set(tensor: Tensor, storage: UntypedStorage, *layout: Any) -> Tensor:
    if not is_npu(storage):
        raise RuntimeError(f"a tensor on {DEVICE} cannot use a storage on {storage.device}")
    host = _host_of(storage)
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(host, *layout)
    _follow(storage, host)
    return _lay_out(tensor, storage, like=alias, keep_signs=True)


def _lay_out(
    tensor: Tensor, storage: UntypedStorage, like: Tensor, keep_signs: bool = False
) -> Tensor:
    _point_at(tensor, storage, like.storage_offset(), like.shape, like.stride())
    if not keep_signs:
        device_storage.copy_signs(tensor, like)
    return tensor


def _storage_over(host: UntypedStorage) -> UntypedStorage:
    storage = borrow(host, DEVICE)
    vars(storage)["allocation"] = Allocation(host)  # torch keeps attributes as long as the storage
    return storage


def _host_of(storage: UntypedStorage) -> UntypedStorage:
    """A slice of a storage has no host, but its bytes are the CPU's."""
    allocation = vars(storage).get("allocation")
    return borrow(storage, CPU) if allocation is None else allocation.holder.untyped_storage()


def _follow(storage: UntypedStorage, host: UntypedStorage) -> None:
    """Move a storage, and so every view of it, to where its host is after a resize."""
    if (storage.data_ptr(), storage.nbytes()) != (host.data_ptr(), host.nbytes()):
        device_storage.repoint(storage, host)
        vars(storage)["allocation"].count(host.nbytes())
