"""Hardware as data. Passes read these fields, and never a chip's name."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from npucc.dialects.ascend.chip import CHIPS, VECTOR_CORES_PER_CUBE
from npucc.dialects.dtypes import DType

KIB = 1024
_EXACT_MATH = frozenset({"sqrt", "floor", "ceil", "round", "trunc"})


@dataclass(frozen=True)
class Target:
    name: str
    cores: int
    scratchpad_bytes: int
    """What one core can keep near it: a level-2 cache, or the unified buffer."""
    nearest_bytes: int
    """The part of that which is free to read again: a level-1 cache, or all of the buffer."""
    alignment: int
    vector_bytes: int
    burst_bytes: int
    """The length of a contiguous run at which memory reaches half of its bandwidth."""
    bytes_per_cycle: float
    """One core's share of the memory bandwidth."""
    launch_cycles: int
    """What it takes to start all the cores on a kernel and wait for them."""
    step_cycles: int
    """What it takes to start one op on one tile."""
    megahertz: int
    needs_dma: bool = False
    """Whether compute reaches only the scratchpad, whose size is then a hard limit."""
    native_math: frozenset[str] = _EXACT_MATH
    refused_dtypes: frozenset[DType] = frozenset()
    registers: int = 0
    cpu: str = ""
    """The processor that LLVM generates code for; empty for an NPU."""
    chip: str = ""
    """The name that the vendor's runtime knows an NPU by."""
    fuses_contracts: bool = True
    """False where a separate matrix core, with no vector unit, runs them."""

    def __str__(self) -> str:
        """The text that `parse` turns back into this target."""
        name, base = next(
            (name, base)
            for name, base in TARGETS.items()
            if (base.cpu, base.chip) == (self.cpu, self.chip)
        )
        changes = vars(self).items() - vars(base).items()
        return ",".join([name, *sorted(f"{field}={value}" for field, value in changes)])

    @staticmethod
    def parse(text: str) -> Target:
        """A target's name, then any integer fields to change: `cpu,scratchpad_bytes=4096`."""
        name, *settings = text.split(",")
        if name != "cpu" and name not in TARGETS:
            raise ValueError(f"unknown target {name!r}: choose from cpu, {', '.join(TARGETS)}")
        target = host() if name == "cpu" else TARGETS[name]
        for field, _, value in (setting.partition("=") for setting in settings):
            if (
                type(getattr(target, field, None)) is not int
                or not value.isdigit()
                or not int(value)
            ):
                raise ValueError(f"{field}={value} does not set a target's field to a positive int")
            target = replace(target, **{field: int(value)})  # type: ignore[arg-type]
        return target


def _cpu(cpu: str, vector_bytes: int, registers: int, *math: str) -> Target:
    return Target(
        name="cpu",
        cores=4,
        scratchpad_bytes=512 * KIB,
        nearest_bytes=32 * KIB,
        alignment=64,
        vector_bytes=vector_bytes,
        burst_bytes=256,
        bytes_per_cycle=12,
        launch_cycles=3000,
        step_cycles=40,
        megahertz=3000,
        registers=registers,
        cpu=cpu,
        native_math=_EXACT_MATH | {"copysign", *math},
    )


def _ascend(chip: str) -> Target:
    cores, megahertz = CHIPS[chip].cube_cores * VECTOR_CORES_PER_CUBE, CHIPS[chip].megahertz
    return Target(
        name="ascend910b",
        cores=cores,
        scratchpad_bytes=192 * KIB,
        nearest_bytes=192 * KIB,
        alignment=32,
        vector_bytes=256,
        burst_bytes=128,
        bytes_per_cycle=1.6e12 / (megahertz * 1e6) / cores,
        launch_cycles=4000,
        step_cycles=300,
        megahertz=megahertz,
        needs_dma=True,
        native_math=_EXACT_MATH | {"exp", "log"},
        refused_dtypes=frozenset({DType.F64}),
        chip=chip,
        fuses_contracts=False,
    )


TARGETS = {
    "x86-64-v2": replace(_cpu("x86-64-v2", 16, 16), refused_dtypes=frozenset({DType.F16})),
    "x86-64-v3": _cpu("x86-64-v3", 32, 16, "fma"),
    "x86-64-v4": _cpu("x86-64-v4", 64, 32, "fma"),
    "armv8-a": _cpu("generic", 16, 32, "fma", "max"),
    "ascend910b": _ascend("Ascend910B2"),
    **{chip.lower(): _ascend(chip) for chip in CHIPS},
}


@cache
def host() -> Target:
    """This machine. Like torch, it keeps to AVX2 under `ATEN_CPU_CAPABILITY=avx2`."""
    features = llvm.get_host_cpu_features()
    if platform.machine() == "aarch64":
        level = "armv8-a"
    elif features["avx512vl"] and os.environ.get("ATEN_CPU_CAPABILITY") != "avx2":
        level = "x86-64-v4"
    else:
        level = "x86-64-v3" if features["avx2"] else "x86-64-v2"
    return replace(TARGETS[level], cores=os.cpu_count() or 1)
