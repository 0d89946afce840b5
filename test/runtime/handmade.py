"""A plan whose one kernel is written by hand, to test the runtime apart from the compiler."""

import platform

from llvmlite import ir

from npucc.runtime.arrays import NumpyArrays
from npucc.runtime.calls import calls_by_size
from npucc.runtime.cpu.executor import OBJECT_FILE, CpuExecutor
from npucc.runtime.native.emitter import Emitter, object_code
from npucc.runtime.plan import (
    CompiledKernel,
    DynamicSize,
    GlobalBuffer,
    Machine,
    Plan,
    PlannedLaunch,
    Slot,
)


def increment_kernel(cycles_per_tile):
    """result[i] = operand[i] + 1, by way of the scratch. A negative operand fails its check."""
    module = ir.Module()
    f = Emitter(module, "npucc_kernel", 5)
    buffers, _, begin, end, scratch = f.arguments
    with f.each(f.sub(end, begin)) as step:
        tile = f.add(begin, step)
        f.store(f.load(f.load(buffers, 0), tile), scratch)
        with f.when(f.compare(f.load(scratch), "<", 0)):
            f.ret(1)
        f.store(f.add(f.load(scratch), 1), f.load(buffers, 1), tile)
    f.ret()
    properties = {
        "tiles": "s0",
        "work": f"s0 * {cycles_per_tile}",
        "scratch_bytes": 8,
        "messages": ["a value is negative"],
    }
    return CompiledKernel("increment", {OBJECT_FILE: object_code(module)}, properties)


def add_three(cycles_per_tile=100_000):
    """A function that adds 3 to an int64 vector, in three launches that go through the arena."""
    plan = Plan(
        target="cpu",
        sizes=(DynamicSize("length"),),
        buffers=tuple(GlobalBuffer(name, "int64", ("s0",), (1,), "8 * s0") for name in "xaby"),
        inputs=(0,),
        outputs=(3,),
        constants=(),
        arena=(Slot(1, ()), Slot(2, (1,))),
        kernels=(increment_kernel(cycles_per_tile),),
        launches=tuple(PlannedLaunch(0, (step,), (step + 1,)) for step in range(3)),
        machine=Machine(platform.machine(), ()),
    )
    call_at = calls_by_size(CpuExecutor(plan, {}), NumpyArrays())
    return lambda x: call_at(x.shape)(x)[0]
