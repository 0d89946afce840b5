"""What native code needs to know of CPython in order to be called as a builtin."""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from npucc.runtime.native.emitter import WORD_BYTES, object_code
from npucc.runtime.native.jit import Linker

METH_O, METH_FASTCALL = 0x08, 0x80
HEADER_WORDS = object.__basicsize__ // WORD_BYTES
TYPE = HEADER_WORDS - 1
"""The word of any object that points to its type."""


class _MethodDefinition(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


def linked_forever(module: ir.Module, *symbols: str, tuned: bool = False) -> list[int]:
    """The addresses of these functions."""
    linker = Linker()
    addresses = linker.link(object_code(module, tuned), *symbols)
    linker.keep_forever()
    return addresses


def builtin(address: int, flags: int) -> Callable[..., Any]:
    definition = _MethodDefinition(b"npucc_driver", address, flags, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # it must outlive the builtin
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_function(ctypes.addressof(definition), None, None)
