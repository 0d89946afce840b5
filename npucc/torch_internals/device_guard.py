"""Makes the device guard native code, so that it cannot abort the process.

torch asks a guard for its device and stream from C++ functions that may not throw, and the guard
that it offers to Python devices calls back into Python for each answer. That fails whenever an
exception is pending, as after a backward hook has raised, or a signal such as Ctrl-C has arrived.
"""

import ctypes

import torch
from llvmlite import ir

from npucc.runtime.native.emitter import WORD, object_code
from npucc.runtime.native.jit import Linker
from npucc.torch_internals import relying_on
from npucc.torch_internals.virtual_tables import VirtualClass, refusal, symbol

with relying_on("device types"):
    DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1.value)

_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"  # c10::impl::device_guard_impl_registry

# A stream begins with its device, and a device with its type, so one function serves for all.
GUARD = VirtualClass(
    "N5torch3acc17PythonDeviceGuardE",
    ("c10/core/impl/DeviceGuardImplInterface.h",),
    {
        "type": "DeviceType",
        "exchangeDevice": "Device",
        "getDevice": "Device",
        "setDevice": "void",
        "uncheckedSetDevice": "void",
        "getStream": "Stream",
        "getDefaultStream": "Stream",
        "getStreamFromGlobalPool": "Stream",
        "getNewStream": "Stream",
        "exchangeStream": "Stream",
        "synchronizeEvent": "void",
        "synchronizeDevice": "void",
    },
)


def make_native() -> None:
    """Make those methods of the registered guard return constants."""
    guards = (ctypes.c_size_t * (DEVICE_TYPE + 1)).from_address(symbol("libc10.so", _REGISTRY))
    GUARD.replace_methods(guards[DEVICE_TYPE], _default_stream())
    stream = torch.accelerator.current_stream(0)
    if (stream.device_type, stream.device_index, stream.stream_id) != (DEVICE_TYPE, 0, 0):
        raise refusal("c10::Stream is not a device followed by a number")


def _default_stream() -> int:
    """A function that returns stream 0 of device 0."""
    module, stream = ir.Module(), ir.LiteralStructType([WORD, WORD])
    function = ir.Function(module, ir.FunctionType(stream, []), "default_stream")
    ir.IRBuilder(function.append_basic_block()).ret(stream([DEVICE_TYPE, 0]))
    linker = Linker()
    (address,) = linker.link(object_code(module), function.name)
    linker.keep_forever()
    return address
