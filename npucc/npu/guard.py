"""Makes the device guard native code, so that it cannot abort the process.

torch asks a guard for its device and stream from C++ functions that may not throw, and the guard
that it offers to Python devices calls back into Python for each answer. That fails whenever an
exception is pending, as after a backward hook has raised, or a signal such as Ctrl-C has arrived.
"""

import ctypes
from importlib.resources import files

import torch
from llvmlite import ir

from npucc.runtime.cpu.emitter import WORD, WORD_BYTES, object_code
from npucc.runtime.cpu.jit import Linker

_DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1.value)
_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"  # c10::impl::device_guard_impl_registry

# In c10/core/impl/DeviceGuardImplInterface.h, the virtual methods from `type` to `exchangeStream`
# come first. Each returns the device's type, the device, a stream or nothing.
_QUERIES = 10
_HEADER_WORDS = 2
_TABLE_WORDS = 48

_table = (ctypes.c_void_p * _TABLE_WORDS)()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_table))  # C++ uses it until the process has ended


def make_native() -> None:
    """Give the registered guard a copy of its virtual table, with constants for those methods."""
    c10 = ctypes.CDLL(str(files("torch") / "lib" / "libc10.so"))
    guard = (ctypes.c_size_t * (_DEVICE_TYPE + 1)).in_dll(c10, _REGISTRY)[_DEVICE_TYPE]
    methods = ctypes.c_size_t.from_address(guard)
    header_bytes = _HEADER_WORDS * WORD_BYTES
    ctypes.memmove(_table, methods.value - header_bytes, ctypes.sizeof(_table))
    _table[_HEADER_WORDS : _HEADER_WORDS + _QUERIES] = [_default_stream()] * _QUERIES
    methods.value = ctypes.addressof(_table) + header_bytes


def _default_stream() -> int:
    """A function that returns stream 0 of device 0, which begins with the device and its type."""
    module, stream = ir.Module(), ir.LiteralStructType([WORD, WORD])
    function = ir.Function(module, ir.FunctionType(stream, []), "default_stream")
    ir.IRBuilder(function.append_basic_block()).ret(stream([_DEVICE_TYPE, 0]))
    linker = Linker()
    (address,) = linker.link(object_code(module), function.name)
    linker.keep_forever()
    return address
