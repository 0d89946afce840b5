"""npucc compiles PyTorch models to NPU and CPU kernels.

Names are imported on first use, so that `import npucc` brings in neither torch nor MLIR.
"""

import importlib
import time
from typing import TYPE_CHECKING, Any

from npucc.runtime import errors
from npucc.runtime.errors import NpuccError

if TYPE_CHECKING:
    from npucc import ops
    from npucc.aot.compilation import compile
    from npucc.method import Method
    from npucc.program import Program, load
    from npucc.tools.accuracy import check

__version__ = "0.1.0"
__all__ = ["Method", "NpuccError", "Program", "check", "compile", "errors", "load", "ops"]

IMPORTED_AT = time.time_ns()
"""The compile cache trusts no source file that is newer."""

_HOMES = {
    "Method": "npucc.method",
    "Program": "npucc.program",
    "check": "npucc.tools.accuracy",
    "compile": "npucc.aot.compilation",
    "load": "npucc.program",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("npucc.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'npucc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
