"""Links object code into this process."""

import ctypes
import mmap
import os
import re
import weakref
from pathlib import Path

import llvmlite.binding as llvm

from npucc.runtime.memory import libc

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)  # kernels and the driver call it

_llvm_lock = llvm.ffi.lib._lock._lock  # llvmlite holds it around every call


def _wait_for_llvm() -> None:
    """Holding the lock on through the fork could deadlock with a compile that it also waits for."""
    with _llvm_lock:
        pass


os.register_at_fork(before=_wait_for_llvm, after_in_child=_llvm_lock._at_fork_reinit)

# A read-only mapping of the library in which no page has been written.
_CLEAN_MAPPING = re.compile(
    rb"^(\w+)-(\w+) r-.p .*libllvmlite\.so\n(?:(?!Anonymous:)[A-Z].*\n)*Anonymous: +0 kB\n"
    rb"(?:(?!Swap:)[A-Z].*\n)*Swap: +0 kB",
    re.MULTILINE,
)


def release_llvm_pages() -> None:
    """Linking leaves 60 MB of LLVM resident. The system maps it in again if it is needed."""
    for bounds in _CLEAN_MAPPING.findall(Path("/proc/self/smaps").read_bytes()):
        start, end = (int(bound, 16) for bound in bounds)
        libc.madvise(start, end - start, mmap.MADV_DONTNEED)


class Linker:
    """Owns the code that it links, which is unloaded when the linker dies."""

    def __init__(self) -> None:
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._libraries: list[llvm.ResourceTracker] = []
        # Not `__del__`: in a cycle of garbage, the JIT's own could run first.
        weakref.finalize(self, _unload, self._libraries, self._jit).atexit = False

    def link(self, code: bytes, *symbols: str, **imports: int) -> list[int]:
        """Load an object file, which may call `imports`, and return the addresses of `symbols`."""
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for symbol in symbols:
            builder.export_symbol(symbol)
        library = builder.link(self._jit, f"library{len(self._libraries)}")
        self._libraries.append(library)
        return [library[symbol] for symbol in symbols]

    def keep_forever(self) -> None:
        for handle in (*self._libraries, self._jit):
            handle.detach()


def _unload(libraries: list[llvm.ResourceTracker], jit: llvm.LLJIT) -> None:
    for handle in (*libraries, jit):
        handle.close()
