"""The host follows a plan's branches and loops, against a fake of Huawei's runtime."""

from dataclasses import replace

import numpy as np
from test_card_launch import PLAN, fake, kernel  # noqa: F401

from npucc.runtime.ascend.device import Device
from npucc.runtime.control import Control
from npucc.runtime.plan import GlobalBuffer, InputPart, PlannedLaunch, Slot


def test_a_loop_reads_its_predicate_from_the_card(fake):  # noqa: F811
    def run_kernel(fake, code, cores, words):
        x, y = (fake.memory(address, 4).view(np.int32) for address in (words[0], words[-2]))
        y[:] = {b"copy": x, b"small": x < 100, b"double": x * 2}[code]

    fake.run_kernel = run_kernel
    plan = replace(
        PLAN,
        buffers=tuple(GlobalBuffer(name, "int32", (), (), 4) for name in "xcpny"),
        outputs=(4,),
        constants=(),
        arena=(Slot(1, ()), Slot(2, (1,))),
        parts=(InputPart(3, 1, 0),),
        kernels=tuple(kernel(name, "vector", 1, []) for name in ("copy", "small", "double")),
        launches=(
            PlannedLaunch(0, (0,), (1,)),
            PlannedLaunch(1, (1,), (2,)),
            PlannedLaunch(2, (1,), (3,), ties=((3, 1),)),
            PlannedLaunch(0, (1,), (4,)),
        ),
        controls=(Control("while", 2, 1, 2, 3),),
    )
    device = Device(plan, {})
    for start, end in ((3, 192), (100, 100)):
        x, y = np.array([[start], [0]], np.int32)
        device.run(plan.layout((0, 1)), [x.view(np.uint8), y.view(np.uint8)])
        assert y[0] == end
