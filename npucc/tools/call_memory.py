"""The arguments and memory of a call, for the tools that run it one launch at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from npucc.program import Program
from npucc.runtime.arrays import Form, numpy_dtype, viewed
from npucc.runtime.expressions import Evaluator
from npucc.runtime.memory import aligned_bytes
from npucc.runtime.plan import PlannedLaunch
from npucc.runtime.signature import Tree


class CallMemory:
    """All the memory of one call. It has copies of the inputs, and so mutates nothing."""

    def __init__(self, program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._plan = plan = program.plan
        given, integers = program.signature.flatten(args, kwargs)
        free_sizes = program.signature.free_sizes(given, integers)
        sizes = program.signature.checked_sizes(plan, free_sizes)
        program.signature.check_integers(integers, sizes)
        self.layout = plan.layout(free_sizes)
        arguments = [aligned_bytes(self.layout.nbytes[each]) for each in plan.inputs + plan.outputs]
        self._memory = program.executor.memory(self.layout, arguments)
        arrays = program.arrays_for(given)
        values = [*given, *map(arrays.from_numpy, program.buffer_copies().values())]
        for buffer, value in zip(plan.inputs, values):
            value = arrays.conformed(value, Form.of(plan, self.layout, buffer))
            np.copyto(self.array(buffer), arrays.as_numpy(value))
        self._unwritten = {n: self._memory[n].copy() for n in plan.inputs if n in plan.outputs}

    def rewind(self) -> None:
        """Undo what launches wrote to the inputs, so that they can run again."""
        for buffer, data in self._unwritten.items():
            self._memory[buffer][:] = data

    def buffers(self, launch: PlannedLaunch) -> list[np.ndarray]:
        return [self._memory[buffer] for buffer in launch.buffers]

    def array(self, buffer: int) -> np.ndarray:
        """Valid until a later launch reuses its place in the arena."""
        return viewed(self._memory[buffer], Form.of(self._plan, self.layout, buffer))


def input_forms(program: Program) -> list[Form]:
    """The array arguments, at the sizes that the program was compiled with."""
    plan = program.plan
    layout = plan.layout(program.signature.example_sizes)
    count = len(plan.inputs) - len(program.signature.state)
    return [Form.of(plan, layout, buffer) for buffer in plan.inputs[:count]]


def made_up_arguments(program: Program) -> dict[str, Any]:
    """Keyword arguments of the recorded shapes. Integers are 1: an index, a mask and a divisor."""
    random = np.random.default_rng(0)
    sizes = Evaluator(program.plan.all_sizes(program.signature.example_sizes))
    forms = iter(input_forms(program))

    def made_up(leaf: Tree) -> Any:
        if leaf.kind != "array":
            return sizes[leaf.value] if leaf.kind == "size" else leaf.value
        form = next(forms)
        values = (
            random.standard_normal(form.shape) if "float" in form.dtype else np.ones(form.shape)
        )
        return values.astype(numpy_dtype(form.dtype))

    parameters = program.signature.parameters
    return parameters.build(made_up(leaf) for _, leaf in parameters.leaves())
