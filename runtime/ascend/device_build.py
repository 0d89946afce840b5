"""Has Huawei's compiler turn each kernel's HIVM into a device binary.

`with_binaries` is the Ascend back end's `packager`, which the compiler calls by that name.
"""

import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from npucc.dialects.ascend.chip import CHIPS
from npucc.runtime.errors import CompileError
from npucc.runtime.plan import CompiledKernel, Plan

BINARY_FILE = "device.o"


def pipeline(kernel: CompiledKernel) -> str:
    """The flag that has `bishengir-opt` lower this kernel.

    A "mix" kernel has its workspaces and halves already. Left to its defaults, the pipeline would
    halve each store again.
    """
    options = "=enable-auto-bind-sub-block=false disable-auto-cv-work-space-manage=true"
    return "--optimize-hivm-pipeline" + (options if kernel.properties["core_type"] == "mix" else "")


@dataclass(frozen=True)
class Toolchain:
    """Huawei's compiler, around the CANN toolkit's `hivmc`, which does its last step."""

    hivmc: Path

    def build(self, kernel: CompiledKernel) -> bytes:
        """The kernel's device binary.

        Left to lower HIVM itself, `bishengir-compile` starts with a conversion that crashes on a
        product of memrefs. `bishengir-opt` has the same pipeline without that conversion.
        """
        chip = kernel.properties["chip"]
        chip = CHIPS[chip].built_as or chip
        with tempfile.TemporaryDirectory(prefix="npucc-") as folder:
            source, lowered, binary = (Path(folder, name) for name in ("k.mlir", "l.mlir", "k.o"))
            source.write_bytes(kernel.files["hivm.mlir"])
            lowering = f"--hacc-append-device-spec=target={chip}", pipeline(kernel)
            self._run(kernel, "bishengir-opt", source, lowered, *lowering)
            linking = f"--target={chip}", "--enable-hivm-compile=false"
            self._run(kernel, "bishengir-compile", lowered, binary, *linking)
            return binary.read_bytes()

    def _run(
        self, kernel: CompiledKernel, program: str, source: Path, result: Path, *flags: str
    ) -> None:
        outcome = subprocess.run(
            [vendor_program(program), source, *flags, "-o", result],
            env=os.environ | {"BISHENG_INSTALL_PATH": str(self.hivmc.parent)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if outcome.returncode or not result.exists() or not result.stat().st_size:
            raise CompileError(
                f"{program} failed on {kernel.name}, with status {outcome.returncode}:\n"
                f"{outcome.stdout}"
            )


def with_binaries(plan: Plan) -> Plan:
    """The plan with device binaries if the CANN toolkit is installed, and otherwise as it is."""
    # This is where bishengir-compile looks for the program that does its last step.
    if (hivmc := _find("hivmc", first=os.environ.get("BISHENG_INSTALL_PATH"))) is None:
        return plan
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        binaries = list(pool.map(Toolchain(hivmc).build, plan.kernels))
    kernels = (
        replace(kernel, files={**kernel.files, BINARY_FILE: binary})
        for kernel, binary in zip(plan.kernels, binaries)
    )
    return replace(plan, kernels=tuple(kernels))


def vendor_program(name: str) -> Path:
    """From the `ascendnpu-ir` package, or else from the toolkit."""
    package = find_spec("ascendnpuir")
    bundled = str(Path(package.origin).parent / "bin") if package and package.origin else None
    if (found := _find(name, first=bundled)) is None:
        raise CompileError(f"hivmc is installed but {name} is not: install npucc[ascend]")
    return found


def _find(program: str, first: str | None) -> Path | None:
    found = shutil.which(program, path=os.pathsep.join(filter(None, [first, *os.get_exec_path()])))
    return Path(found) if found else None
