"""Has Huawei's compiler turn each kernel's HIVM into a device binary."""

import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from npucc.runtime.errors import CompileError
from npucc.runtime.plan import Kernel, Plan

BINARY_FILE = "device.o"


def with_binaries(plan: Plan) -> Plan:
    """The plan with device binaries if the CANN toolkit is installed, and otherwise as it is."""
    # This is where bishengir-compile looks for the program that does its last step.
    if _find("hivmc", first=os.environ.get("BISHENG_INSTALL_PATH")) is None:
        return plan
    package = find_spec("ascendnpuir")
    bundled = str(Path(package.origin).parent / "bin") if package and package.origin else None
    if (compiler := _find("bishengir-compile", first=bundled)) is None:
        raise CompileError("hivmc is installed but bishengir-compile is not: install npucc[ascend]")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        kernels = tuple(pool.map(lambda kernel: _with_binary(kernel, compiler), plan.kernels))
    return replace(plan, kernels=kernels)


def _find(program: str, first: str | None) -> str | None:
    return shutil.which(program, path=os.pathsep.join(filter(None, [first, *os.get_exec_path()])))


def _with_binary(kernel: Kernel, compiler: str) -> Kernel:
    with tempfile.TemporaryDirectory(prefix="npucc-") as folder:
        source, binary = Path(folder, "kernel.mlir"), Path(folder, "kernel.o")
        source.write_bytes(kernel.files["hivm.mlir"])
        options = [f"--target={kernel.properties['chip']}", "--enable-hivm-compile"]
        outcome = subprocess.run(
            [compiler, source, *options, "-o", binary],
            capture_output=True,
            text=True,
            errors="replace",
        )
        if outcome.returncode or not binary.exists():
            raise CompileError(f"bishengir-compile failed on {kernel.name}:\n{outcome.stderr}")
        return replace(kernel, files={**kernel.files, BINARY_FILE: binary.read_bytes()})
