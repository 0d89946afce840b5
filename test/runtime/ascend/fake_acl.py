"""A fake of libascendcl.so, called through real C function pointers.

It refuses what the real one documents as errors. Its device addresses are no host addresses, and
its kernels are Python functions that run only when their stream is synchronized.
"""

import ctypes
import struct
import threading
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint32, c_void_p, string_at
from functools import partial

import numpy as np

INVALID = 100000
STREAM = 0x7000_0000_0040
SYNC_ADDRESS = 0x6000_0000_0080
P = c_void_p

PROTOTYPES = {
    "aclInit": [P],
    "aclrtGetDeviceCount": [P],
    "aclrtGetHardwareSyncAddr": [P],
    "aclrtSetDevice": [c_int],
    "aclrtResetDevice": [c_int],
    "aclrtCreateStream": [P],
    "aclrtDestroyStream": [P],
    "aclrtSynchronizeStream": [P],
    "aclrtMalloc": [P, c_size_t, c_int],
    "aclrtFree": [P],
    "aclrtMemcpy": [P, c_size_t, P, c_size_t, c_int],
    "aclrtBinaryLoadFromData": [P, c_size_t, P, P],
    "aclrtBinaryUnLoad": [P],
    "aclrtBinaryGetFunction": [P, P, P],
    "aclrtLaunchKernelWithHostArgs": [P, c_uint32, P, P, P, c_size_t, P, c_size_t],
}


class FakeAcl:
    def __init__(self, run_kernel):
        """`run_kernel(fake, code, cores, words)` stands for the chip."""
        self.run_kernel = run_kernel
        self.cards, self.chip = 1, ctypes.create_string_buffer(b"Ascend910B2")
        self.calls, self.complaints, self.fail_at = [], [], None
        self.blocks, self.binaries, self.functions, self.magics = {}, {}, {}, []
        self.streams, self.queue, self.threads = 0, [], set()
        self.selections = 0
        self._next_address = 0x1240_0000_0000
        for name, arguments in PROTOTYPES.items():
            setattr(self, name, CFUNCTYPE(c_int, *arguments)(partial(self._dispatch, name)))
        self.aclrtGetSocName = CFUNCTYPE(P)(lambda: ctypes.addressof(self.chip))

    def memory(self, address, nbytes):
        for start, block in self.blocks.items():
            if start <= address and address + nbytes <= start + block.size:
                return block[address - start :][:nbytes]
        raise AssertionError(f"{nbytes} bytes at {address:#x} are not allocated")

    def _dispatch(self, name, *arguments):
        self.calls.append(name)
        if len(self.calls) - 1 == self.fail_at:
            return INVALID
        try:
            assert self.calls[0] == "aclInit"
            if name not in ("aclInit", "aclrtGetDeviceCount", "aclrtSetDevice"):
                assert threading.get_ident() in self.threads, "this thread has no context"
            return getattr(self, f"_{name}")(*arguments) or 0
        except Exception as error:
            self.complaints.append((name, error))
            return INVALID

    def _aclInit(self, config):
        return 100002 if self.calls.count("aclInit") > 1 else 0

    def _aclrtGetDeviceCount(self, count):
        c_uint32.from_address(count).value = self.cards

    def _aclrtGetHardwareSyncAddr(self, address):
        P.from_address(address).value = SYNC_ADDRESS

    def _aclrtSetDevice(self, device):
        assert 0 <= device < self.cards
        self.threads.add(threading.get_ident())
        self.selections += 1

    def _aclrtResetDevice(self, device):
        assert device == 0 and self.selections > 0
        self.selections -= 1
        if not self.selections:
            assert not (self.blocks or self.binaries or self.streams), "freed while in use"
            self.threads.clear()

    def _aclrtCreateStream(self, stream):
        self.streams += 1
        P.from_address(stream).value = STREAM

    def _aclrtDestroyStream(self, stream):
        assert stream == STREAM
        self.streams -= 1

    def _aclrtSynchronizeStream(self, stream):
        assert stream == STREAM
        while self.queue:
            self.run_kernel(self, *self.queue.pop(0))

    def _aclrtMalloc(self, address, nbytes, policy):
        assert nbytes > 0 and policy == 0
        self._next_address += 1 << 32
        self.blocks[self._next_address] = np.full(nbytes, 0x7F, np.uint8)
        P.from_address(address).value = self._next_address

    def _aclrtFree(self, address):
        del self.blocks[address]

    def _aclrtMemcpy(self, destination, room, source, nbytes, kind):
        assert 0 < nbytes <= room and kind in (1, 2)
        if kind == 1:
            destination = self.memory(destination, nbytes).ctypes.data
        else:
            source = self.memory(source, nbytes).ctypes.data
        ctypes.memmove(destination, source, nbytes)

    def _aclrtBinaryLoadFromData(self, data, length, options, handle):
        first, count = struct.unpack("PN", string_at(options, 16))
        kind, magic, *reserved = struct.unpack("i4I", string_at(first, 20))
        assert length > 0 and (count, kind) == (1, 2) and not any(reserved)
        self.magics.append(struct.pack(">I", magic))
        P.from_address(handle).value = key = (1 << 40) + len(self.calls)
        self.binaries[key] = data, length

    def _aclrtBinaryUnLoad(self, handle):
        del self.binaries[handle]

    def _aclrtBinaryGetFunction(self, handle, symbol, function):
        assert handle in self.binaries and string_at(symbol) == b"npucc_kernel"
        P.from_address(function).value = key = handle + (1 << 41)
        self.functions[key] = handle

    def _aclrtLaunchKernelWithHostArgs(self, function, blocks, stream, config, at, nbytes, *holes):
        assert 0 < blocks < 2**16 and stream == STREAM and config is None and holes == (None, 0)
        words = struct.unpack(f"{nbytes // 8}q", string_at(at, nbytes))
        self.queue.append((string_at(*self.binaries[self.functions[function]]), blocks, words))
