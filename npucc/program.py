"""A compiled model as the user sees it."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npucc.runtime.arrays import Arrays, NumpyArrays
from npucc.runtime.artifact import Artifact
from npucc.runtime.calls import Call, by_size, calls_by_size
from npucc.runtime.executors import Executor, executor_for
from npucc.runtime.files import PathLike
from npucc.runtime.memory import aligned_copy
from npucc.runtime.native.jit import release_llvm_pages
from npucc.runtime.state import State


def load(path: PathLike, device: str | None = None, *, mmap: bool = False) -> "Program":
    """Open an artifact, without torch. It holds native code: trust it like a shared library.

    An Ascend artifact runs on the simulator, or with `device="npu"` on a card. A file that is
    damaged, too new or built for another CPU raises an `ArtifactError` before any code runs.

    The program owns its weights. With `mmap`, they stay in the file and processes share them;
    then nobody may write into that file while the program lives.
    """
    program = Program(Artifact.read(path, mapped=mmap), device)
    program.arrays_for(())  # links the code, so that the first call is as quick as the others
    if "torch" not in sys.modules:
        release_llvm_pages()
    return program


class Program:
    """Takes and returns what its model does: tensors for tensors, NumPy arrays for arrays.

    Any thread may call it, and it can be pickled. `result_spec` is torch's description of the
    model's own result types, which a file does not keep.
    """

    def __init__(
        self, artifact: Artifact, device: str | None = None, result_spec: Any = None
    ) -> None:
        self.artifact = replace(artifact, state=tuple(map(aligned_copy, artifact.state)))
        self.plan, self.signature = artifact.plan, artifact.signature
        self.device, self._result_spec = device, result_spec
        self._executor: Executor | None = None
        self._state = State(self.artifact)
        self._sizes_at = by_size(functools.partial(self.signature.checked_sizes, self.plan))
        self._interfaces: dict[type, tuple[Arrays, Callable[[tuple[int, ...]], Call]]] = {}
        self._plain_calls: dict[type, Call] = {}
        self._plain_arity = self.signature.positional if self._is_plain() else -1
        self._returns_one = self.signature.result.kind == "array"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self._plain_arity:
            return self._general_call(args, kwargs)
        try:
            call = self._plain_calls[type(args[0])]
        except KeyError:
            call = self._plain_calls[type(args[0])] = self._plain_call(args)
        return call(*args)[0] if self._returns_one else call(*args)

    def save(self, path: PathLike) -> None:
        """Write the artifact atomically, with the buffers as they are now."""
        self._snapshot().save(path)

    @property
    def executor(self) -> Executor:
        # Not a cached_property: in Python 3.11 that takes a lock, which a fork could leave held.
        if self._executor is None:
            self._executor = executor_for(self.plan, self.artifact.constants, self.device)
        return self._executor

    @property
    def buffers(self) -> Mapping[str, np.ndarray]:
        """The program's own copies of the buffers that the model mutates, by their names."""
        return self._state.buffers

    def buffer_copies(self) -> dict[str, np.ndarray]:
        """Their values between two calls, whatever other threads are doing."""
        return self._state.buffer_copies()

    def arrays_for(self, inputs: Sequence[Any]) -> Arrays:
        """Whether a call with these inputs deals in tensors or in NumPy arrays."""
        return self._interface(inputs)[0]

    def __repr__(self) -> str:
        names = ", ".join(self.signature.parameters.keys)
        return (
            f"<npucc.Program({names}) for {self.plan.target}: {len(self.plan.launches)} launches>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._snapshot(), self.device, self._result_spec)

    def _snapshot(self) -> Artifact:
        return replace(self.artifact, state=self._state.copies())

    def _is_plain(self) -> bool:
        """Whether a call is just the plan's: arrays in, and an array or a tuple of them out."""
        signature, result = self.signature, self.signature.result
        parameters = [(each.kind, each.value) for each in signature.parameters.children]
        results = result.children if result.kind == "tuple" else [result]
        return (
            parameters == [("array", None)] * signature.positional
            and bool(parameters)
            and not signature.mutations
            and [(each.kind, each.value) for each in results]
            == [("array", position) for position in range(len(self.plan.outputs))]
        )

    def _interface(self, inputs: Sequence[Any]) -> tuple[Arrays, Callable[[tuple[int, ...]], Call]]:
        torch = sys.modules.get("torch")
        if inputs:
            wants_tensors = torch is not None and isinstance(inputs[0], torch.Tensor)
        else:
            wants_tensors = self._result_spec is not None
        kind: type[Arrays] = NumpyArrays
        if wants_tensors:
            from npucc.tensors import Tensors

            kind = Tensors
        if kind not in self._interfaces:
            arrays = kind()
            self._interfaces[kind] = arrays, calls_by_size(self.executor, arrays)
        return self._interfaces[kind]

    def _plain_call(self, inputs: Sequence[Any]) -> Call:
        call_at, sizes_at = self._interface(inputs)[1], self._sizes_at
        if not self.signature.size_sources:
            return call_at(())
        solve = self.signature.free_sizes

        @by_size
        def checked_call_at(free_sizes: tuple[int, ...]) -> Call:
            sizes_at(free_sizes)
            return call_at(free_sizes)

        return lambda *inputs: checked_call_at(solve(inputs, ()))(*inputs)

    def _general_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs, integers = self.signature.flatten(args, kwargs)
        free_sizes = self.signature.free_sizes(inputs, integers)
        arrays, call_at = self._interface(inputs)
        sizes, call = self._sizes_at(free_sizes), call_at(free_sizes)
        if integers:
            self.signature.check_integers(integers, sizes)
        if self.signature.mutations:
            outputs = self._state.call_and_mutate(call, arrays, inputs)
        else:
            outputs = call(*inputs)
        leaves = self.signature.result_leaves(inputs, outputs, sizes)
        if self._result_spec is None or isinstance(arrays, NumpyArrays):
            return self.signature.result.build(leaves)
        return self._result_spec.unflatten(list(leaves))


def _unpickled(artifact: Artifact, device: str | None, result_spec: Any) -> Program:
    constants = {buffer: aligned_copy(data) for buffer, data in artifact.constants.items()}
    return Program(replace(artifact, constants=constants), device, result_spec)
