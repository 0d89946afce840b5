"""How each torch op is written in the `npu` primitives. Importing this fills `LOWERINGS`."""

from npucc.passes.lowering import (  # noqa: F401
    activations,
    attention,
    blends,
    contractions,
    control,
    distances,
    fills,
    indexing,
    losses,
    norms,
    ordering,
    pointwise,
    pooling,
    quantization,
    recurrent,
    reductions,
    searching,
    threefry,
    views,
)
from npucc.passes.lowering.registry import LOWERINGS

__all__ = ["LOWERINGS"]
