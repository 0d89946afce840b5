"""Gives torch's spare device type, PrivateUse1, a name and a module."""

import ctypes
from types import ModuleType

import torch

from npucc.torch_internals import device_autograd, device_guard, relying_on
from npucc.torch_internals.virtual_tables import VirtualClass, symbol

with relying_on("support for devices written in Python"):
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _FOR_LAZY_TENSORS: list = torch.nn.parameter.UninitializedTensorMixin._allowed_methods  # type: ignore[attr-defined]

_HOOKS = VirtualClass(
    "N5torch3acc11PythonHooksE",
    ("ATen/detail/AcceleratorHooksInterface.h", "ATen/detail/PrivateUse1HooksInterface.h"),
    {"getPinnedMemoryAllocator": "Allocator*"},
)


def register_device(name: str, module: ModuleType) -> None:
    for patched in (device_guard.GUARD, _HOOKS):
        patched.slots()  # to refuse an unknown torch before anything in it has changed
    device_autograd.install()
    _setup_privateuseone_for_python_backend(name, backend_module=module)
    _FOR_LAZY_TENSORS.append(getattr(torch.Tensor, name))
    device_guard.make_native()
    _pin_ordinary_memory()


def _pin_ordinary_memory() -> None:
    """The host is the device, so any memory is as good as pinned."""
    find_hooks = symbol("libtorch_cpu.so", "_ZN2at6detail19getPrivateUse1HooksEv")
    cpu_allocator = symbol("libc10.so", "_ZN3c1022GetDefaultCPUAllocatorEv")
    _HOOKS.replace_methods(ctypes.CFUNCTYPE(ctypes.c_size_t)(find_hooks)(), cpu_allocator)
