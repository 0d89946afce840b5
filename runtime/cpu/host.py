"""Whether this machine can run a plan's code."""

import platform

import llvmlite.binding as llvm

from npucc.runtime.errors import IncompatibleHostError
from npucc.runtime.plan import Machine

_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
FEATURES = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4, "generic": ()}
"""What code for each of LLVM's processors may use, beyond its architecture's baseline."""


def require(machine: Machine) -> None:
    if machine.architecture != platform.machine():
        raise IncompatibleHostError(
            f"the program was compiled for {machine.architecture}, "
            f"but this machine is {platform.machine()}"
        )
    present = llvm.get_host_cpu_features()
    if missing := [feature for feature in machine.features if not present.get(feature)]:
        raise IncompatibleHostError(
            f"the program needs CPU features that this machine lacks ({', '.join(missing)}); "
            "compile it here, or for an older CPU with --cpu"
        )
