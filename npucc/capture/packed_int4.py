"""torch's CPU ops on 4-bit weights, as plain ops on the same packed bytes.

Rows are packed in blocks, each stored column by column. The layout follows the vector width that
this process's torch uses, as it does for eager.
"""

import platform

import torch

from npucc.torch_internals.decomposition_tables import Decompositions

aten = torch.ops.aten


def _blocks(rows: int) -> list[tuple[int, int, int]]:
    """For the whole blocks and the rest: the rows in all, in a block, and between a byte's two."""
    capability = torch.backends.cpu.get_cpu_capability()
    is_neon = platform.machine() == "aarch64" and capability != "SVE256"
    size = 64 if capability == "AVX512" else 16 if is_neon else 32
    apart, rest = size // 2 if capability.startswith("AVX") else 1, rows % size
    return [each for each in ((rows - rest, size, apart), (rest, rest, 1)) if each[0]]


def _packed(levels: torch.Tensor, inner_tiles: int) -> torch.Tensor:
    rows, depth = levels.shape
    blocks, parts = _blocks(rows), []
    for part, (_, size, apart) in zip(levels.split([each[0] for each in blocks]), blocks):
        low, high = part.to(torch.uint8).reshape(-1, size // 2 // apart, 2, apart, depth).unbind(2)
        parts.append((low | high << 4).permute(0, 3, 1, 2).reshape(-1, depth // 2))
    return torch.cat(parts)


def _unpacked(packed: torch.Tensor) -> torch.Tensor:
    rows, depth = packed.shape[0], 2 * packed.shape[1]
    blocks, parts = _blocks(rows), []
    for part, (_, size, apart) in zip(packed.split([each[0] for each in blocks]), blocks):
        pairs = part.reshape(-1, depth, size // 2 // apart, apart).permute(0, 2, 3, 1)
        shifts = torch.arange(0, 8, 4, dtype=torch.uint8).view(2, 1, 1)
        parts.append((pairs.unsqueeze(2) >> shifts & 15).reshape(-1, depth))
    return torch.cat(parts)


def _product(
    x: torch.Tensor, packed: torch.Tensor, group: int, pairs: torch.Tensor
) -> torch.Tensor:
    scale, offset = pairs.float().permute(1, 0, 2).unsqueeze(2).unbind(3)
    weight = (_unpacked(packed).unflatten(1, (-1, group)).float() - 8) * scale + offset
    return (x.float() @ weight.flatten(1).T).to(x.dtype)


PACKED_INT4: Decompositions = {
    aten._convert_weight_to_int4pack_for_cpu.default: _packed,
    aten._weight_int4pack_mm_for_cpu.default: _product,
}
