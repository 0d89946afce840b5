"""The calls into Huawei's runtime, as declared in acl/acl_rt.h.

This has been tested against a fake of that library, and has not been run on a card.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from npucc.runtime.errors import DeviceError

_LIBRARY = "libascendcl.so"
_ALREADY_INITIALIZED = 100002
_HUGE_PAGES_FIRST = 0
_TO_DEVICE, _TO_HOST = 1, 2
_MAGIC_OPTION = 2
_MAGIC = {"vector": 0x41415246, "cube": 0x41494343, "mix": 0x43554245}


class _LoadOption(ctypes.Structure):
    _fields_ = [("type", c_int32), ("value", c_uint32 * 4)]


class _LoadOptions(ctypes.Structure):
    _fields_ = [("options", POINTER(_LoadOption)), ("count", c_size_t)]


_SIGNATURES: dict[str, list[Any]] = {
    "aclInit": [c_char_p],
    "aclrtBinaryGetFunction": [c_void_p, c_char_p, POINTER(c_void_p)],
    "aclrtBinaryLoadFromData": [c_char_p, c_size_t, POINTER(_LoadOptions), POINTER(c_void_p)],
    "aclrtBinaryUnLoad": [c_void_p],
    "aclrtCreateStream": [POINTER(c_void_p)],
    "aclrtDestroyStream": [c_void_p],
    "aclrtFree": [c_void_p],
    "aclrtGetDeviceCount": [POINTER(c_uint32)],
    "aclrtGetHardwareSyncAddr": [POINTER(c_void_p)],
    "aclrtGetSocName": [],
    "aclrtLaunchKernelWithHostArgs": [
        *(c_void_p, c_uint32, c_void_p, c_void_p),  # function, blocks, stream, configuration
        *(c_void_p, c_size_t, c_void_p, c_size_t),  # arguments, placeholders
    ],
    "aclrtMalloc": [POINTER(c_void_p), c_size_t, c_int32],
    "aclrtMemcpy": [c_void_p, c_size_t, c_void_p, c_size_t, c_int32],
    "aclrtResetDevice": [c_int32],
    "aclrtSetDevice": [c_int32],
    "aclrtSynchronizeStream": [c_void_p],
}


class Card:
    """One stream on the first visible card, and all that was allocated or loaded for it."""

    def __init__(self) -> None:
        self._functions = _load_functions()
        self._stream = c_void_p()
        self._allocations: set[int] = set()
        self._code: list[bytes] = []
        self._call("aclInit", None, also_fine=_ALREADY_INITIALIZED)
        count = c_uint32()
        self._call("aclrtGetDeviceCount", byref(count))
        if not count.value:
            raise DeviceError("the Ascend runtime finds no card")
        with ExitStack() as held:
            held.enter_context(self.selected())
            self._call("aclrtCreateStream", byref(self._stream))
            held.callback(self._call, "aclrtDestroyStream", self._stream)
            self._held = held.pop_all()

    @property
    def chip(self) -> str:
        if (name := self._functions["aclrtGetSocName"]()) is None:
            raise DeviceError("aclrtGetSocName failed")
        return name.decode()

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Let this thread make the other calls.

        The runtime counts the selections, and frees the device once all have been reset. The first
        one here lasts until `close`, so the others only count.
        """
        self._call("aclrtSetDevice", 0)
        try:
            yield
        finally:
            self._call("aclrtResetDevice", 0)

    def load(self, code: bytes, symbol: str, core_type: str) -> c_void_p:
        """Put a kernel on the card, and return its function."""
        magic = _LoadOption(_MAGIC_OPTION, (_MAGIC[core_type],))
        options, binary, function = _LoadOptions(ctypes.pointer(magic), 1), c_void_p(), c_void_p()
        self._code.append(code)  # the runtime may keep a pointer to it
        self._call("aclrtBinaryLoadFromData", code, len(code), byref(options), byref(binary))
        self._held.callback(self._call, "aclrtBinaryUnLoad", binary)
        self._call("aclrtBinaryGetFunction", binary, symbol.encode(), byref(function))
        return function

    def sync_address(self) -> int:
        """Where a cube core and its vector cores set their flags for each other."""
        address = c_void_p()
        self._call("aclrtGetHardwareSyncAddr", byref(address))
        return address.value or 0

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

    def launch(self, function: c_void_p, blocks: int, arguments: Sequence[int]) -> None:
        """Queue a kernel whose arguments are 8 bytes each. The runtime copies them at once.

        Blocks start as cores come free, so there may be more of them than the card has cores.
        A block of a "mix" kernel is a cube core with its two vector cores.
        """
        packed = (c_uint64 * len(arguments))(*arguments)
        self._call(
            "aclrtLaunchKernelWithHostArgs",
            *(function, blocks, self._stream, None),
            *(packed, ctypes.sizeof(packed), None, 0),
        )

    def synchronize(self) -> None:
        self._call("aclrtSynchronizeStream", self._stream)

    def close(self) -> None:
        """The runtime itself stays up, since other code in the process may be using it."""
        with self.selected(), self._held:
            for address in list(self._allocations):
                self.free(address)

    def _call(self, name: str, *arguments: Any, also_fine: int = 0) -> None:
        if (code := self._functions[name](*arguments)) not in (0, also_fine):
            raise DeviceError(f"the Ascend runtime's {name} failed with error {code}")


def _load_functions() -> dict[str, Any]:
    try:
        library = ctypes.CDLL(_LIBRARY)
        functions = {name: getattr(library, name) for name in _SIGNATURES}
    except (OSError, AttributeError) as error:
        raise DeviceError(
            f"device 'npu' needs {_LIBRARY} from Huawei's CANN toolkit: install a current one, and "
            f"source its set_env.sh ({error})"
        ) from error
    for name, argtypes in _SIGNATURES.items():
        functions[name].argtypes = argtypes
    functions["aclrtGetSocName"].restype = c_char_p
    return functions
