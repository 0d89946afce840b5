"""Whether this machine can run a plan's code."""

import platform

import llvmlite.binding as llvm

from npucc.runtime.errors import IncompatibleHostError
from npucc.runtime.plan import Machine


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
