"""The other half of the back end: what launches its kernels."""

from torch_mlir import ir

from npucc.dialects.context import context
from npucc.dialects.reader import read_module
from npucc.runtime.executors import Executor
from npucc.runtime.measurements import Measurement

from .backend import TOY, UNIT
from .interpreter import Interpreter


class ToyExecutor(Executor):
    def __init__(self, plan, constants):
        super().__init__(plan, constants)
        with context():
            modules = [ir.Module.parse(each.files["kernel.mlir"]) for each in plan.kernels]
            self.kernels = [read_module(module)[0] for module in modules]

    def launch(self, kernel, buffers, sizes):
        capacity = self.plan.kernels[kernel].properties["capacity"]
        chip = Interpreter(self.kernels[kernel], buffers, sizes, capacity)
        chip.run()
        return chip

    def measure(self, kernel, buffers, sizes):
        chip = self.launch(kernel, buffers, sizes)
        cycles = {
            "dma": (chip.bytes_read + chip.bytes_written) / TOY.bytes_per_cycle,
            "mac": chip.matrix_instructions * UNIT.cycles,
        }
        limit = max(cycles, key=cycles.get)
        microseconds = cycles[limit] / TOY.core.count / TOY.megahertz
        return Measurement(microseconds, chip.bytes_read, chip.bytes_written, limit, estimated=True)
