"""How each torch op is written in the `npu` primitives. Importing this fills `LOWERINGS`."""

from npucc.passes.lowering import (  # noqa: F401
    activations,
    attention,
    bags,
    blends,
    contractions,
    control,
    distances,
    fills,
    indexing,
    losses,
    norms,
    ordering,
    padding,
    pointwise,
    pooling,
    quantization,
    recurrent,
    reductions,
    resizing,
    sampling,
    searching,
    special,
    threefry,
    views,
)
from npucc.passes.lowering.registry import LOWERINGS

BUILT_IN = dict(LOWERINGS)
"""The table before any user has added to it."""

__all__ = ["BUILT_IN", "LOWERINGS"]
