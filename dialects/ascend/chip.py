"""What every Ascend 910B has in common. docs/ascend.md gives the source of each figure."""

from enum import StrEnum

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
