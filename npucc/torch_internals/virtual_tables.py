"""Replaces virtual methods of one of torch's C++ objects, after checking what they are.

The order of the methods is read from the headers that torch installs beside its libraries, and the
object's class from its own type information. Tables are laid out by the Itanium C++ ABI.
"""

import ctypes
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

import torch

from npucc.runtime.errors import DeviceError

_WORD = ctypes.sizeof(ctypes.c_size_t)
_PREFIX = 2  # the offset to the whole object and the type information precede the methods

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_VIRTUAL = re.compile(r"\bvirtual\s+([^(;]*?)\s*(~?\w+)\(")


@dataclass(frozen=True)
class VirtualClass:
    """A class with single inheritance, and what we expect of the methods that we replace."""

    mangled_name: str
    headers: tuple[str, ...]  # those of its bases, outermost first
    results: Mapping[str, str]  # the C++ type that each replaced method returns

    def slots(self) -> list[str]:
        """The name of the method in each slot of the table."""
        methods = [
            (name, result)
            for header in self.headers
            for result, name in _VIRTUAL.findall(_COMMENT.sub("", _read_header(header)))
            for _ in range(2 if name.startswith("~") else 1)  # one destructor also frees
        ]
        for name, result in self.results.items():
            if [found for each, found in methods if each == name] != [result]:
                raise refusal(f"{self.headers[0]} does not declare one `virtual {result} {name}`")
        return [name for name, _ in methods]

    def replace_methods(self, instance: int, function: int) -> None:
        """Give this one instance a copy of its table, with `function` for those methods."""
        if not instance:
            raise refusal(f"it has no instance of {self.mangled_name}")
        slots, pointer = self.slots(), ctypes.c_size_t.from_address(instance)
        kind = ctypes.c_size_t * (_PREFIX + len(slots))
        original = kind.from_address(pointer.value - _PREFIX * _WORD)
        name = ctypes.c_char_p.from_address(original[1] + _WORD).value or b""
        if original[0] or name.decode().lstrip("*") != self.mangled_name:
            raise refusal(f"its {self.mangled_name} is a {name.decode()}")
        table = kind(*original)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # C++ uses it until the process ends
        for method in self.results:
            table[_PREFIX + slots.index(method)] = function
        pointer.value = ctypes.addressof(table) + _PREFIX * _WORD


def symbol(library: str, mangled_name: str) -> int:
    """The address of what one of torch's libraries exports."""
    try:
        found = ctypes.CDLL(str(files("torch") / "lib" / library))[mangled_name]
    except (OSError, AttributeError) as error:
        raise refusal(str(error)) from None
    return ctypes.cast(found, ctypes.c_void_p).value or 0


def refusal(reason: str) -> DeviceError:
    return DeviceError(f"npucc.npu cannot add its device to torch {torch.__version__}: {reason}")


def _read_header(header: str) -> str:
    try:
        return (files("torch") / "include" / header).read_text("utf-8")
    except OSError as error:
        raise refusal(str(error)) from None
