"""The CPUs, as rows of a target, and which of them this machine is."""

from __future__ import annotations

import os
import platform
from collections.abc import Collection
from dataclasses import dataclass

import llvmlite.binding as llvm

from npucc.dialects.dot_products import DOT_PRODUCTS
from npucc.dialects.dtypes import DType
from npucc.dialects.hardware import GLOBAL, KIB, Core, Link, MatrixUnit, Memory

CACHES = (
    Memory("l1", 32 * KIB, spills=True),
    Memory("l2", 512 * KIB, spills=True, streams=8),
    Memory("l3", 32 * KIB * KIB, spills=True, latency=512),  # all of it: the cores share it
)
LINKS = Link(GLOBAL, "l2", 12), Link("l2", GLOBAL, 12)


@dataclass(frozen=True)
class Baseline:
    """What every processor of one level of an architecture has."""

    architecture: str
    chip: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    math: tuple[str, ...] = ()
    """Ops that are one instruction. A `select` then costs none: it masks the one before it."""
    refused_dtypes: frozenset[DType] = frozenset()

    @property
    def core(self) -> Core:
        return Core("cpu", 4, self.vector_bytes, self.registers, scratchpad="l2", nearest="l1")

    @property
    def units(self) -> tuple[MatrixUnit, ...]:
        return tuple(map(self._multiply_add, (DType.F32, DType.F64, DType.I32, DType.I64)))

    def dot_products(self, features: Collection[str]) -> list[str]:
        """Those that these features bring."""
        rows = DOT_PRODUCTS.items()
        return [name for name, row in rows if row.features.get(self.chip) in features]

    def _multiply_add(self, dtype: DType) -> MatrixUnit:
        """Six rows of sums fill three quarters of the registers."""
        words = dtype.bytes // 4
        return MatrixUnit(
            *("fma", "cpu", dtype, dtype, 1, self.vector_bytes // 4, 1),
            cycles=words / 2 if dtype.is_float else words**2,
            operands_in="l2",
            sums_in="l2",
            feed_bytes_per_cycle=32,
            deepest=384,
            block=(6, self.registers // 8 // words),
            panels=True,
            unpacks=True,
        )


_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

LEVELS = {
    "x86-64-v2": Baseline("x86_64", "x86-64-v2", _V2, 16, 16, (), frozenset({DType.F16})),
    "x86-64-v3": Baseline("x86_64", "x86-64-v3", _V3, 32, 16, ("fma",)),
    "x86-64-v4": Baseline("x86_64", "x86-64-v4", _V4, 64, 32, ("fma", "select")),
    "armv8-a": Baseline("aarch64", "generic", (), 16, 32, ("fma", "max")),
}


def host_level() -> tuple[str, list[str]]:
    """This machine's level, and the dot products that it has beyond that.

    Like torch, it keeps to AVX2 under `ATEN_CPU_CAPABILITY=avx2`.
    """
    features = llvm.get_host_cpu_features()
    if platform.machine() == "aarch64":
        name = "armv8-a"
    elif features["avx512vl"] and os.environ.get("ATEN_CPU_CAPABILITY") != "avx2":
        name = "x86-64-v4"
    else:
        name = "x86-64-v3" if features["avx2"] else "x86-64-v2"
    present = {feature for feature, has in features.items() if has}
    return name, LEVELS[name].dot_products(present - {*LEVELS[name].features})
