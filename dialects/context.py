"""The MLIR context that npucc works in."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch_mlir import ir
from torch_mlir._mlir_libs._torchMlir import register_dialect as register_torch_dialect
from torch_mlir.dialects import ext

from npucc.dialects.effects import declare_effects
from npucc.dialects.npu import Npu
from npucc.dialects.npu_tile import NpuTile

# Loading a Python dialect from two threads at once crashes, and so does forking half-way through.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release)
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def context(*extra: type[ext.Dialect]) -> Iterator[ir.Context]:
    """Enter a context with npucc's dialects and any `extra` ones loaded; nested calls share it.

    MLIR frees types and attributes only with their context, so each compile has one of its own.
    """
    with _lock:
        current = ir.Context.current
        if fresh := current is None or not current.is_dialect_loaded(Npu.name):
            current = ir.Context(load_on_create_dialects=["irdl", "func", "arith", "math"])
            register_torch_dialect(current)
        with current, ir.Location.unknown():
            dialects: list[Any] = [Npu, NpuTile, *extra]
            for dialect in dialects:
                if not current.is_dialect_loaded(dialect.name):
                    dialect.load()
            if fresh:
                declare_effects()
            yield current
