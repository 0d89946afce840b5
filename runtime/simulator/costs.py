"""What one op costs, by the instructions that Huawei's library issues for it.

docs/ascend-timing.md gives the source of each figure.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from npucc.dialects.ascend.chip import (
    BLOCK,
    FEEDS,
    FRACTAL,
    REPEAT,
    SECTOR,
    Chip,
    MemorySpace,
    cube_cycles,
)
from npucc.dialects.ascend.instructions import (
    ELEMENT_BITS,
    MOST_REPEATS,
    SORT_RUN,
    runs_as_scalar_loop,
)

SCALAR_CYCLES = 8
"""For the scalar unit to work on one element, or to issue one op."""

_FEED_START = 26
_FURTHER_INSTRUCTION = 14


class _Instruction(NamedTuple):
    start: int
    """Cycles until the next, which depends on it, can start."""
    repeat: float

    def cycles(self, repeats: int, instructions: int = 1) -> float:
        return self.start + (instructions - 1) * _FURTHER_INSTRUCTION + repeats * self.repeat


_ONE_SOURCE = _Instruction(21, 1)
_TWO_SOURCES = _Instruction(23, 1.33)
_SPREAD = _Instruction(13, 1)
_TRANSPOSE = _Instruction(64, 8)
_SORT_RUNS = _Instruction(28, 4)
_MERGE_RUNS = _Instruction(28, 6)
_SEPARATE = _Instruction(34, 14)
_REDUCE = {"sum": _Instruction(32, 7), "max": _Instruction(20, 7), "min": _Instruction(20, 7)}
_VECTOR = {
    "exp": _Instruction(28, 2),
    "ln": _Instruction(28, 2),
    "sqrt": _Instruction(29, 2),
    "div": _Instruction(29, 2.9),
    "select": _Instruction(44, 1.47),
    "gather": _Instruction(15, 12),
    "broadcast": _Instruction(17, 1),
    "copy": _Instruction(13, 1),
}


class Place(NamedTuple):
    """A view without its offset, which costs nothing."""

    buffer: int
    space: MemorySpace
    element: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.element]

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    @property
    def run(self) -> int:
        """How many elements lie side by side."""
        run = 1
        for size, stride in zip(reversed(self.sizes), reversed(self.strides)):
            if size != 1 and stride != run:
                break
            run *= size
        return run


class Traffic(NamedTuple):
    """Traffic between a core and one argument, whose time depends on what L2 holds."""

    argument: int
    near: MemorySpace
    nbytes: int
    padded_bytes: int


@dataclass(frozen=True, eq=False)
class Cost:
    pipe: str
    cycles: float = 0
    blocks: bool = False
    """Whether the scalar unit waits for it, and so issues nothing else meanwhile."""
    transfer: Traffic | None = None
    multiply_adds: int = 0
    peak_cycles: float = 0
    """What those would take if the cube never waited and no fractal were part empty."""


def cost_of(
    op: str, options: Mapping[str, Any], places: Sequence[Place], sizes: Sequence[int]
) -> Cost:
    """`places` are the op's buffers, and `sizes` a product's m, k and n."""
    first, last, function = places[0], places[-1], options.get("function", op.partition(".")[2])
    if op == "memref.load" and first.space is MemorySpace.GLOBAL:
        word = Traffic(first.buffer, MemorySpace.UNIFIED, first.bits // 8, 0)
        return Cost("scalar", SCALAR_CYCLES, blocks=True, transfer=word)
    if op.startswith("memref."):
        return _scalar_loop(1)
    if first.space is MemorySpace.GLOBAL:
        return Cost("load", transfer=_transfer(first, last))
    if last.space is MemorySpace.GLOBAL:
        return Cost("store", transfer=_transfer(last, first))
    if op == "ascend.matmul":
        return _product(first, places[1], last, options["transposed"], sizes)
    if op in ("ascend.binary", "ascend.reduce", "ascend.scan"):
        along_rows = op == "ascend.scan" and options["dim"] == len(first.sizes) - 1
        if along_rows or runs_as_scalar_loop(function, first.element, len(places) == 2):
            return _scalar_loop(max(place.elements for place in places))
    match op:
        case "ascend.reduce":
            return _reduction(function, first, last, options["dim"])
        case "ascend.scan":
            rows, columns = first.sizes
            return Cost("vector", rows * _sweep(_TWO_SOURCES, 1, columns, first.bits))
        case "ascend.transpose":  # one instruction for each strip along the longer side
            strips = min(first.sizes) * first.bits // (8 * BLOCK)
            repeats = first.elements * first.bits // (8 * REPEAT)
            return Cost("vector", strips * _TRANSPOSE.cycles(repeats // strips))
        case "ascend.sort":
            return _sort(first)
        case "ascend.arange":
            return _arange(last)
        case "ascend.gather":  # two instructions first turn the indices into addresses
            steps = _ONE_SOURCE, _ONE_SOURCE, _VECTOR["gather"]
            return Cost("vector", sum(_sweep(each, 1, last.elements, last.bits) for each in steps))
    return _elementwise(function, places)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _scalar_loop(elements: int) -> Cost:
    return Cost("scalar", SCALAR_CYCLES * elements, blocks=True)


def _transfer(far: Place, near: Place) -> Traffic:
    """On chip, each row starts a block. In global memory, each run starts a sector."""
    if not (nbytes := far.elements * far.bits // 8):
        return Traffic(far.buffer, near.space, 0, 0)

    def padded(run: int, unit: int) -> int:
        return far.elements // run * _ceil(run * far.bits // 8, unit) * unit

    row = near.run if near.space is MemorySpace.UNIFIED else far.sizes[-1]
    moved = max(padded(row, BLOCK), padded(far.run, SECTOR))
    return Traffic(far.buffer, near.space, nbytes, moved)


def _product(
    lhs: Place, rhs: Place, sums: Place, flips: Sequence[bool], sizes: Sequence[int]
) -> Cost:
    """Passes that each fill half of L0: one is fed while the last is multiplied, but not the first.

    The library multiplies all the rows of the accumulator, whatever `m` is.
    """
    (m, k, n), element = sizes, lhs.bits // 8
    deep = BLOCK // element
    rows, columns, depth = sums.sizes[0], _ceil(n, FRACTAL) * FRACTAL, _ceil(k, deep) * deep
    widest, grain = max(lhs.sizes[flips[0]], rhs.sizes[not flips[1]]), max(FRACTAL, deep)
    part = Chip.capacity("l0ab") // 2 // (widest * element) // grain * grain
    passes = max(1, _ceil(depth, part or grain))
    feeding = depth * element * (rows / FEEDS[0] + columns / FEEDS[1]) + 2 * passes * _FEED_START
    each = cube_cycles(element) / (FRACTAL * FRACTAL * deep)
    shorter, longer = sorted((feeding, rows * columns * depth * each))
    return Cost(
        "feed" if feeding == longer else "cube",
        longer + (shorter / passes if part else shorter),
        multiply_adds=m * k * n,
        peak_cycles=m * k * n * each,
    )


def _sweep(instruction: _Instruction, rows: int, columns: int, bits: int) -> float:
    """An instruction repeats along one dimension, and a ragged last column takes one more."""
    whole, tail = divmod(columns * bits, 8 * REPEAT)
    down = _ceil(rows, MOST_REPEATS)
    count = 1 if rows == 1 else min(rows, whole * down) + bool(tail) * down
    return instruction.cycles(rows * (whole + bool(tail)), count)


def _elementwise(function: str, places: Sequence[Place]) -> Cost:
    *sources, result = places
    instruction = _VECTOR.get(function, _TWO_SOURCES if len(sources) > 1 else _ONE_SOURCE)
    flat = all(each.sizes == result.sizes and each.run == each.elements for each in places)
    *outer, rows, columns = (1, result.elements) if flat else (1, *result.sizes)
    cycles = math.prod(outer) * _sweep(instruction, rows, columns, max(x.bits for x in places))
    # A column is first spread over blocks. One element goes by the scalar unit, as masks do.
    spread = [each.elements for each in sources if each.sizes[-1] < result.sizes[-1]]
    cycles += sum(_SPREAD.cycles(_ceil(count, 8)) for count in spread)
    return Cost("vector", cycles, blocks=function == "select" or 1 in spread)


def _halvings(length: int, least: int) -> list[int]:
    """The lengths that are added, in turn, to fold a length down to `least`."""
    if length <= least:
        return []
    main = 1 << length.bit_length() - 1
    halves = [main >> n for n in range(1, (main // least).bit_length())] or [main]
    tail = [min(halves[0], length - at) for at in range(main, length, halves[0])]
    return halves + tail


def _reduction(function: str, source: Place, result: Place, dim: int) -> Cost:
    rows, columns = (1, *source.sizes)[-2:]
    bits, alone = source.bits, len(source.sizes) == 1
    if dim == 0 and not alone:
        folds = _halvings(rows, 1) or [1]
        return Cost("vector", sum(_sweep(_TWO_SOURCES, n, columns, bits) for n in folds))
    # Only float sums and extremes have an instruction that reduces a whole repeat.
    across = _REDUCE.get(function) if source.element in ("f16", "f32") else None
    folds = _halvings(columns, 8 * REPEAT // bits if across else 1)
    cycles = sum(_sweep(_TWO_SOURCES, rows, n, bits) for n in folds)
    instructions = _ceil(rows, MOST_REPEATS) if result.run == rows else rows
    cycles += (across or _ONE_SOURCE).cycles(rows, instructions)
    return Cost("vector", cycles, blocks=alone and function != "sum")


def _sort(source: Place) -> Cost:
    """Each element gets its place beside it, so that a run fills a repeat. Runs merge four at a
    time, and then the elements are taken out again. The scalar unit waits, to pad the source."""
    runs = source.elements // SORT_RUN
    merges = max(1, _ceil((runs - 1).bit_length(), 2))
    steps = _SORT_RUNS, *[_MERGE_RUNS] * merges, _SEPARATE
    cycles = sum(step.cycles(runs) for step in steps)
    return Cost("vector", _arange(source).cycles + cycles, blocks=True)


def _arange(result: Place) -> Cost:
    """The scalar unit writes a block, which is then doubled until it is long enough."""
    if result.element == "i64":
        return _scalar_loop(result.elements)
    block = 8 * BLOCK // result.bits
    doublings = max(0, _ceil(result.elements, block) - 1).bit_length()
    cycles = block * SCALAR_CYCLES + doublings * _ONE_SOURCE.start
    return Cost("vector", cycles + result.elements * result.bits / (8 * REPEAT), blocks=True)
