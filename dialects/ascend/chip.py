"""The chips with the 910B's cores, `dav-c220`. docs/ascend.md gives the source of each figure."""

from dataclasses import dataclass
from enum import StrEnum


@dataclass(frozen=True)
class Chip:
    """All that sets one chip apart. Each runs the kernels of any other."""

    cube_cores: int
    megahertz: int
    built_as: str = ""
    """Its twin, if Huawei's compiler does not know it."""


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

BLOCK = 32
"""Bytes in the unit that on-chip addresses and row strides are multiples of."""

REPEAT = 256
"""Bytes of each operand that the vector unit takes in one cycle."""

FRACTAL = 16
"""The side of the square that the cube unit multiplies in one step."""


class Space(StrEnum):
    """A memory. Each is the memory space of a memref."""

    GLOBAL = "gm"
    UNIFIED = "ub"
    L1 = "l1"
    ACCUMULATOR = "l0c"


CAPACITY = {Space.UNIFIED: 192 * 1024, Space.L1: 512 * 1024, Space.ACCUMULATOR: 128 * 1024}
"""Bytes in each memory of one core."""

L0_OPERAND_BYTES = 64 * 1024
"""Bytes in each of L0A and L0B, through which the cube streams its operands from L1."""

VECTOR_CORES_PER_CUBE = 2

STATUS_WORDS = BLOCK // 4
"""The int32 words of a kernel's status that each core stores: a block, so that none is shared."""
