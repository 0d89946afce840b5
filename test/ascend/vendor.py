"""Huawei's compiler, from the `ascendnpu-ir` package, as a judge of the HIVM that npucc writes."""

import functools
import importlib.util
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path


@functools.cache
def _package() -> Path:
    return Path(importlib.util.find_spec("ascendnpuir").origin).parent


def optimize(text: str, *flags: str) -> str:
    """The output of `bishengir-opt`."""
    command = [_package() / "bin" / "bishengir-opt", "--mlir-disable-threading", *flags]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    errors = re.findall(r"error: .*", done.stderr)
    assert done.returncode == 0 and not errors, errors or done.stderr[-2000:]
    return done.stdout


@functools.cache
def _library(core_type: str) -> bytes:
    kind = {"vector": "aiv", "cube": "aic"}[core_type]
    return (_package() / "lib" / f"meta_op.{kind}.c220.bc").read_bytes()


@functools.cache
def _has_symbol(core_type: str, name: str) -> bool:
    return f"_mlir_ciface_{name}".encode() in _library(core_type)


# What is left for the last step, `hivmc`, once every instruction has become a library call.
_LOWERED = {"pointer_cast", "get_block_idx", "set_mask_norm", "bitcast"}
_SYNCHRONIZING = {"set_flag", "wait_flag", "pipe_barrier"}


@dataclass(frozen=True)
class Verdict:
    text: str

    @property
    def has_scalar_loop(self) -> bool:
        return "memref.store" in self.text


def accepted(kernel) -> Verdict:
    """Run the whole HIVM pipeline, and check what it would otherwise let through.

    It is given a unified buffer of just the size that npucc says the kernel needs.
    """
    properties = kernel.properties
    spec = f"--hacc-append-device-spec=target={properties['chip']}"
    text = optimize(kernel.files["hivm.mlir"].decode(), spec)
    bits = 8 * min(max(properties["scratch_bytes"], 32), 192 * 1024)
    text, found = re.subn(r'("UB_SIZE", )\d+', rf"\g<1>{bits}", text)
    assert found == 1
    text = optimize(text, "--optimize-hivm-pipeline")
    unlowered = set(re.findall(r"hivm\.hir\.(\w+)", text)) - _LOWERED - _SYNCHRONIZING
    assert not unlowered, f"{kernel.name} is left with {unlowered}"
    called = set(re.findall(r"call @(\w+)", text))
    missing = {name for name in called if not _has_symbol(properties["core_type"], name)}
    assert not missing, f"{kernel.name} calls {missing}, which the device library lacks"
    return Verdict(text)
