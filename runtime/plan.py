"""The execution plan: what a compiled graph needs in order to run, on any target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

from npucc.runtime.control import Control, Jump, flattened
from npucc.runtime.errors import InputError
from npucc.runtime.expressions import Evaluator, Expression
from npucc.runtime.manifest import extension

ALIGNMENT = 64
"""Every buffer that npucc allocates starts on a multiple of this many bytes."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class DynamicSize:
    """A dynamic size. The caller gives a free one; the others follow from `expression`."""

    name: str
    lower: int = 0
    upper: int | None = None
    expression: str | None = None

    @property
    def range(self) -> str:
        return f"{self.lower}..{'' if self.upper is None else self.upper}"


@dataclass(frozen=True)
class GlobalBuffer:
    """A tensor in global memory. Strides count elements; `nbytes` spans first to last element."""

    name: str
    dtype: str
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    nbytes: Expression
    value: str = ""
    """Which of eager's values it holds, if any: the key by which `npucc.check` finds it."""


@dataclass(frozen=True)
class Slot:
    """A place in the arena: the lowest that lies above the buffers in `above`.

    An order, unlike an offset, stays valid whatever the dynamic sizes are.
    """

    buffer: int
    above: tuple[int, ...]


@dataclass(frozen=True)
class InputPart:
    """A buffer that lies in the memory of `whole`, from `offset` bytes in.

    That is an input, or what a loop carries in the arena.
    """

    buffer: int
    whole: int
    offset: Expression


@dataclass(frozen=True)
class CompiledKernel:
    """A target's code: its files, and JSON facts about them such as the tile sizes."""

    name: str
    files: Mapping[str, bytes] = field(repr=False)
    properties: Mapping[str, Any]
    reads: tuple[Expression, ...] = ()
    """For each operand, a bound on the bytes needed of it: few, of a table that is looked up."""
    tied_bytes: Expression = extension(0)
    """A bound on the bytes that it writes into operands."""

    def least_traffic(self, nbytes: Sequence[int], sizes: Evaluator) -> tuple[int, int]:
        """The bytes that a launch on buffers of these lengths must read, and must write."""
        written = sum(nbytes[len(self.reads) :]) + sizes[self.tied_bytes]
        return sum(map(min, nbytes, sizes.each(self.reads))), written


@dataclass(frozen=True)
class SourceOp:
    """A torch op that a launch computes, and where the model calls it."""

    op: str
    module: str
    source: str

    @classmethod
    def at(cls, op: str, module: str, file: str, line: int) -> "SourceOp":
        """Keeps only the file's own name, so that an artifact does not depend on directories."""
        return cls(op, module, f"{PurePath(file).name}:{line}" if file else "")


@dataclass(frozen=True)
class PlannedLaunch:
    """One run of a kernel. All numbers are positions in the plan's kernels and buffers."""

    kernel: int
    operands: tuple[int, ...]
    results: tuple[int, ...]
    origins: tuple[SourceOp, ...] = ()
    ties: tuple[tuple[int, int], ...] = extension(())
    """Pairs of a result, and the operand that the kernel writes in order to make it."""

    @property
    def buffers(self) -> tuple[int, ...]:
        """The kernel's arguments."""
        tied = dict(self.ties)
        return self.operands + tuple(result for result in self.results if result not in tied)


@dataclass(frozen=True)
class Machine:
    """What native code needs of its host, with features as LLVM names them."""

    architecture: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """A plan's memory for one choice of its sizes."""

    sizes: tuple[int, ...]
    values: Evaluator
    nbytes: tuple[int, ...]
    offsets: Mapping[int, int]
    """For each buffer in the arena, its distance in bytes from the arena's start."""
    arena_bytes: int
    parts: Mapping[int, tuple[int, int]]
    """For each buffer that is a part, its whole and the distance from its start."""


@dataclass(frozen=True)
class Plan:
    """Launches in order. Each buffer is an input, an output, a constant, a part or in the arena.

    An input that is also an output is written in place. No launch from `first_write` on is in
    a loop. A run that fails has changed nothing, or has undone it before the launch that fails.
    """

    target: str
    sizes: tuple[DynamicSize, ...]
    buffers: tuple[GlobalBuffer, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    constants: tuple[int, ...]
    arena: tuple[Slot, ...]
    kernels: tuple[CompiledKernel, ...]
    launches: tuple[PlannedLaunch, ...]
    machine: Machine | None = None
    """Set if, and only if, the kernels are native code."""
    parts: tuple[InputPart, ...] = extension(())
    spare_bytes: int = extension(0)
    """What the target wants left free after each buffer."""
    controls: tuple[Control, ...] = extension(())
    """The outermost branches and loops, in order."""

    @cached_property
    def steps(self) -> list[int | Jump]:
        return flattened(len(self.launches), self.controls)

    @cached_property
    def first_write(self) -> int:
        """The first launch with ties after all control flow, or else the number of launches."""
        later = range(self.controls[-1].end if self.controls else 0, len(self.launches))
        return next((number for number in later if self.launches[number].ties), later.stop)

    @property
    def free_sizes(self) -> tuple[DynamicSize, ...]:
        return tuple(size for size in self.sizes if size.expression is None)

    def all_sizes(self, free_sizes: Sequence[int]) -> tuple[int, ...]:
        """Raises InputError for a size outside its range."""
        for size, value in zip(self.free_sizes, free_sizes, strict=True):
            if value < size.lower or (size.upper is not None and value > size.upper):
                raise InputError(f"{size.name} is {value}, outside its range {size.range}")
        sizes = list(free_sizes)
        for size in self.sizes:
            if size.expression is not None:
                sizes.append(int(Evaluator(sizes)[size.expression]))
        return tuple(sizes)

    def room_for(self, nbytes: int) -> int:
        """What a buffer takes of an allocation that it shares."""
        return aligned(nbytes + self.spare_bytes)

    def layout(self, free_sizes: Sequence[int] = ()) -> Layout:
        """Place every buffer."""
        sizes = self.all_sizes(free_sizes)
        values = Evaluator(sizes)
        distinct, numbers = self._distinct_slots
        starts: list[int] = []
        ends: list[int] = []
        for length, above in distinct:
            starts.append(max(map(ends.__getitem__, above), default=0))
            ends.append(starts[-1] + self.room_for(values[length]))
        offsets = dict(zip(numbers, map(starts.__getitem__, numbers.values())))
        parts = {part.buffer: (part.whole, values[part.offset]) for part in self.parts}
        return Layout(
            sizes, values, values.each(self._nbytes), offsets, max(ends, default=0), parts
        )

    @cached_property
    def _nbytes(self) -> list[Expression]:
        return [buffer.nbytes for buffer in self.buffers]

    @cached_property
    def _distinct_slots(self) -> tuple[list[tuple[Expression, frozenset[int]]], dict[int, int]]:
        """Each length with the ones that it lies above, and which of these each buffer has.

        A model's layers place their buffers alike, so there are few.
        """
        distinct: dict[tuple[Expression, frozenset[int]], int] = {}
        numbers: dict[int, int] = {}
        for slot in self.arena:
            key = self._nbytes[slot.buffer], frozenset(map(numbers.__getitem__, slot.above))
            numbers[slot.buffer] = distinct.setdefault(key, len(distinct))
        return list(distinct), numbers
