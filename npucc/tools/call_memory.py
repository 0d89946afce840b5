"""The arguments and memory of a call, for the tools that run it one launch at a time."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from npucc import progress
from npucc.method import Method
from npucc.program import Program, method_of
from npucc.runtime.arrays import Form, numpy_dtype, viewed
from npucc.runtime.control import follow
from npucc.runtime.expressions import Evaluator
from npucc.runtime.memory import aligned_bytes
from npucc.runtime.plan import PlannedLaunch
from npucc.runtime.signature import Tree


class CallMemory:
    """All the memory of one call. It has copies of the inputs, and so mutates nothing.

    `executor` runs the plan that the call's sizes take, which is `plan`.
    """

    def __init__(
        self, program: Program | Method, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        method = method_of(program)
        given, integers = method.signature.flatten(args, kwargs)
        free_sizes = method.signature.free_sizes(given, integers)
        linked, sizes = method.choose(free_sizes)
        method.signature.check_integers(integers, sizes)
        self.executor = linked.executor
        self.plan = plan = self.executor.plan
        self.layout = plan.layout(free_sizes)
        arguments = {n: aligned_bytes(self.layout.nbytes[n]) for n in plan.inputs + plan.outputs}
        if method.signature.state:
            arguments[plan.inputs[-1]] = method.state.block_copy()
        self._memory = self.executor.memory(
            self.layout, [arguments[buffer] for buffer in plan.inputs + plan.outputs]
        )
        arrays = method.arrays_for(given)
        for buffer, value in zip(plan.inputs, given):
            value = arrays.conformed(value, Form.of(plan, self.layout, buffer))
            np.copyto(self.array(buffer), arrays.as_numpy(value))
        self._unwritten = {n: self._memory[n].copy() for n in plan.inputs if n in plan.outputs}

    def rewind(self) -> None:
        """Undo what launches wrote to the inputs, so that they can run again."""
        for buffer, data in self._unwritten.items():
            self._memory[buffer][:] = data

    def launches(self, activity: str = "running") -> Iterator[int]:
        """Their numbers, as the call takes them. Run each before asking for the next."""
        bar, reached = progress.counted(self.plan.launches, activity), 0
        for number in follow(self.plan.steps, lambda predicate: self._memory[predicate][0]):
            for _ in range(reached, number + 1):
                next(bar)
            reached = max(reached, number + 1)
            yield number
        deque(bar, maxlen=0)

    def run(self, number: int) -> None:
        launch = self.plan.launches[number]
        self.executor.launch(launch.kernel, self.buffers(launch), self.layout.sizes)

    def buffers(self, launch: PlannedLaunch) -> list[np.ndarray]:
        return [self._memory[buffer] for buffer in launch.buffers]

    def array(self, buffer: int) -> np.ndarray:
        """Valid until a later launch reuses its place in the arena."""
        return viewed(self._memory[buffer], Form.of(self.plan, self.layout, buffer))


def input_forms(method: Method) -> list[Form]:
    """The array arguments, at the sizes that the program was compiled with."""
    plan = method.plan
    layout = plan.layout(method.signature.example_sizes)
    count = len(plan.inputs) - len(method.signature.state)
    return [Form.of(plan, layout, buffer) for buffer in plan.inputs[:count]]


def made_up_arguments(method: Method) -> dict[str, Any]:
    """Keyword arguments of the recorded shapes. Integers are 1: an index, a mask and a divisor."""
    random = np.random.default_rng(0)
    sizes = Evaluator(method.plan.all_sizes(method.signature.example_sizes))
    forms = iter(input_forms(method))

    def made_up(leaf: Tree) -> Any:
        if leaf.kind != "array":
            return sizes[leaf.value] if leaf.kind == "size" else leaf.value
        form = next(forms)
        values = (
            random.standard_normal(form.shape) if "float" in form.dtype else np.ones(form.shape)
        )
        return values.astype(numpy_dtype(form.dtype))

    parameters = method.signature.parameters
    return parameters.build(made_up(leaf) for _, leaf in parameters.leaves())
