"""What a call mutates: the program's buffers and the caller's inputs. All change, or none does."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from npucc.runtime.arrays import Arrays, NumpyArrays
from npucc.runtime.artifact import Artifact
from npucc.runtime.calls import Call
from npucc.runtime.errors import InputError
from npucc.runtime.interrupts import uninterrupted
from npucc.runtime.mirrors import Mirror
from npucc.runtime.native.teams import avoiding_lost_threads
from npucc.runtime.overlap import may_repeat
from npucc.runtime.signature import GENERATOR
from npucc.runtime.state_layout import PackedPlan, StateLayout, StateView
from npucc.runtime.zeros import clear, compacted, copy_over_zeros, zeros

_Write = tuple[Callable[[Any, Any], None], Any, Any]
"""A function that copies, its destination and its source. Doing it twice does no harm."""


class State:
    """The block that holds a program's buffers, which calls take turns to read and write.

    A plan writes it in place. What it returns as a fresh array instead is copied back here.
    """

    def __init__(
        self, artifact: Artifact, layout: StateLayout, start: Artifact | None = None
    ) -> None:
        """It has the values of `start`, if given, until it is reset."""
        self._artifact, self.layout, self._block = artifact, layout, zeros(layout.nbytes)
        self._mirror = Mirror(self._block)
        self._views = layout.named_views()
        self._generator = self._views.pop(GENERATOR, None)
        self._lent: dict[str | None, Mapping[str, np.ndarray]] = {}
        self.running = threading.RLock()
        """Held while the buffers may be half written, which a fork must not see."""
        self._lock = threading.RLock()  # a signal handler may save the program during a call
        self._unwritten: list[_Write] = []
        self._fill(start or artifact)
        self._is_seeded = (start or artifact).is_seeded
        self._draw_a_seed()
        _states.add(weakref.ref(self, _states.discard))

    def copy(self) -> "State":
        """It has the values that this has now, and resets to the same ones."""
        return State(self._artifact, self.layout, self.snapshot())

    def buffers(self, method: str | None = None) -> Mapping[str, np.ndarray]:
        """The live arrays: all of them, or one method's by the names that it has for them."""
        if method not in self._lent:
            self._expose()
            self._lent[method] = MappingProxyType(self._arrays(self._block, method))
        return self._lent[method]

    def buffer_copies(self, method: str | None = None) -> dict[str, np.ndarray]:
        return self._arrays(self.block_copy(), method)

    def block_copy(self) -> np.ndarray:
        """The block as it is between two calls."""
        copy = zeros(self.layout.nbytes)
        with self._between_calls():
            self._mirror.to_host()
            copy_over_zeros(copy, self._block)
        return copy

    def snapshot(self) -> Artifact:
        """The artifact that starts from here. A seed that the user did not choose is left out."""
        with self._between_calls():
            block, is_seeded = self.block_copy(), self._is_seeded
        if self._generator and not is_seeded:
            self._generator.of(block)[:] = 0
        state = tuple(compacted(block[span]) for span in self.layout.spans)
        return replace(self._artifact, state=state, is_seeded=is_seeded)

    def reset(self) -> None:
        """Give the buffers the artifact's values. Random numbers go on from where they are."""
        with self._between_calls(), self.running, uninterrupted():
            if self._generator:
                self._mirror.to_host()
            generator = self._generator and self._generator.of(self._block).copy()
            clear(self._block)
            self._fill(self._artifact)
            if self._generator:
                self._generator.of(self._block)[:] = generator

    def seed(self, seed: int) -> None:
        if self._generator:
            with self._between_calls(), self.running:
                self._mirror.to_host()
                self._set_generator(self._generator, seed)
                self._is_seeded = True

    def call(
        self, call: Call, arrays: Arrays, packed: PackedPlan, /, *given: Any
    ) -> tuple[Any, ...]:
        """For a plan that has state, writes all of it in place, and writes no argument."""
        if self._lent:
            self._require_apart(packed, _as_numpy(arrays, packed, given))
        with self._lock:
            if self._unwritten:
                _finish(self._unwritten)
            with self.running:
                return call(*given, arrays.from_numpy(self._block))

    def call_and_mutate(
        self, call: Call, arrays: Arrays, packed: PackedPlan, given: Sequence[Any]
    ) -> tuple[Any, ...]:
        """For any plan that has state or writes an argument."""
        signature, count = packed.signature, len(given)
        mutated = [position for position, _ in signature.mutations if position < count]
        if mutated and not self._lent and arrays.are_plainly_apart(given, mutated):
            for position in mutated:
                name = packed.plan.buffers[packed.plan.inputs[position]].name
                arrays.require_writable(name, given[position])
        elif mutated or self._lent:
            as_numpy = _as_numpy(arrays, packed, given)
            self._require_apart(packed, as_numpy)
            _require_writable(arrays, given, as_numpy, mutated)
        if signature.state and (mutated or packed.copied_back) and not self._mirror.is_exposed:
            self._expose()  # the call may copy the block to fit, or write to it here
        inputs = [*given, arrays.from_numpy(self._block)] if signature.state else given
        with self._lock if signature.state else contextlib.nullcontext():
            if signature.state:
                _finish(self._unwritten)
            with self.running if signature.state else contextlib.nullcontext():
                outputs = call(*inputs)
            to_inputs: list[_Write] = []
            to_buffers: list[_Write] = [
                (NumpyArrays().assign, view.of(self._block), arrays.as_numpy(outputs[output]))
                for view, output in packed.copied_back
            ]
            for position, output in signature.mutations:
                if outputs[output] is not inputs[position]:
                    writes = to_inputs if position < count else to_buffers
                    writes.append((arrays.assign, inputs[position], outputs[output]))
            try:
                if to_buffers:
                    self._unwritten = to_buffers
                _finish(to_inputs, to_buffers)
            finally:
                _finish(to_inputs, to_buffers)  # what Ctrl-C cut short
        return outputs

    def recover_from_fork(self) -> None:
        """The thread that was calling does not exist in the child."""
        self._lock, self.running = threading.RLock(), threading.RLock()
        _finish(self._unwritten)
        self._draw_a_seed()

    @contextlib.contextmanager
    def _between_calls(self) -> Iterator[None]:
        with self._lock:
            _finish(self._unwritten)
            yield

    def _expose(self) -> None:
        with self._lock:
            self._mirror.to_host()
            self._mirror.is_exposed = True

    def _fill(self, artifact: Artifact) -> None:
        for span, contents in zip(self.layout.spans, artifact.state, strict=True):
            copy_over_zeros(self._block[span], contents)
        self._mirror.written_on_host()

    def _draw_a_seed(self) -> None:
        if self._generator and not self._is_seeded:
            self._set_generator(self._generator, int.from_bytes(os.urandom(8)))

    def _set_generator(self, generator: StateView, seed: int) -> None:
        self._mirror.written_on_host()
        generator.of(self._block).view(np.uint64)[:] = np.array([seed % 2**64, 0], np.uint64)

    def _arrays(self, block: np.ndarray, method: str | None) -> dict[str, np.ndarray]:
        views = self._views if method is None else self.layout.views[method]
        return {name: view.of(block) for name, view in views.items() if name != GENERATOR}

    def _require_apart(self, packed: PackedPlan, inputs: Sequence[tuple[str, np.ndarray]]) -> None:
        for argument, array in inputs if packed.signature.state else ():
            if np.may_share_memory(self._block, array):
                for name, buffer in self._arrays(self._block, None).items():
                    if np.may_share_memory(buffer, array):
                        raise InputError(f"the model writes to {name}, which overlaps {argument}")


