"""The three ops that a program's random numbers come from. Each is a pure function of a key.

Their bodies run only when `npucc.check` wants eager's values for a program's own draws.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from npucc.passes.lowering.threefry import threefry


@torch.library.custom_op("npucc_random::key", mutates_args=())
def key_of(generator: Tensor) -> Tensor:
    """The int32[2] key of one call, from the int64[2] seed and count of calls."""
    seed, calls = ((x.int(), (x >> 32).int()) for x in generator)
    return torch.stack(threefry(seed, calls))


@torch.library.custom_op("npucc_random::bits", mutates_args=())
def bits(
    size: Sequence[int], dtype: torch.dtype, key: Tensor | None = None, draw: int = 0
) -> Tensor:
    """Uniform int32 or int64. A graph is traced without keys, and gets them afterwards."""
    low, high = _words(size, key, draw)
    return low if dtype == torch.int32 else high.long() << 32 | low.long() & 0xFFFFFFFF


@torch.library.custom_op("npucc_random::normal", mutates_args=())
def normal(size: Sequence[int], key: Tensor | None = None, draw: int = 0) -> Tensor:
    """Standard normal float32."""
    first, second = _words(size, key, draw)
    uniform = ((first & 0x7FFFFFFF).float() + 0.5) * 2.0**-31
    return (-2 * uniform.log()).sqrt() * (second.float() * (math.pi * 2.0**-32)).sin()


key_of.register_fake(lambda generator: torch.empty(2, dtype=torch.int32))
bits.register_fake(lambda size, dtype, key=None, draw=0: torch.empty(size, dtype=dtype))
normal.register_fake(lambda size, key=None, draw=0: torch.empty(size, dtype=torch.float32))

KEY = torch.ops.npucc_random.key.default
BITS = torch.ops.npucc_random.bits.default
NORMAL = torch.ops.npucc_random.normal.default


def _words(size: Sequence[int], key: Tensor | None, draw: int) -> tuple[Tensor, Tensor]:
    assert key is not None
    positions = torch.arange(math.prod(size), dtype=torch.int32).view(tuple(size))
    return threefry((key[0], key[1]), (positions, draw))
