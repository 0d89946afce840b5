"""Moves elements between lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from npucc.passes.cpu.builder import LlvmBuilder, Value


def pick(builder: LlvmBuilder, vectors: Sequence[Value], places: Sequence[int]) -> Value:
    """The elements at `places` in the vectors laid end to end."""
    lanes = vectors[0].lanes
    first, *others = sorted({place // lanes for place in places})
    second = others.pop(0) if others else first
    starts = {second: lanes, first: 0}
    picks = [starts[p // lanes] + p % lanes if p // lanes in starts else -1 for p in places]
    result = builder.shuffle(vectors[first], vectors[second], picks)
    for other in others:
        picks = [lanes + p % lanes if p // lanes == other else n for n, p in enumerate(places)]
        result = builder.shuffle(result, vectors[other], picks)
    return result


def pick_within_halves(
    builder: LlvmBuilder, vectors: Sequence[Value], places: Sequence[int]
) -> Value:
    """`pick` for two vectors of eight words. Crossing the halves is dear, so that is put off."""
    swap = (0, 1, 4, 5, 2, 3, 6, 7)
    local = [places[lane] for lane in swap]
    if any(place % 8 // 4 != lane // 4 for lane, place in enumerate(local)):
        return pick(builder, vectors, places)
    return builder.reordered(pick(builder, vectors, local), swap)


def transpose(builder: LlvmBuilder, rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors."""
    vectors, distance = list(rows), len(rows) // 2
    while distance:
        for low in (n for n in range(len(vectors)) if not n & distance):
            high = low + distance
            vectors[low], vectors[high] = _exchange(builder, vectors[low], vectors[high], distance)
        distance //= 2
    return vectors


def reduce_each(
    builder: LlvmBuilder, rows: Sequence[Value], combine: Callable[[Value, Value], Value]
) -> Value:
    """One vector that holds each row's lanes combined. Rows share the steps, so n cost about 3n."""
    lanes, count = rows[0].lanes, 1 << (len(rows) - 1).bit_length()
    vectors, distance = [*rows, *[rows[-1]] * (count - len(rows))], lanes // 2
    while distance:
        half = len(vectors) // 2
        pairs = zip(vectors[:half], vectors[half:]) if half else [(vectors[0], vectors[0])]
        vectors = [combine(*_exchange(builder, low, high, distance)) for low, high in pairs]
        distance //= 2
    return pick(builder, vectors, [row * lanes // count for row in range(len(rows))])


def _exchange(builder: LlvmBuilder, low: Value, high: Value, distance: int) -> tuple[Value, Value]:
    """Swap the odd blocks of `distance` lanes in `low` with the even ones in `high`."""
    lanes = low.lanes
    even = [lanes + n - distance if n & distance else n for n in range(lanes)]
    return builder.shuffle(low, high, even), builder.shuffle(
        low, high, [n + distance for n in even]
    )