def _finish(*queues: list[_Write]) -> None:
    """Each queue is written from its end."""
    for writes in queues:
        while last := writes[-1:]:
            avoiding_lost_threads(*last[0])
            del writes[-1:]


def _as_numpy(
    arrays: Arrays, packed: PackedPlan, given: Sequence[Any]
) -> list[tuple[str, np.ndarray]]:
    """Each argument's name and memory."""
    found = []
    for position, value in zip(packed.plan.inputs, given):
        buffer = packed.plan.buffers[position]
        arrays.require_dtype(buffer.name, value, buffer.dtype)
        found.append((buffer.name, arrays.as_numpy(value)))
    return found


def _require_writable(
    arrays: Arrays,
    given: Sequence[Any],
    inputs: Sequence[tuple[str, np.ndarray]],
    mutated: Sequence[int],
) -> None:
    """The graph was traced on inputs that share nothing, and is right only for such inputs."""
    for position in mutated:
        name, array = inputs[position]
        arrays.require_writable(name, given[position])
        if not array.flags.forc and may_repeat(array.shape, array.strides, array.itemsize):
            raise InputError(f"the model writes to {name}, which is broadcast or overlaps itself")
        for number, (other_name, other) in enumerate(inputs):
            if number != position and np.shares_memory(array, other):
                raise InputError(f"the model writes to {name}, which overlaps {other_name}")


def _live_states() -> list[State]:
    """Copying a plain set is one step, which no other thread's new state can interrupt."""
    return [state for each in _states.copy() if (state := each()) is not None]


def _wait_for_kernels() -> None:
    for state in _live_states():
        (lock := state.running).acquire()
        _forking.locks.append(lock)


def _let_kernels_run() -> None:
    while _forking.locks:
        _forking.locks.pop().release()


def _recover_from_fork() -> None:
    _forking.locks.clear()
    for state in _live_states():
        state.recover_from_fork()


class _Forking(threading.local):
    def __init__(self) -> None:
        self.locks: list[Any] = []


_states: set[weakref.ref[State]] = set()
_forking = _Forking()
os.register_at_fork(
    before=_wait_for_kernels, after_in_parent=_let_kernels_run, after_in_child=_recover_from_fork
)
