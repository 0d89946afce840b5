"""Steps of a bitonic network on records that are held in registers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch_mlir.dialects.arith import CmpIPredicate

from npucc.passes.cpu import shuffles
from npucc.passes.cpu.builder import LlvmBuilder, Value

Records = tuple[Value, ...]
"""A vector for each limb, the most significant first."""


def halving(size: int, least: int = 1) -> list[int]:
    """The steps that put a bitonic run in order, down to parts of `least` records."""
    return [size >> shift for shift in range(1, size.bit_length()) if size >> shift >= least]


def merging(size: int, least: int = 1) -> list[int]:
    """The steps that merge the two sorted halves of a run. The first folds it in the middle."""
    return [size - 1, *halving(size // 2, least)]


def sorting(size: int) -> list[int]:
    return [step for level in range(1, (size - 1).bit_length() + 1) for step in merging(2**level)]


def run_steps(
    builder: LlvmBuilder, vectors: Sequence[Records], width: int, steps: Iterable[int]
) -> list[Records]:
    """In each step, the lesser of the records at `i` and `i ^ step` goes to the lower place.

    A vector holds `width` neighbours of one row, or a record from each of several rows if that is
    one. Lanes are moved only as the next step needs them, and go home at the end.
    """
    count = len(vectors) * width
    held, slots = list(vectors), {place: place for place in range(count)}

    def gathered(places: Sequence[int]) -> Records:
        wanted = [slots[place] for place in places]
        first = wanted[0] // width
        if wanted == list(range(first * width, (first + 1) * width)):
            return held[first]
        return tuple(shuffles.pick(builder, limb, wanted) for limb in zip(*held))

    for step in steps:
        lower = [place for place in range(count) if place < place ^ step < count]
        for first in range(0, len(lower), width):
            lows = lower[first : first + width]
            highs = [place ^ step for place in lows]
            slot = len(held) * width
            held += _ordered(builder, gathered(lows), gathered(highs))
            slots.update(zip(lows + highs, range(slot, slot + 2 * width)))
    return [gathered(range(first, first + width)) for first in range(0, count, width)]


def _ordered(builder: LlvmBuilder, left: Records, right: Records) -> tuple[Records, Records]:
    op = builder.elementwise
    if len(left) == 1:
        return (op("arith.minsi", *left, *right),), (op("arith.maxsi", *left, *right),)
    less = builder.compare(CmpIPredicate.slt, left[-1], right[-1])
    for mine, theirs in reversed(list(zip(left, right))[:-1]):
        tied = op("arith.andi", builder.compare(CmpIPredicate.eq, mine, theirs), less)
        less = op("arith.ori", builder.compare(CmpIPredicate.slt, mine, theirs), tied)
    return (
        tuple(op("arith.select", less, *pair) for pair in zip(left, right)),
        tuple(op("arith.select", less, *pair) for pair in zip(right, left)),
    )
