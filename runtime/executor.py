"""What a target must offer in order to run a plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npucc.runtime.memory import aligned_bytes, bytes_at
from npucc.runtime.plan import Layout, Plan


@dataclass(frozen=True)
class Event:
    """A span of work on one pipe of one core, in microseconds from the start of its launch."""

    core: str
    pipe: str
    name: str
    start: float
    duration: float


@dataclass(frozen=True)
class Measurement:
    """One profiled launch. `limit` names the pipe that bounds its time."""

    microseconds: float
    bytes_read: int
    bytes_written: int
    limit: str
    estimated: bool
    events: Sequence[Event] = ()


class Executor(ABC):
    """Runs a plan. Every buffer is a flat uint8 array, and any thread may call at any time.

    `constants` maps each of `plan.constants` to its bytes.
    """

    def __init__(self, plan: Plan, constants: Mapping[int, np.ndarray]) -> None:
        self.plan = plan
        self.constants = constants

    @abstractmethod
    def launch(self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> None:
        """Run `plan.kernels[kernel]` on its operands followed by its results."""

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
        return memory

    def run(self, layout: Layout, arguments: Sequence[np.ndarray]) -> None:
        """Run the whole graph on its inputs followed by its outputs."""
        memory = self.memory(layout, arguments)
        for launch in self.plan.launches:
            self.launch(launch.kernel, [memory[buffer] for buffer in launch.buffers], layout.sizes)

    def bind(self, layout: Layout, address_of: Callable[[Any], int]) -> Callable[..., object]:
        """Return `run` as a function of tensors or arrays that are laid out as the plan says."""
        lengths = [layout.nbytes[buffer] for buffer in self.plan.inputs + self.plan.outputs]

        def run(*arguments: Any) -> None:
            self.run(layout, list(map(bytes_at, map(address_of, arguments), lengths)))

        return run
