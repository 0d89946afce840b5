"""How a kernel tells the host that one of its checks failed."""

import numpy as np

from npucc.dialects.ascend.chip import STATUS_WORDS, VECTOR_CORES_PER_CUBE
from npucc.runtime.errors import KernelError
from npucc.runtime.plan import CompiledKernel


def new_status(kernel: CompiledKernel) -> np.ndarray | None:
    """The extra buffer that a kernel with checks takes."""
    if not kernel.properties["messages"]:
        return None
    per_block = VECTOR_CORES_PER_CUBE if kernel.properties["core_type"] == "mix" else 1
    return np.zeros(kernel.properties["cores"] * per_block * STATUS_WORDS, np.int32)


def raise_on_failure(kernel: CompiledKernel, status: np.ndarray | None) -> None:
    if status is not None and (failed := int(status.max())):
        raise KernelError(kernel.properties["messages"][failed - 1])
