"""The rows that a target is made of: cores, memories, links and matrix units."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from npucc.dialects.dtypes import DType

GLOBAL = "global"
"""The memory that holds whole tensors, which every target has and no row describes."""

KIB = 1024

_SCALING_CYCLES = 1  # for a vector of sums: a multiplication of two scales, and a multiply-add


@dataclass(frozen=True)
class Memory:
    """One core's share of a memory that is nearer than the global one."""

    name: str
    capacity: int
    alignment: int = 1
    """The bytes that each row is padded to."""
    copies: int = 1
    """How many it holds of each tile that is moved, so that moving overlaps computing."""
    spills: bool = False
    """Whether, as in a cache, exceeding the capacity only costs time. If not, what it holds must
    be copied to it, and must have a static size."""
    streams: int = 0
    """How many runs of addresses it prefetches at once by itself."""
    latency: int = 0
    """Cycles from the end of a copy to or from it until what waits for that may start."""


@dataclass(frozen=True)
class Link:
    """One memory can be copied to another, at this rate for each core while all are busy."""

    source: str
    destination: str
    bytes_per_cycle: float


@dataclass(frozen=True)
class Core:
    """A kind of core."""

    name: str
    count: int
    vector_bytes: int = 0
    registers: int = 0
    scratchpad: str = ""
    """The memory that holds its tiles."""
    nearest: str = ""
    """The memory from which reading again costs nothing."""
    temporaries: int = 0
    """The whole tiles that it holds while it works through a body, for want of registers."""
    partners: int = 1
    """For one that only multiplies: how many vector cores work with it on a tile."""
    window_taps: int = 27
    """The most taps of a sliding window that it takes faster unrolled than in a loop."""
    bytes_from: DType | None = None
    """The float type, if it has one, that a single instruction rounds and clamps to bytes."""
    shortest_run: int = 1
    """The elements in a run that it adds to another run at full speed, and without moving it."""


@dataclass(frozen=True)
class MatrixUnit:
    """An instruction that adds an m x k matrix times a k x n one to m x n sums."""

    name: str
    core: str
    operands: DType
    sums: DType
    m: int
    n: int
    k: int
    cycles: float
    operands_in: str
    sums_in: str
    """The memories that hold a block of each operand, and a tile of sums."""
    feed_bytes_per_cycle: float
    """The rate at which it reads operands from there."""
    deepest: int
    """The most products in one run of additions, which bounds a block and its rounding error."""
    block: tuple[int, int] = (1, 1)
    """How many instructions must be under way, down and across, for it to keep that pace."""
    panels: bool = False
    """Whether the right operand must first be rearranged into panels as wide as a block."""
    takes_matrices: bool = False
    """Whether its operands are copied to it as whole matrices, and not loaded as it goes. A block
    is then of one batch, its depth is a run of one axis, and its sides are made of bands."""
    longest_side: int = 1024
    """The most rows or columns in a tile."""
    stores: frozenset[DType] = frozenset()
    """The types that it can round its sums to as it stores them in global memory by itself."""
    relu: bool = False
    """Whether it can store zero for a negative sum."""
    biases: frozenset[DType] = frozenset()
    bias_columns: int = 0
    """Its sums can start from a row of one of those types, which is at most this long."""
    mixed_signs: bool = False
    """Whether one operand, and it may be either, must be unsigned and the other signed."""
    nibbles: bool = False
    """Whether it is exact only if the unsigned operand has four bits."""
    short: bool = False
    """Whether it is exact only if the signed operand has seven bits."""
    unpacks: bool = False
    """Whether operands pass through registers, where they can be unpacked and dequantized."""
    longest_group: int = 0
    """The most products that it can sum and then scale, as it goes along the depth."""

    def takes(self, dtypes: Collection[DType], nibbles: bool = False, short: bool = False) -> bool:
        """Whether it multiplies operands of these dtypes, as they are or once they are widened."""
        own = self.operands
        if (self.nibbles and not nibbles) or (self.short and not short):
            return False
        if self.mixed_signs:
            signs = {(dtype.bits, dtype.is_unsigned) for dtype in dtypes}
            return signs == {(own.bits, False), (own.bits, True)}
        if own.is_float:
            return own is self.sums or {*dtypes} == {own}
        return own is self.sums or all(
            own.lowest <= dtype.lowest and dtype.highest <= own.highest for dtype in dtypes
        )

    def scaling(self, group: int) -> MatrixUnit:
        """The unit as it is when it scales groups of this length. Each sum then has a total too."""
        rows, across = self.block
        cycles = self.cycles + _SCALING_CYCLES * self.k / group
        return replace(self, cycles=cycles, block=(rows, max(1, across // 2)))

    @property
    def cycles_per_product(self) -> float:
        return self.cycles / (self.m * self.n * self.k)

    @property
    def rows(self) -> int:
        return self.m * self.block[0]

    def width(self, columns: int | None = None) -> int:
        """The columns in a block, or fewer instructions' worth if those cover `columns`."""
        needed = self.block[1] if columns is None else -(-columns // self.n)
        return self.n * max(1, min(self.block[1], needed))
