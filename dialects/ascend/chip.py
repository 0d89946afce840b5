"""The chips with the 910B's cores, `dav-c220`. docs/ascend.md gives the source of each figure."""

from dataclasses import dataclass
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


class Space(StrEnum):
    """A memory. Each is the memory space of a memref."""

    GLOBAL = "gm"
    UNIFIED = "ub"
    L1 = "l1"
    ACCUMULATOR = "l0c"


@dataclass(frozen=True)
class Chip:
    """All that sets one chip apart. Each runs the kernels of any other."""

    cube_cores: int
    megahertz: int
    built_as: str = ""
    """Its twin, if Huawei's compiler does not know it."""

    memories = (
        Memory(Space.UNIFIED, 192 * KIB, BLOCK, copies=2),
        Memory(Space.L1, 512 * KIB, BLOCK, copies=2),
        Memory("l0ab", 64 * KIB, BLOCK, copies=2),  # each of L0A and L0B
        Memory(Space.ACCUMULATOR, 128 * KIB, FRACTAL * 4),
    )

    @classmethod
    def capacity(cls, memory: str) -> int:
        return next(each.capacity for each in cls.memories if each.name == memory)

    @property
    def kinds(self) -> tuple[Core, ...]:
        count, buffer = self.cube_cores * VECTOR_CORES_PER_CUBE, Space.UNIFIED
        vector = Core("vector", count, REPEAT, scratchpad=buffer, nearest=buffer, temporaries=3)
        return vector, Core("cube", self.cube_cores)

    @property
    def links(self) -> tuple[Link, ...]:
        cube = 1.6e12 / (self.megahertz * 1e6) / self.cube_cores
        vector = cube / VECTOR_CORES_PER_CUBE
        return (
            *(Link(GLOBAL, Space.UNIFIED, vector), Link(Space.UNIFIED, GLOBAL, vector)),
            *(Link(GLOBAL, Space.L1, cube), Link(Space.ACCUMULATOR, GLOBAL, cube)),
        )

    @property
    def units(self) -> tuple[MatrixUnit, ...]:
        return tuple(
            MatrixUnit(
                *("mmad", "cube", dtype, DType.F32, FRACTAL, FRACTAL, BLOCK // dtype.bytes),
                cycles=dtype.bytes // 2,
                operands_in=Space.L1,
                sums_in=Space.ACCUMULATOR,
                feed_bytes_per_cycle=256,
                deepest=512,
                flat=True,
            )
            for dtype in (DType.F16, DType.BF16, DType.F32)
        )


CHIPS = {
    "Ascend910B1": Chip(24, 1850),
    "Ascend910B2": Chip(24, 1800),
    "Ascend910B2C": Chip(24, 1800),
    "Ascend910B3": Chip(20, 1800),
    "Ascend910B4": Chip(20, 1500),
    "Ascend910B4-1": Chip(20, 1500),
    "Ascend910_9362": Chip(20, 1500),
    "Ascend910_9363": Chip(20, 1500, built_as="Ascend910_9362"),
    "Ascend910_9372": Chip(20, 1800),
    "Ascend910_9381": Chip(24, 1800),
    "Ascend910_9382": Chip(24, 1800),
    "Ascend910_9391": Chip(24, 1850),
    "Ascend910_9392": Chip(24, 1850),
}
"""By the name that Huawei's runtime reports."""
