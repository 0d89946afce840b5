"""The chips with the 910B's cores, `dav-c220`. docs/ascend-timing.md gives each figure's source."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from npucc.dialects.dtypes import DType
from npucc.dialects.hardware import GLOBAL, KIB, Core, Link, MatrixUnit, Memory

BLOCK = 32
"""Bytes in the unit that on-chip addresses and row strides are multiples of."""

REPEAT = 256
"""Bytes of each operand that the vector unit takes in one cycle."""

FRACTAL = 16
"""The side of the square that the cube unit multiplies in one step."""

VECTOR_CORES_PER_CUBE = 2

STATUS_WORDS = BLOCK // 4
"""The int32 words of a kernel's status that each core stores: a block, so that none is shared."""

L2 = "l2"
"""The cache that all cores share, through which every access to global memory goes."""

SECTOR = 128
"""Bytes that a DMA moves of each separate run, however short that is."""

DMA_LATENCY = 497
"""Cycles from the end of a DMA's turn on its pipe until whatever waits for it may start."""

FLAG_LATENCY = DMA_LATENCY
"""Cycles for a flag to pass between the cube core and the vector cores of a block."""

STEP_CYCLES = 300
"""What the scheduler allows for starting one op on one tile."""

BIAS_COLUMNS = 256
"""What the table holds from which the cube takes a bias: 1 KiB of sums."""

FEEDS = 256, 128
"""Bytes a cycle from L1 to L0A and to L0B. One pipe does both in turn."""


def cube_cycles(element_bytes: int) -> int:
    """For one step, which multiplies two fractals that are a block deep."""
    return 2 if element_bytes == 4 else 1


def start_cycles(cores: int, loaded: float = math.inf) -> float:
    """From a launch until the first load is under way, if each core loads so many bytes in all."""
    small, large = 882 + 15.9 * cores, 1575 + 32.7 * cores
    return 300 + small + (large - small) * min(1, loaded / 25_000) - DMA_LATENCY


class MemorySpace(StrEnum):
    """A memory. Each is the memory space of a memref."""

    GLOBAL = "gm"
    UNIFIED = "ub"
    L1 = "l1"
    ACCUMULATOR = "l0c"


@dataclass(frozen=True)
class Bandwidths:
    """In GB/s, as measured on a chip at this clock."""

    megahertz: int
    hbm: float
    """For all cores together."""
    links: Mapping[tuple[str, str], float]
    """For one core, while the others leave it room."""


_910B1 = Bandwidths(
    megahertz=1850,
    hbm=1617,
    links={
        (GLOBAL, MemorySpace.UNIFIED): 100.9,
        (L2, MemorySpace.UNIFIED): 137,
        (MemorySpace.UNIFIED, L2): 93,
        (GLOBAL, MemorySpace.L1): 135,
        (L2, MemorySpace.L1): 110 * 1.85,
        (MemorySpace.ACCUMULATOR, L2): 70,
    },
)
_910B4 = Bandwidths(
    megahertz=1500,
    hbm=1060,
    links={
        (GLOBAL, MemorySpace.UNIFIED): 64.4,
        (L2, MemorySpace.UNIFIED): 87.4,
        (MemorySpace.UNIFIED, L2): 64.8,
        (GLOBAL, MemorySpace.L1): 82.5,
        (L2, MemorySpace.L1): 110 * 1.5,
        (MemorySpace.ACCUMULATOR, L2): 46.7,
    },
)


