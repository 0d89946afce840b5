"""The calls into Huawei's runtime, as declared in acl/acl_rt.h and runtime/kernel.h.

This has been tested against a fake of those libraries, and has not been run on a card.
"""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from npucc.runtime.errors import DeviceError

_ALREADY_INITIALIZED = 100002
_HUGE_PAGES_FIRST = 0
_TO_DEVICE, _TO_HOST = 1, 2
_MAGIC = {"vector": 0x41415246, "cube": 0x41494343}


class _Binary(ctypes.Structure):
    _fields_ = [
        ("magic", c_uint32),
        ("version", c_uint32),
        ("data", c_char_p),
        ("length", c_uint64),
    ]


_SIGNATURES: dict[str, dict[str, list[Any]]] = {
    "libascendcl.so": {
        "aclInit": [c_char_p],
        "aclrtCreateStream": [POINTER(c_void_p)],
        "aclrtDestroyStream": [c_void_p],
        "aclrtFree": [c_void_p],
        "aclrtGetDeviceCount": [POINTER(c_uint32)],
        "aclrtGetSocName": [],
        "aclrtMalloc": [POINTER(c_void_p), c_size_t, c_int32],
        "aclrtMemcpy": [c_void_p, c_size_t, c_void_p, c_size_t, c_int32],
        "aclrtSetDevice": [c_int32],
        "aclrtSynchronizeStream": [c_void_p],
    },
    "libruntime.so": {
        "rtDevBinaryRegister": [POINTER(_Binary), POINTER(c_void_p)],
        "rtDevBinaryUnRegister": [c_void_p],
        "rtFunctionRegister": [c_void_p, c_void_p, c_char_p, c_char_p, c_uint32],
        "rtKernelLaunch": [c_void_p, c_uint32, c_void_p, c_uint32, c_void_p, c_void_p],
    },
}

_stub_numbers = itertools.count()


class Card:
    """One stream on the first visible card, and all that was allocated or registered for it."""

    def __init__(self) -> None:
        self._functions = _load_functions()
        self._stream = c_void_p()
        self._allocations: set[int] = set()
        self._binaries: list[tuple[c_void_p, _Binary, bytes]] = []
        self._call("aclInit", None, also_fine=_ALREADY_INITIALIZED)
        count = c_uint32()
        self._call("aclrtGetDeviceCount", byref(count))
        if not count.value:
            raise DeviceError("the Ascend runtime finds no card")
        self.select()
        self._call("aclrtCreateStream", byref(self._stream))

    @property
    def chip(self) -> str:
        if (name := self._functions["aclrtGetSocName"]()) is None:
            raise DeviceError("aclrtGetSocName failed")
        return name.decode()

    def select(self) -> None:
        """Each thread must do this before its other calls."""
        self._call("aclrtSetDevice", 0)

    def register(self, code: bytes, symbol: str, core_type: str) -> bytes:
        """Load a kernel. The runtime knows it by the address of the stub that this returns."""
        binary, handle = _Binary(_MAGIC[core_type], 0, code, len(code)), c_void_p()
        self._call("rtDevBinaryRegister", byref(binary), byref(handle))
        stub = f"{symbol}_{next(_stub_numbers)}".encode()
        self._binaries.append((handle, binary, stub))  # the runtime keeps pointers to both
        self._call("rtFunctionRegister", handle, stub, stub, symbol.encode(), 0)
        return stub

    def allocate(self, nbytes: int) -> int:
        address = c_void_p()
        self._call("aclrtMalloc", byref(address), max(nbytes, 1), _HUGE_PAGES_FIRST)
        self._allocations.add(address.value or 0)
        return address.value or 0

    def free(self, address: int) -> None:
        self._allocations.remove(address)
        self._call("aclrtFree", address)

    def upload(self, address: int, data: np.ndarray) -> None:
        if nbytes := data.nbytes:
            self._call("aclrtMemcpy", address, nbytes, data.ctypes.data, nbytes, _TO_DEVICE)

    def download(self, address: int, data: np.ndarray) -> None:
        if nbytes := data.nbytes:
            self._call("aclrtMemcpy", data.ctypes.data, nbytes, address, nbytes, _TO_HOST)

    def launch(self, stub: bytes, cores: int, arguments: Sequence[int]) -> None:
        """Queue a kernel whose arguments are 8 bytes each. The runtime copies them at once."""
        packed = (c_uint64 * len(arguments))(*arguments)
        self._call("rtKernelLaunch", stub, cores, packed, ctypes.sizeof(packed), None, self._stream)

    def synchronize(self) -> None:
        self._call("aclrtSynchronizeStream", self._stream)

    def close(self) -> None:
        """The runtime itself stays up, since other code in the process may be using it."""
        self.select()
        for address in list(self._allocations):
            self.free(address)
        while self._binaries:
            self._call("rtDevBinaryUnRegister", self._binaries[-1][0])
            self._binaries.pop()
        self._call("aclrtDestroyStream", self._stream)

    def _call(self, name: str, *arguments: Any, also_fine: int = 0) -> None:
        if (code := self._functions[name](*arguments)) not in (0, also_fine):
            raise DeviceError(f"the Ascend runtime's {name} failed with error {code}")


def _load_functions() -> dict[str, Any]:
    functions: dict[str, Any] = {}
    for file, signatures in _SIGNATURES.items():
        try:
            library = ctypes.CDLL(file)
            functions |= {name: getattr(library, name) for name in signatures}
        except (OSError, AttributeError) as error:
            raise DeviceError(
                f"device 'npu' needs {file} from Huawei's CANN toolkit: install that, and source "
                f"its set_env.sh ({error})"
            ) from error
        for name, argtypes in signatures.items():
            functions[name].argtypes = argtypes
    functions["aclrtGetSocName"].restype = c_char_p
    return functions
