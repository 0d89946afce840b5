"""Digests that are equal in two processes only if what they describe is."""

import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

import npucc
from npucc import dialects, passes, runtime
from npucc.dialects.caches import cached_for_a_compile
from npucc.dialects.index import Index
from npucc.dialects.targets import Target
from npucc.passes.runner import VERIFY_VARIABLE

_LIBRARIES = "torch-mlir", "llvmlite", "numpy", "ml_dtypes", "sympy"


class Unknowable(Exception):
    """A result may depend on something that no key can hold."""


def digest(*parts: Any) -> str:
    try:
        text = json.dumps(parts, default=_plain, check_circular=False)
    except (TypeError, RecursionError) as error:
        raise Unknowable(str(error)) from None
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Index):
        return _index(value) if value.constant is None else value.constant
    if isinstance(value, Target):
        return _target(value)
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.name
    if isinstance(value, frozenset | set):
        return sorted(map(digest, value))  # their own order differs between processes
    if dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        return _fields(value)
    raise TypeError(f"a {type(value).__name__} is no part of a key")


def _fields(value: Any) -> list[Any]:
    return [type(value).__name__, *(getattr(value, x.name) for x in dataclasses.fields(value))]


@cached_for_a_compile
def _index(index: Index) -> str:
    """Its own text leaves out the ranges of its axes and sizes."""
    return digest(index.terms)


@functools.lru_cache(maxsize=64)
def _target(target: Target) -> str:
    return digest(_fields(target))


def installation() -> tuple[str, bool]:
    """What every result depends on: the compiler, its libraries, the host and the switches."""
    if edited := _edited_source(len(sys.modules)):
        raise Unknowable(f"{edited} has changed since npucc was imported")
    return _installation(), bool(os.environ.get(VERIFY_VARIABLE))


@functools.cache
def _installation() -> str:
    code = [(name, hashlib.sha256(path.read_bytes()).hexdigest()) for name, path in _sources()]
    try:
        versions = list(map(importlib.metadata.version, _LIBRARIES))
    except importlib.metadata.PackageNotFoundError as error:
        raise Unknowable(str(error)) from None
    host = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    python = sys.version, sys.flags.optimize
    return digest(code, versions, torch.__version__, torch.version.git_version, host, python)


@functools.lru_cache(maxsize=1)
def _edited_source(imported_modules: int) -> str | None:
    """If there is one, the code that runs may not be the code on disk. Only an import reads it."""
    edited = (name for name, path in _sources() if path.stat().st_ctime_ns > npucc.IMPORTED_AT)
    return next(edited, None)


@functools.cache
def _sources() -> list[tuple[str, Path]]:
    """In a clone, three of the packages lie beside npucc's own folder."""
    packages = npucc, dialects, passes, runtime
    found = dict(pair for each in packages for pair in _files(each.__name__, *each.__path__))
    if "npucc/compiler/cache/keys.py" not in found:
        raise Unknowable("npucc is installed without its source")
    return sorted(found.items())


def _files(package: str, root: str) -> Iterator[tuple[str, Path]]:
    for folder, _, names in os.walk(root):
        inside = package.replace(".", "/") + folder.removeprefix(root)
        yield from ((f"{inside}/{x}", Path(folder, x)) for x in names if x.endswith(".py"))
