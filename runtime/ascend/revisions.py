"""Recognizes the kernels of format 1 artifacts that a card would get wrong."""

from npucc.dialects.ascend.cube import may_overrun_l0b
from npucc.runtime.plan import Plan


def overruns_l0b(plan: Plan, index: int) -> bool:
    """Whether the kernel predates the rule on L0B, and has a tile that can break it."""
    kernel = plan.kernels[index]
    facts = kernel.properties
    if "revision" in facts or b"b_transpose" not in kernel.files.get("hivm.mlir", b""):
        return False
    operand = next(launch.operands[0] for launch in plan.launches if launch.kernel == index)
    _, columns, depth = facts["tile_sizes"]
    return may_overrun_l0b(columns, depth * (4 if plan.buffers[operand].dtype == "float32" else 2))
