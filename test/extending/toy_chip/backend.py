"""The chip as rows of a target, and the step from a tile kernel to its bytes."""

import math

from npucc.dialects.dtypes import DType
from npucc.dialects.hardware import GLOBAL, KIB, Core, Link, MatrixUnit, Memory
from npucc.dialects.targets import EXACT_MATH, Target
from npucc.dialects.tensor import Space
from npucc.dialects.writer import to_module
from npucc.passes.backend import Backend, KernelCode
from npucc.passes.schedule.footprint import Overflow

UNIT = MatrixUnit(
    "mac",
    core="tile",
    operands=DType.F32,
    sums=DType.F32,
    m=4,
    n=8,
    k=2,
    cycles=1,
    operands_in="sram",
    sums_in="sram",
    feed_bytes_per_cycle=64,
    deepest=128,
)
TOY = Target(
    backend="toy",
    chip="toy1",
    kinds=(Core("tile", count=4, vector_bytes=64, scratchpad="sram", nearest="sram"),),
    memories=(Memory("sram", 16 * KIB),),
    links=(Link(GLOBAL, "sram", 16), Link("sram", GLOBAL, 16)),
    units=(UNIT,),
    megahertz=500,
    burst_bytes=64,
    run_bytes=256,
    launch_cycles=500,
    solo_cycles=500,
    step_cycles=50,
    native_math=EXACT_MATH | {"exp"},
)


class ToyBackend(Backend):
    name = "toy"
    targets = {"toy": TOY}

    def lower(self, kernel, target, room):
        """The chip runs the tile IR as it is, once it fits."""
        needed = sum(each.volume.constant * each.dtype.bytes for each in kernel.scratch)
        needed += max(map(staged_bytes, kernel.ops))
        if needed > target.scratchpad.capacity:
            raise Overflow("sram", needed)
        return to_module(kernel)

    def assemble(self, module, tiled, kernel, target):
        properties = {"capacity": target.scratchpad.capacity}
        return KernelCode({"kernel.mlir": str(module).encode()}, properties)


def staged_bytes(op):
    """While an op runs, the scratchpad also holds each global element that it touches."""
    extents = dict(enumerate(op.extents, op.depth))
    return sum(
        math.prod(extent.constant for n, extent in extents.items() if n in access.axes)
        * access.tensor.dtype.bytes
        for access in {*op.reads, op.write}
        if access.tensor.space is Space.GLOBAL
    )