@dataclass(frozen=True)
class Chip:
    """All that sets one chip apart. Each runs the kernels of any other."""

    cube_cores: int
    megahertz: int
    l2_mebibytes: int = 192
    built_as: str = ""
    """Its twin, if Huawei's compiler does not know it."""

    in_each_core = (
        Memory(MemorySpace.UNIFIED, 192 * KIB, BLOCK, copies=2),
        Memory(MemorySpace.L1, 512 * KIB, BLOCK, copies=2),
        Memory("l0ab", 64 * KIB, BLOCK, copies=2),  # each of L0A and L0B
        Memory(MemorySpace.ACCUMULATOR, 128 * KIB, FRACTAL * 4),
    )

    @classmethod
    def capacity(cls, memory: str) -> int:
        return next(each.capacity for each in cls.in_each_core if each.name == memory)

    @property
    def kinds(self) -> tuple[Core, ...]:
        count, buffer = self.cube_cores * VECTOR_CORES_PER_CUBE, MemorySpace.UNIFIED
        vector = Core("vector", count, REPEAT, scratchpad=buffer, nearest=buffer, temporaries=3)
        cube = Core("cube", self.cube_cores, partners=VECTOR_CORES_PER_CUBE)
        # Huawei's compiler takes minutes over a body of a thousand instructions.
        return replace(vector, window_taps=49, bytes_from=DType.F16, shortest_run=BLOCK), cube

    @property
    def l2(self) -> Memory:
        """Given whole, since what one core has read is there for all."""
        return Memory(L2, self.l2_mebibytes * KIB * KIB, spills=True, latency=DMA_LATENCY)

    @property
    def memories(self) -> tuple[Memory, ...]:
        return *self.in_each_core, self.l2

    @property
    def _measured(self) -> Bandwidths:
        return _910B4 if self.megahertz == _910B4.megahertz else _910B1

    @property
    def hbm_bytes_per_cycle(self) -> float:
        return self._measured.hbm * 1e3 / self.megahertz

    def rate(self, source: str, destination: str) -> float:
        """Bytes a cycle for one core alone. All stores go to L2, which writes them back."""
        ends = source, L2 if destination == GLOBAL else destination
        return self._measured.links[ends] * 1e3 / self._measured.megahertz

    @property
    def links(self) -> tuple[Link, ...]:
        vector, cube = self.kinds
        sides = (
            (vector, MemorySpace.UNIFIED, MemorySpace.UNIFIED),
            (cube, MemorySpace.L1, MemorySpace.ACCUMULATOR),
        )
        return tuple(
            Link(start, end, min(self.rate(start, end), share))
            for kind, loaded, stored in sides
            for far, share in ((GLOBAL, self.hbm_bytes_per_cycle / kind.count), (L2, math.inf))
            for start, end in ((far, loaded), (stored, far))
        )

    @property
    def units(self) -> tuple[MatrixUnit, ...]:
        def mmad(operands: DType, sums: DType, *halves: DType) -> MatrixUnit:
            return MatrixUnit(
                *("mmad", "cube", operands, sums, FRACTAL, FRACTAL, BLOCK // operands.bytes),
                cycles=cube_cycles(operands.bytes),
                operands_in=MemorySpace.L1,
                sums_in=MemorySpace.ACCUMULATOR,
                feed_bytes_per_cycle=2 / sum(1 / feed for feed in FEEDS),
                deepest=1024 // min(2, operands.bytes),
                takes_matrices=True,
                stores=frozenset({sums, *halves}),
                relu=sums.is_float,
                biases=frozenset({sums, *halves[:1]}),
                bias_columns=BIAS_COLUMNS,
            )

        halves = DType.F16, DType.BF16
        floats = (mmad(dtype, DType.F32, *halves) for dtype in (*halves, DType.F32))
        return *floats, mmad(DType.I8, DType.I32)

    def launch_cycles(self, cores: int) -> int:
        """What a kernel takes beyond its work: the start, and a wait for a load and a store."""
        return round(start_cycles(cores) + 2 * DMA_LATENCY)


CHIPS = {
    "Ascend910B1": Chip(24, 1850),
    "Ascend910B2": Chip(24, 1800),
    "Ascend910B2C": Chip(24, 1800),
    "Ascend910B3": Chip(20, 1800),
    "Ascend910B4": Chip(20, 1500, 96),
    "Ascend910B4-1": Chip(20, 1500, 168),
    "Ascend910_9362": Chip(20, 1500, 168),
    "Ascend910_9363": Chip(20, 1500, 168, built_as="Ascend910_9362"),
    "Ascend910_9372": Chip(20, 1800),
    "Ascend910_9381": Chip(24, 1800),
    "Ascend910_9382": Chip(24, 1800),
    "Ascend910_9391": Chip(24, 1850),
    "Ascend910_9392": Chip(24, 1850),
}
"""By the name that Huawei's runtime reports."""
