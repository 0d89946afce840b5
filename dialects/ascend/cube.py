"""How Huawei's library feeds the cube from L1, and so which products it gets right.

The routine is `mma_tile`, in LocalMmad.cpp of Ascend/AscendNPU-IR. It cuts the depth into passes,
each of which fills half of L0A and of L0B, or all of them if a half is too small.
"""

from npucc.dialects.ascend.chip import BLOCK, FRACTAL, Chip


def fits_l0(side: int, element_bytes: int) -> bool:
    """Whether the least pass over a tile with this many rows or columns fits. Else it traps."""
    return side * max(FRACTAL * element_bytes, BLOCK) <= Chip.capacity("l0ab")


def may_overrun_l0b(columns: int, depth_bytes: int, n: int | None = None) -> bool:
    """For a transposed right tile of which `n` columns are multiplied, or any number if None.

    Given fewer fractals of columns than the tile has, but no fewer than it has blocks of depth,
    each pass copies the tile's whole depth instead of its own part.
    """
    whole, blocks = columns // FRACTAL, depth_bytes // BLOCK
    used = whole - 1 if n is None else -(-n // FRACTAL)
    return blocks <= used < whole and used * FRACTAL * depth_bytes > Chip.capacity("l0ab") // 2
