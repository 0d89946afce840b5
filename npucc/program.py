"""A compiled model as the user sees it."""

import operator
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from npucc.method import LinkedPlan, Method
from npucc.runtime.artifact import Artifact
from npucc.runtime.errors import InputError
from npucc.runtime.files import PathLike
from npucc.runtime.memory import aligned_copy
from npucc.runtime.native.driver import driver
from npucc.runtime.native.jit import release_llvm_pages
from npucc.runtime.plan import Plan
from npucc.runtime.signature import Signature
from npucc.runtime.state import State
from npucc.runtime.state_layout import StateLayout
from npucc.runtime.zeros import Zeros


def load(path: PathLike, device: str | None = None, *, mmap: bool = False) -> "Program":
    """Open an artifact, without torch. It holds native code: trust it like a shared library.

    An Ascend artifact runs on the simulator, or with `device="npu"` on a card. A file that is
    damaged, too new or built for another CPU raises an `ArtifactError` before any code runs.

    The program owns its weights. With `mmap`, they stay in the file and processes share them;
    then nobody may write into that file while the program lives.
    """
    is_lean = not sys.modules.get("torch")
    if is_lean:  # so that LLVM's code generator and the weights are never resident together
        driver()
        release_llvm_pages()
    program = Program(Artifact.read(path, mapped=mmap), device)
    for method in map(program.method, program):
        for linked in method.linked:  # so that the first call is as quick as the others
            linked.calls(method.arrays_for(()))
    if is_lean:
        release_llvm_pages()
    return program


class Program:
    """Takes and returns what its model does: tensors for tensors, NumPy arrays for arrays.

    `program["name"]` is one of its methods, and iterating gives their names. A call of the program
    itself takes its only method, or else "forward". Any thread may call it, and it can be pickled.

    `result_specs` has torch's description of each method's own result types.
    """

    def __init__(
        self,
        artifact: Artifact,
        device: str | None = None,
        result_specs: Mapping[str, Any] | None = None,
    ) -> None:
        self.artifact, self.device, self._result_specs = artifact, device, result_specs or {}
        state, methods = State(artifact, StateLayout(artifact)), {}
        for each in artifact.methods:
            numbers = range(len(each.plans))
            linked = [LinkedPlan(artifact, each, n, state.layout, device) for n in numbers]
            methods[each.name] = Method(each, linked, state, self._result_specs.get(each.name))
        self._state, self._methods = state, methods
        self._default = methods.get(artifact.default_method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._default or self.method()).call(args, kwargs)

    def __getitem__(self, name: str) -> Method:
        return self._methods.get(name) or self.method(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._methods)

    def method(self, name: str | None = None) -> Method:
        """With no name, the one that a call of the program takes."""
        return self._methods[self.artifact.method(name).name]

    def save(self, path: PathLike) -> None:
        """Write the artifact atomically, with the buffers as they are now."""
        self._state.snapshot().save(path)

    def reset(self) -> None:
        """Give the buffers the values that they were compiled or loaded with."""
        self._state.reset()

    def copy(self) -> "Program":
        """A program with the same code and weights, and its own copy of the buffers as they are."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other.__setstate__(self._state.snapshot())
        return other

    __copy__ = copy

    def seed(self, seed: int) -> None:
        """Make the random ops repeatable. Until then each load, copy and fork has its own seed."""
        try:
            seed = operator.index(seed)
        except TypeError:
            raise InputError(f"a seed must be an integer, not {type(seed).__name__}") from None
        self._state.seed(seed)

    @property
    def buffers(self) -> Mapping[str, np.ndarray]:
        """The program's own copies of the buffers that its methods mutate, by their names."""
        return self._state.buffers()

    def buffer_copies(self) -> dict[str, np.ndarray]:
        """Their values between two calls, whatever other threads are doing."""
        return self._state.buffer_copies()

    @property
    def plan(self) -> Plan:
        return self.method().plan

    @property
    def signature(self) -> Signature:
        return self.method().signature

    def __repr__(self) -> str:
        methods = list(self._methods.values())
        calls = [f"{each.name}({', '.join(each.signature.parameters.keys)})" for each in methods]
        shown = calls[0][len(methods[0].name) :] if len(calls) == 1 else f" {', '.join(calls)}"
        launches = sum(len(each.plan.launches) for each in methods)
        return f"<npucc.Program{shown} for {methods[0].plan.target}: {launches} launches>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.artifact, self.device, self._result_specs), self._state.snapshot()

    def __setstate__(self, snapshot: Artifact) -> None:
        self._state = state = State(self.artifact, self._state.layout, snapshot)
        self._methods = {name: each.on(state) for name, each in self._methods.items()}
        self._default = self._methods.get(self.artifact.default_method)


def method_of(program: Program | Method) -> Method:
    return program.method() if isinstance(program, Program) else program


def _unpickled(artifact: Artifact, device: str | None, result_specs: Mapping[str, Any]) -> Program:
    constants = {
        key: data if isinstance(data, Zeros) else aligned_copy(data)
        for key, data in artifact.constants.items()
    }
    return Program(replace(artifact, constants=constants), device, result_specs)
