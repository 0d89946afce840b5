"""What a back end must offer in order to run a plan, and which executor runs which target."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from npucc.runtime.control import follow
from npucc.runtime.errors import DeviceError, OptionError
from npucc.runtime.interrupts import uninterrupted
from npucc.runtime.measurements import Measurement
from npucc.runtime.memory import aligned_bytes, bytes_at
from npucc.runtime.plan import Layout, Plan, PlannedLaunch

Span = Callable[[str, Mapping[str, str]], AbstractContextManager[None]]
"""Given a name and some facts, gives the context of one row of a profile."""


class Executor(ABC):
    """Runs a plan. Every buffer is a flat uint8 array, and any thread may call at any time.

    `constants` maps each of `plan.constants` to its bytes.
    """

    _labels: list[tuple[str, dict[str, str]]] | None = None

    def __init__(self, plan: Plan, constants: Mapping[int, np.ndarray]) -> None:
        self.plan = plan
        self.constants = constants

    @abstractmethod
    def launch(self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> None:
        """Run `plan.kernels[kernel]` on its operands, and then its results that are not tied."""

    @abstractmethod
    def measure(
        self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]
    ) -> Measurement:
        """Do as `launch` does, and say what it cost."""

    def memory(self, layout: Layout, arguments: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
        """Every buffer of one run, given the inputs followed by the outputs."""
        arena = aligned_bytes(layout.arena_bytes)
        memory = {
            buffer: arena[offset : offset + layout.nbytes[buffer]]
            for buffer, offset in layout.offsets.items()
        }
        memory.update(self.constants)
        memory.update(zip(self.plan.inputs + self.plan.outputs, arguments, strict=True))
        for part, (whole, offset) in layout.parts.items():
            memory[part] = memory[whole][offset : offset + layout.nbytes[part]]
        return memory

    def run(self, layout: Layout, arguments: Sequence[np.ndarray]) -> None:
        """Run the graph on its inputs and then its outputs. Once it writes, signals wait."""
        self.run_in_spans(lambda *_: nullcontext(), layout, arguments)

    def run_in_spans(self, span: Span, layout: Layout, arguments: Sequence[np.ndarray]) -> None:
        """Do as `run` does, with each launch in a span."""
        memory, first_write = self.memory(layout, arguments), self.plan.first_write
        with ExitStack() as stack:
            for number in follow(self.plan.steps, lambda predicate: memory[predicate][0]):
                launch = self.plan.launches[number]
                if number == first_write:
                    stack.enter_context(uninterrupted())
                buffers = [memory[each] for each in launch.buffers]
                with span(*self.labels[number]):
                    self.launch(launch.kernel, buffers, layout.sizes)

    def bind(
        self, layout: Layout, address_of: Callable[[Any], int], span: Span | None = None
    ) -> Callable[..., object]:
        """Return `run` as a function of tensors or arrays that are laid out as the plan says."""
        lengths = [layout.nbytes[buffer] for buffer in self.plan.inputs + self.plan.outputs]

        def run(*arguments: Any) -> None:
            memory = list(map(bytes_at, map(address_of, arguments), lengths))
            if span is None:
                self.run(layout, memory)
            else:
                self.run_in_spans(span, layout, memory)

        return run

    @property
    def labels(self) -> list[tuple[str, dict[str, str]]]:
        """For each launch, what its span is given."""
        if self._labels is None:
            self._labels = [_label(self.plan, launch) for launch in self.plan.launches]
        return self._labels


def _label(plan: Plan, launch: PlannedLaunch) -> tuple[str, dict[str, str]]:
    def joined(texts: Iterable[str], separator: str = ", ") -> str:
        return separator.join(dict.fromkeys(filter(None, texts)))

    kernel, origins = plan.kernels[launch.kernel].name, launch.origins
    ops = joined((each.op.split(".")[:2][-1] for each in origins), "+")
    modules, sources = joined(x.module for x in origins), joined(x.source for x in origins)
    return f"npucc::{ops or kernel}", {"kernel": kernel, "modules": modules, "sources": sources}


MakeExecutor = Callable[[Plan, Mapping[int, np.ndarray]], Executor]

HOST = "cpu"
"""The device that a program runs on by default: this machine, natively or in a simulator."""
_ENTRY_POINTS = "npucc.executors"

# By name, so that each is imported only when chosen: a cpu artifact must not need MLIR.
_executors: dict[tuple[str, str], MakeExecutor | str] = {
    ("cpu", HOST): "npucc.runtime.cpu.executor:CpuExecutor",
    ("ascend*", HOST): "npucc.runtime.simulator.executor:Simulator",
    ("ascend*", "npu"): "npucc.runtime.ascend.device:Device",
}


def register_executor(targets: str, executor: MakeExecutor | str, device: str = HOST) -> None:
    """Have `executor(plan, constants)` run the plans whose target matches a name or a pattern.

    `executor` may be a `"module:name"`. The latest registration that matches is used. For other
    processes, such as `npucc run`, a package declares an entry point in the group
    `npucc.executors`: a module that calls this function as it is imported.
    """
    _executors.pop((targets, device), None)
    _executors[targets, device] = executor


def executor_for(
    plan: Plan, constants: Mapping[int, np.ndarray], device: str | None = None
) -> Executor:
    """With `device="npu"`, a card. Otherwise this machine, which simulates an Ascend target."""
    device = HOST if device is None else device
    make = _registered(plan.target, device) or _installed(plan.target, device)
    if isinstance(make, str):
        try:
            return pkgutil.resolve_name(make)(plan, constants)
        except ModuleNotFoundError as error:
            missing = f"{error.name}, which is not installed"
            raise DeviceError(f"a program for the {plan.target} target needs {missing}") from error
    return make(plan, constants)


def _registered(target: str, device: str) -> MakeExecutor | str | None:
    for (targets, its_device), make in reversed(list(_executors.items())):
        if its_device == device and fnmatchcase(target, targets):
            return make
    return None


def _installed(target: str, device: str) -> MakeExecutor | str:
    from importlib.metadata import entry_points  # which takes 15 ms

    for entry_point in entry_points(group=_ENTRY_POINTS):
        entry_point.load()
    if make := _registered(target, device):
        return make
    if device not in (devices := sorted({each for _, each in _executors})):
        raise OptionError(f"device must be {' or '.join(map(repr, devices))}, not {device!r}")
    raise DeviceError(
        f"a program for the {target} target cannot run on device {device!r}: "
        "no executor is registered for that"
    )
