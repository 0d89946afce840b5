"""Chooses what runs a plan."""

from collections.abc import Mapping

import numpy as np

from npucc.runtime.errors import DeviceError, OptionError
from npucc.runtime.executor import Executor
from npucc.runtime.plan import Plan


def executor_for(
    plan: Plan, constants: Mapping[int, np.ndarray], device: str | None = None
) -> Executor:
    """With `device="npu"`, a card. Otherwise this machine, which simulates an Ascend target.

    Each is imported only when chosen: the simulator needs MLIR, and a cpu artifact must not.
    """
    if device not in (None, "cpu", "npu"):
        raise OptionError(f"device must be 'cpu' or 'npu', not {device!r}")
    if plan.machine is not None:
        if device == "npu":
            raise DeviceError("a program for the cpu target cannot run on device 'npu'")
        from npucc.runtime.cpu.executor import CpuExecutor

        return CpuExecutor(plan, constants)
    if device == "npu":
        from npucc.runtime.ascend.device import Device

        return Device(plan, constants)
    from npucc.runtime.simulator.executor import Simulator

    return Simulator(plan, constants)
