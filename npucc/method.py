"""One of a program's methods: from the arguments of a call to the plan that runs it."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from npucc.runtime.arrays import Arrays, NumpyArrays
from npucc.runtime.artifact import Artifact, CompiledMethod
from npucc.runtime.calls import Call, by_size, calls_by_size
from npucc.runtime.executors import Executor, executor_for
from npucc.runtime.expressions import Evaluator
from npucc.runtime.state import State
from npucc.runtime.state_layout import StateLayout
from npucc.runtime.zeros import expanded


class LinkedPlan:
    """A plan with its code and weights, but no state: the copies of a program share it."""

    def __init__(
        self,
        artifact: Artifact,
        method: CompiledMethod,
        number: int,
        layout: StateLayout,
        device: str | None,
    ) -> None:
        self.plan, self._device = method.plans[number], device
        self.packed = layout.packed(method, self.plan)
        keys = zip(self.plan.constants, method.constants[number], strict=True)
        self.constants = {buffer: expanded(artifact.constants[key]) for buffer, key in keys}
        self._executor: Executor | None = None
        self._calls: dict[Arrays, Callable[[tuple[int, ...]], Call]] = {}

    @property
    def executor(self) -> Executor:
        """It runs the packed plan."""
        # Not a cached_property: in Python 3.11 that takes a lock, which a fork could leave held.
        if self._executor is None:
            self._executor = executor_for(self.packed.plan, self.constants, self._device)
        return self._executor

    def holds(self, free_sizes: Sequence[int]) -> bool:
        return all(
            size.lower <= value and (size.upper is None or value <= size.upper)
            for size, value in zip(self.plan.free_sizes, free_sizes)
        )

    def calls(self, arrays: Arrays) -> Callable[[tuple[int, ...]], Call]:
        """A function from the free sizes to the call at those sizes."""
        if arrays not in self._calls:
            self._calls[arrays] = calls_by_size(self.executor, arrays)
        return self._calls[arrays]

    @property
    def is_plain(self) -> bool:
        """Whether a call is just the plan's: arrays in, and an array or a tuple of them out."""
        plan, signature, copied_back = self.packed
        parameters = [(each.kind, each.value) for each in signature.parameters.children]
        is_tuple = signature.result.kind == "tuple"
        results = signature.result.children if is_tuple else [signature.result]
        return (
            parameters == [("array", None)] * signature.positional
            and bool(parameters)
            and not copied_back
            and all(position == len(parameters) for position, _ in signature.mutations)
            and [(each.kind, each.value) for each in results]
            == [("array", position) for position in range(len(results))]
        )


class Method:
    """What `program["name"]` gives. It is called as its model is.

    `result_spec` is torch's description of the model's own result types. A file does not keep it.
    """

    def __init__(
        self, compiled: CompiledMethod, linked: Sequence[LinkedPlan], state: State, result_spec: Any
    ) -> None:
        self.compiled = compiled
        self.name, self.signature = compiled.name, compiled.signature
        self.plans, self.plan = compiled.plans, compiled.plan
        self.linked, self.state, self._result_spec = linked, state, result_spec
        self.choose = by_size(functools.partial(_chosen, compiled, linked))
        """Gives the plan that some free sizes take, and all sizes. Raises InputError if none."""
        self._plain_calls: dict[type, Call] = {}
        is_plain = all(each.is_plain for each in linked)
        self._plain_arity = self.signature.positional if is_plain else -1
        result = self.signature.result
        self._returned = 0 if result.kind == "array" else slice(len(result.children))
        if sys.modules.get("torch"):  # a function that torch.compile traces may call a program
            from npucc.torch_internals.untraced import untraced

            untraced(Method.call)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if kwargs or len(args) != self._plain_arity:
            return self._general_call(args, kwargs)
        try:
            call = self._plain_calls[type(args[0])]
        except KeyError:
            call = self._plain_calls[type(args[0])] = self._plain_call(self.arrays_for(args))
        return call(*args)[self._returned]

    @property
    def buffers(self) -> Mapping[str, np.ndarray]:
        """The program's buffers that this method uses, by the names that its model has for them."""
        return self.state.buffers(self.name)

    def on(self, state: State) -> "Method":
        """The same code and weights, with other buffers."""
        return Method(self.compiled, self.linked, state, self._result_spec)

    def arrays_for(self, inputs: Sequence[Any]) -> Arrays:
        """Whether a call with these inputs deals in tensors or in NumPy arrays."""
        if not inputs:
            return _arrays(self._result_spec is not None)
        torch = sys.modules.get("torch")
        return _arrays(torch is not None and isinstance(inputs[0], torch.Tensor))

    def __repr__(self) -> str:
        return f"<method {self.name}({', '.join(self.signature.parameters.keys)}) of a program>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a method shares its program's buffers: pickle or copy the program instead")

    def _plain_call(self, arrays: Arrays) -> Call:
        # These do not refer to `self`, so that a program is freed without the garbage collector.
        choose, state, solve = self.choose, self.state, self.signature.free_sizes

        @by_size
        def call_at(free_sizes: tuple[int, ...]) -> Call:
            linked, _ = choose(free_sizes)
            call, packed = linked.calls(arrays)(free_sizes), linked.packed
            if packed.signature.state:
                return functools.partial(state.call, call, arrays, packed)
            return call

        if not self.signature.size_sources:
            return call_at(())
        return lambda *inputs: call_at(solve(inputs, ()))(*inputs)

    def _general_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs, integers = self.signature.flatten(args, kwargs)
        free_sizes, arrays = self.signature.free_sizes(inputs, integers), self.arrays_for(inputs)
        linked, sizes = self.choose(free_sizes)
        call, signature = linked.calls(arrays)(free_sizes), linked.packed.signature
        if integers:
            signature.check_integers(integers, sizes)
        if signature.mutations or signature.state:
            outputs = self.state.call_and_mutate(call, arrays, linked.packed, inputs)
        else:
            outputs = call(*inputs)
        leaves = signature.result_leaves(inputs, outputs, sizes)
        if self._result_spec is None or isinstance(arrays, NumpyArrays):
            return signature.result.build(leaves)
        return self._result_spec.unflatten(list(leaves))


def _chosen(
    method: CompiledMethod, linked: Sequence[LinkedPlan], free_sizes: tuple[int, ...]
) -> tuple[LinkedPlan, Evaluator]:
    sizes = method.signature.checked_sizes(method.plan, free_sizes)
    return next(each for each in linked if each.holds(free_sizes)), sizes


@functools.cache
def _arrays(are_tensors: bool) -> Arrays:
    if not are_tensors:
        return NumpyArrays()
    from npucc.tensors import Tensors

    return Tensors()
