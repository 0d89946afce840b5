"""Runs Ascend kernels on NumPy, core by core, and stops at anything the chip leaves undefined."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from torch_mlir import ir

from npucc.dialects.ascend.ops import ascend_context
from npucc.runtime.ascend.revisions import overruns_l0b
from npucc.runtime.ascend.status import new_status, raise_on_failure
from npucc.runtime.errors import SimulatorError
from npucc.runtime.executors import Executor
from npucc.runtime.measurements import Measurement
from npucc.runtime.plan import Kernel, Plan
from npucc.runtime.simulator.interpreter import Interpreter
from npucc.runtime.simulator.races import Core
from npucc.runtime.simulator.repair import with_whole_columns
from npucc.runtime.simulator.storage import JUNK, Fault
from npucc.runtime.simulator.timing import Clock

SOURCE = "ascend.mlir"
"""The kernel's file that the simulator runs, and whose lines its errors name."""


class SimulatedKernel:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        with self._reporting(), ascend_context():
            module = ir.Module.parse(kernel.files[SOURCE].decode())
            self._interpreter = Interpreter(module.body.operations[0])

    def run(
        self, buffers: Sequence[np.ndarray], sizes: Sequence[int], clock: Clock | None = None
    ) -> Core:
        properties, status = self._kernel.properties, new_status(self._kernel)
        workspaces = [np.full(n, JUNK, np.uint8) for n in properties.get("workspaces", ())]
        undefined = range(len(buffers), len(buffers) + len(workspaces))
        arguments = [
            *buffers,
            *workspaces,
            *([] if status is None else [status]),
            *(int(sizes[position]) for position in properties["size_arguments"]),
        ]
        with self._reporting():
            traffic = self._interpreter.run(arguments, properties["cores"], clock, undefined)
        raise_on_failure(self._kernel, status)
        return traffic

    def measure(self, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> Measurement:
        clock = Clock(self._kernel.properties["megahertz"], self._kernel.properties["core_type"])
        return clock.measurement(self.run(buffers, sizes, clock))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (Fault, ir.MLIRError) as fault:
            raise SimulatorError(f"kernel {self._kernel.name}, {fault}") from None


class Simulator(Executor):
    def __init__(self, plan: Plan, constants: Mapping[int, np.ndarray]) -> None:
        super().__init__(plan, constants)
        self._kernels = [SimulatedKernel(_sound(plan, n)) for n in range(len(plan.kernels))]

    def launch(self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> None:
        self._kernels[kernel].run(buffers, sizes)

    def measure(
        self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]
    ) -> Measurement:
        return self._kernels[kernel].measure(buffers, sizes)


def _sound(plan: Plan, index: int) -> Kernel:
    kernel = plan.kernels[index]
    if overruns_l0b(plan, index):
        return replace(kernel, files={SOURCE: with_whole_columns(kernel.files[SOURCE])})
    return kernel
