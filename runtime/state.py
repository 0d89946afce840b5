"""What a call mutates: the program's buffers and the caller's inputs. All change, or none does."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from npucc.runtime.arrays import Arrays, Form, viewed
from npucc.runtime.artifact import Artifact
from npucc.runtime.calls import Call
from npucc.runtime.errors import InputError
from npucc.runtime.memory import aligned_copy
from npucc.runtime.native.teams import avoiding_lost_threads
from npucc.runtime.overlap import may_repeat
from npucc.runtime.plan import GlobalBuffer

_Write = tuple[Callable[[Any, Any], None], Any, Any]
"""A function that copies, its destination and its source. Doing it twice does no harm."""


class State:
    """The buffers in `artifact.state`, which calls take turns to read and write.

    A plan writes them in place. What it returns as a fresh array instead is copied back here.
    """

    def __init__(self, artifact: Artifact) -> None:
        plan, signature = artifact.plan, artifact.signature
        self._data, self._mutations = artifact.state, signature.mutations
        self._inputs = [plan.buffers[buffer] for buffer in plan.inputs]
        self._forms: dict[str, Form] = {}
        if signature.state:
            layout, inputs = plan.layout(signature.example_sizes), plan.inputs[-len(self._data) :]
            self._forms = dict(zip(signature.state, (Form.of(plan, layout, x) for x in inputs)))
        self._buffers, self._is_lent = MappingProxyType(self._as_arrays(self._data)), False
        self.running = threading.RLock()
        """Held while kernels may be writing the buffers, which a fork must not see."""
        self._lock = threading.RLock()  # a signal handler may save the program during a call
        self._unwritten: list[_Write] = []
        _states.add(self)

    @property
    def buffers(self) -> Mapping[str, np.ndarray]:
        self._is_lent = True
        return self._buffers

    def copies(self) -> tuple[np.ndarray, ...]:
        """The buffers' bytes, as they are between two calls."""
        with self._lock:
            _finish(self._unwritten)
            return tuple(map(aligned_copy, self._data))

    def buffer_copies(self) -> dict[str, np.ndarray]:
        """The same, as arrays by their names."""
        return self._as_arrays(self.copies())

    def call_and_mutate(self, call: Call, arrays: Arrays, given: list[Any]) -> tuple[Any, ...]:
        inputs = [*given, *map(arrays.from_numpy, self._buffers.values())]
        mutated = [position for position, _ in self._mutations if position < len(given)]
        if mutated or self._is_lent:
            _require_writable(arrays, self._inputs, given, mutated, self._data)
        with self._lock if self._data else contextlib.nullcontext():
            _finish(self._unwritten)
            with self.running if self._data else contextlib.nullcontext():
                outputs = call(*inputs)
            to_inputs: list[_Write] = []
            to_buffers: list[_Write] = []
            for position, output in self._mutations:
                if outputs[output] is not inputs[position]:
                    writes = to_inputs if position < len(given) else to_buffers
                    writes.append((arrays.assign, inputs[position], outputs[output]))
            try:
                self._unwritten = to_buffers
                _finish(to_inputs, to_buffers)
            finally:
                _finish(to_inputs, to_buffers)  # what Ctrl-C cut short
        return outputs

    def _as_arrays(self, data: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {name: viewed(each, form) for each, (name, form) in zip(data, self._forms.items())}

    def recover_from_fork(self) -> None:
        """The thread that was calling does not exist in the child."""
        self._lock, self.running = threading.RLock(), threading.RLock()
        _finish(self._unwritten)


def _finish(*queues: list[_Write]) -> None:
    for writes in queues:
        while last := writes[-1:]:
            avoiding_lost_threads(*last[0])
            del writes[-1:]


def _require_writable(
    arrays: Arrays,
    buffers: Sequence[GlobalBuffer],
    given: Sequence[Any],
    mutated: Sequence[int],
    state: Sequence[np.ndarray],
) -> None:
    """The graph was traced on inputs that share nothing, and is right only for such inputs."""
    names = [buffer.name for buffer in buffers]
    for buffer, value in zip(buffers, given):
        arrays.require_dtype(buffer.name, value, buffer.dtype)
    inputs = list(map(arrays.as_numpy, given))
    for name, data in zip(names[len(given) :], state):
        for argument, array in zip(names, inputs):
            if np.may_share_memory(data, array):
                raise InputError(f"the model writes to {name}, which overlaps {argument}")
    for position in mutated:
        name, array = names[position], inputs[position]
        arrays.require_writable(name, given[position])
        if not array.flags.forc and may_repeat(array.shape, array.strides, array.itemsize):
            raise InputError(f"the model writes to {name}, which is broadcast or overlaps itself")
        for other in range(len(inputs)):
            if other != position and np.shares_memory(array, inputs[other]):
                raise InputError(f"the model writes to {name}, which overlaps {names[other]}")


def _wait_for_kernels() -> None:
    for state in list(_states):
        (lock := state.running).acquire()
        _forking.locks.append(lock)


def _let_kernels_run() -> None:
    while _forking.locks:
        _forking.locks.pop().release()


def _recover_from_fork() -> None:
    _forking.locks.clear()
    for state in _states:
        state.recover_from_fork()


class _Forking(threading.local):
    def __init__(self) -> None:
        self.locks: list[Any] = []


_states: weakref.WeakSet[State] = weakref.WeakSet()
_forking = _Forking()
os.register_at_fork(
    before=_wait_for_kernels, after_in_parent=_let_kernels_run, after_in_child=_recover_from_fork
)
