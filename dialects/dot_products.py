"""The CPUs' instructions that add a few narrow products to each 32-bit lane of a vector."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from npucc.dialects.dtypes import DType


@dataclass(frozen=True)
class DotProduct:
    """Each lane of each operand holds as many elements of the depth as fit in it."""

    operands: DType
    cycles: float
    features: Mapping[str, str]
    """For each chip that may have it, the feature that says so, as LLVM names it."""
    intrinsics: Mapping[int, str]
    """LLVM's name for it, by the bytes in a vector."""
    mixed_signs: bool = False
    """If so, the unsigned operand comes first."""
    accumulates: bool = True
    """Whether it takes the earlier sums, or needs an addition after it."""
    nibbles: bool = False
    """If so, it adds only pairs of products, in 16 bits that saturate. So it takes only an
    unsigned operand of four bits, and `pmaddwd` finishes the sums of a group."""
    short: bool = False
    """If so, it adds only pairs too, and `pmaddwd` widens them at once. So it takes a signed
    operand of seven bits."""
    spared_rows: int = 0
    """How many rows of sums give their registers to its constants."""
    longest_group: int = 2**13
    """The most products that its sums are sure to hold, of bytes less their zero points."""


_EVERY_X86 = {"x86-64-v2": "ssse3", "x86-64-v3": "avx2", "x86-64-v4": "avx512bw"}
_PMADDUBSW = {
    16: "x86.ssse3.pmadd.ub.sw.128",
    32: "x86.avx2.pmadd.ub.sw",
    64: "x86.avx512.pmaddubs.w.512",
}

DOT_PRODUCTS = {
    "pmaddwd": DotProduct(
        DType.I16,
        cycles=0.6,
        features=_EVERY_X86,
        intrinsics={
            16: "x86.sse2.pmadd.wd",
            32: "x86.avx2.pmadd.wd",
            64: "x86.avx512.pmaddw.d.512",
        },
        accumulates=False,
    ),
    "pmaddubsw": DotProduct(
        DType.I8,
        cycles=0.6,
        features=_EVERY_X86,
        intrinsics=_PMADDUBSW,
        mixed_signs=True,
        accumulates=False,
        nibbles=True,
        longest_group=32,  # each half of a lane sums 16 products, of at most 15 x 128
    ),
    "pmaddubsw_pmaddwd": DotProduct(
        DType.I8,
        cycles=1,
        features=_EVERY_X86,
        intrinsics=_PMADDUBSW,
        mixed_signs=True,
        accumulates=False,
        short=True,
        spared_rows=2,
    ),
    "vpdpbusd": DotProduct(
        DType.I8,
        cycles=0.5,
        features={"x86-64-v3": "avxvnni", "x86-64-v4": "avx512vnni"},
        intrinsics={size: f"x86.avx512.vpdpbusd.{8 * size}" for size in (16, 32, 64)},
        mixed_signs=True,
    ),
    "vdpbf16ps": DotProduct(
        DType.BF16,
        cycles=0.5,
        features={"x86-64-v4": "avx512bf16"},
        intrinsics={size: f"x86.avx512bf16.dpbf16ps.{8 * size}" for size in (16, 32, 64)},
        longest_group=0,
    ),
    "sdot": DotProduct(
        DType.I8, cycles=0.5, features={"generic": "dotprod"}, intrinsics={16: "aarch64.neon.sdot"}
    ),
}
