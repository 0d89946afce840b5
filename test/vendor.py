"""Huawei's compiler, from the `ascendnpu-ir` package, as a judge of the HIVM that npucc writes."""

import atexit
import functools
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from npucc.runtime.ascend.device_build import Toolchain, pipeline, vendor_program

# With a version line in any other form, it is taken for an old one and is given no library.
_HIVMC = f"""#!/bin/sh
[ "$1" = --version ] && echo "hivmc 0.2.0 (abcdef0 2026-01-01)" && exit
module=$1
while [ "$1" != -o ]; do shift; done
exec {shutil.which("cp")} "$module" "$2"
"""

# What is left for the last step, `hivmc`, once every instruction has become a library call.
_LOWERED = {"pointer_cast", "get_block_idx", "get_sub_block_idx", "set_mask_norm", "bitcast"}
_SYNCHRONIZING = {"set_flag", "wait_flag", "pipe_barrier"}
_SYNCHRONIZING |= {"set_ffts_base_addr", "sync_block_set", "sync_block_wait"}
_LIBRARIES = {"vector": ["aiv"], "cube": ["aic"], "mix": ["aic", "aiv"]}


@functools.cache
def fake_hivmc() -> Path:
    """Stands in for the CANN toolkit. Its "binary" is the module that it was given."""
    path = Path(tempfile.mkdtemp(prefix="npucc-toolkit-"), "hivmc")
    path.write_text(_HIVMC)
    path.chmod(0o755)
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(path.parent))
    return path


def optimize(text: str, *flags: str) -> str:
    """The output of `bishengir-opt`."""
    command = [vendor_program("bishengir-opt"), "--mlir-disable-threading", *flags]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    errors = re.findall(r"error: .*", done.stderr)
    assert done.returncode == 0 and not errors, errors or done.stderr[-2000:]
    return done.stdout


_read_library = functools.cache(Path.read_bytes)


@functools.cache
def _defines(library: Path, name: str) -> bool:
    return f"_mlir_ciface_{name}".encode() in _read_library(library)


@dataclass(frozen=True)
class Verdict:
    has_scalar_loop: bool


_verdicts = {}


def built(kernel) -> Verdict:
    """Build the kernel as for a card, once, and check what that would otherwise let through."""
    key = kernel.properties["chip"], hash(kernel.files["hivm.mlir"])
    if key not in _verdicts:
        text = Toolchain(fake_hivmc()).build(kernel).decode()
        unlowered = set(re.findall(r"hivm\.hir\.(\w+)", text)) - _LOWERED - _SYNCHRONIZING
        assert not unlowered, f"{kernel.name} is left with {unlowered}"
        missing = set(re.findall(r"call @(\w+)", text))
        for kind in _LIBRARIES[kernel.properties["core_type"]]:
            library = Path(re.search(rf'#hivm\.{kind}_bitcode<"(.*?)">', text)[1])
            missing = {name for name in missing if not _defines(library, name)}
        assert not missing, f"{kernel.name} calls {missing}, which Huawei's library lacks"
        _verdicts[key] = Verdict("memref.store" in text)
    return _verdicts[key]


def accepted(kernel) -> Verdict:
    """As `built`. It must also fit a unified buffer of just the size that npucc says it needs."""
    text = optimize(
        kernel.files["hivm.mlir"].decode(), "--hacc-append-device-spec=target=Ascend910B2"
    )
    bits = 8 * min(max(kernel.properties["scratch_bytes"], 32), 192 * 1024)
    text, found = re.subn(r'("UB_SIZE", )\d+', rf"\g<1>{bits}", text)
    assert found == 1
    optimize(text, pipeline(kernel))
    return built(kernel)
