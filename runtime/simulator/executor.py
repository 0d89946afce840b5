"""Runs Ascend kernels on NumPy, core by core, and stops at anything the chip leaves undefined."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property

import numpy as np
from torch_mlir import ir

from npucc.dialects.ascend.chip import CHIPS
from npucc.dialects.ascend.ops import ascend_context
from npucc.runtime.ascend.early_kernels import OVERRUNS_L0B
from npucc.runtime.ascend.status import new_status, raise_on_failure
from npucc.runtime.errors import SimulatorError
from npucc.runtime.executors import Executor
from npucc.runtime.measurements import Measurement
from npucc.runtime.plan import CompiledKernel, Layout, Plan, PlannedLaunch
from npucc.runtime.simulator.cache import Argument, Cache
from npucc.runtime.simulator.interpreter import Interpreter
from npucc.runtime.simulator.races import ActiveCore
from npucc.runtime.simulator.repair import with_whole_columns
from npucc.runtime.simulator.storage import JUNK, Fault
from npucc.runtime.simulator.timing import estimate
from npucc.runtime.simulator.tracing import Tracer

SOURCE = "ascend.mlir"
"""The kernel's file that the simulator runs, and whose lines its errors name."""


class SimulatedKernel:
    def __init__(self, kernel: CompiledKernel) -> None:
        self._kernel = kernel

    @cached_property
    def _interpreter(self) -> Interpreter:
        with self._function() as function:
            return Interpreter(function)

    @cached_property
    def _tracer(self) -> Tracer:
        with self._function() as function:
            return Tracer(function)

    def run(self, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> ActiveCore:
        properties, status = self._kernel.properties, new_status(self._kernel)
        workspaces = [np.full(n, JUNK, np.uint8) for n in properties.get("workspaces", ())]
        undefined = range(len(buffers), len(buffers) + len(workspaces))
        arguments = [
            *buffers,
            *workspaces,
            *([] if status is None else [status]),
            *self._sizes(sizes),
        ]
        with self._reporting():
            traffic = self._interpreter.run(arguments, properties["cores"], undefined)
        raise_on_failure(self._kernel, status)
        return traffic

    def measure(self, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> Measurement:
        self.run(buffers, sizes)
        nbytes = [*(x.nbytes for x in buffers), *self._kernel.properties.get("workspaces", ())]
        return self.estimate(tuple(map(Argument, nbytes)), sizes)

    def estimate(self, arguments: Sequence[Argument], sizes: Sequence[int]) -> Measurement:
        return estimate(self._tracer, self._kernel.properties, arguments, self._sizes(sizes))

    def _sizes(self, sizes: Sequence[int]) -> list[int]:
        return [int(sizes[position]) for position in self._kernel.properties["size_arguments"]]

    @contextmanager
    def _function(self) -> Iterator[ir.OpView]:
        with self._reporting(), ascend_context():
            source = self._kernel.files[SOURCE].decode()
            if self._kernel.properties.get(OVERRUNS_L0B):
                source = with_whole_columns(source)
            module = ir.Module.parse(source)
            yield module.body.operations[0]

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (Fault, ir.MLIRError) as fault:
            raise SimulatorError(f"kernel {self._kernel.name}, {fault}") from None


class Simulator(Executor):
    def __init__(self, plan: Plan, constants: Mapping[int, np.ndarray]) -> None:
        super().__init__(plan, constants)
        self._kernels = list(map(SimulatedKernel, plan.kernels))

    def launch(self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> None:
        self._kernels[kernel].run(buffers, sizes)

    def measure(
        self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]
    ) -> Measurement:
        return self._kernels[kernel].measure(buffers, sizes)

    def estimator(self, layout: Layout) -> Callable[[PlannedLaunch], Measurement]:
        """Launches of one kernel that find L2 alike are worked out once."""

        @cache
        def timed(kernel: int, arguments: tuple[Argument, ...]) -> Measurement:
            return self._kernels[kernel].estimate(arguments, layout.sizes)

        chips = (CHIPS[each.properties["chip"]] for each in self.plan.kernels)
        l2 = Cache(min((chip.l2.capacity for chip in chips), default=0))
        return lambda launch: timed(launch.kernel, l2.launch(self.plan, layout, launch))
