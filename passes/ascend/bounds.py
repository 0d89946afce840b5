"""How indices and conditions vary over the axes of one op, with the axes around it held still."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from npucc.dialects.index import ZERO, Axis, Index, Quotient, bounds, total
from npucc.dialects.tile import Loop, TileOp

Extents = Mapping[int, int]
"""The extent of each axis, by position."""


def static(extent: Index) -> int:
    assert extent.constant is not None, f"a tile cannot have the dynamic extent {extent}"
    return extent.constant


def own_extents(op: TileOp) -> dict[int, int]:
    """The op's own axes, less those of extent one, which no index mentions."""
    return {p: static(extent) for p, extent in enumerate(op.extents, op.depth) if extent != 1}


def loop_extents(loops: Sequence[Loop], first: int) -> dict[int, int] | None:
    """The axes of nested loops, if none is dynamic."""
    if any(loop.count.constant is None for loop in loops):
        return None
    return {position: static(loop.count) for position, loop in enumerate(loops, first)}


def at_origin(index: Index, axes: Iterable[int]) -> Index:
    return index.substitute(dict.fromkeys(axes, ZERO))


def linear_steps(index: Index, axes: Iterable[int]) -> dict[int, Index] | None:
    """The stride along each of `axes` that `index` uses, if it takes even steps on all."""
    steps = {position: index.stride(position) for position in axes if position in index.axes}
    return None if None in steps.values() else steps  # type: ignore[return-value]


def static_steps(index: Index, axes: Iterable[int]) -> dict[int, int] | None:
    steps = linear_steps(index, axes)
    if steps is None or any(step.constant is None for step in steps.values()):
        return None
    return {position: static(step) for position, step in steps.items()}


def sweep(index: Index, extents: Extents) -> tuple[Index, int] | None:
    """A lowest value, free of these axes, and a constant that `index` exceeds it by at most."""
    lowest, width = [], 0
    for atom, scale in index.parts.items():
        term = scale if atom is None else Index.of(atom) * scale
        if term.axes.isdisjoint(extents):
            lowest.append(term)
            continue
        swept = _sweep_atom(atom, extents)  # type: ignore[arg-type]
        if swept is None or scale.constant is None:
            return None
        first, steps = swept
        lowest.append((first if scale.constant > 0 else first + steps) * scale)
        width += steps * abs(scale.constant)
    return total(lowest), width


def _sweep_atom(atom: Axis | Quotient, extents: Extents) -> tuple[Index, int] | None:
    if isinstance(atom, Axis):
        return ZERO, extents[atom.position] - 1
    if (swept := sweep(atom.dividend, extents)) is None:
        return None
    first = swept[0] // atom.divisor
    exact = ((swept[0] + swept[1]) // atom.divisor - first).constant
    return first, -(-swept[1] // (atom.divisor.constant or 1)) if exact is None else exact


@dataclass
class Cut:
    """The part of an axis that conditions leave: from the highest start to the lowest end."""

    starts: list[Index] = field(default_factory=list)
    ends: list[Index] = field(default_factory=list)


def cuts(where: Iterable[Index], axes: Collection[int]) -> tuple[dict[int, Cut], list[Index]]:
    """The conditions that bound one of `axes` each, as cuts, and all the others."""
    found, others = {position: Cut() for position in axes}, []
    for condition in where:
        steps = static_steps(condition, axes)
        if steps is None or len(steps) != 1:
            others.append(condition)
            continue
        (position,) = steps
        starts, ends = bounds([condition], position)
        found[position].starts += starts
        found[position].ends += ends
    return found, others


def end_set_by(condition: Index, axes: Collection[int]) -> tuple[int, Index] | None:
    """The axis that a condition cuts short, if that is all it does, and the axis's new end."""
    found, _ = cuts([condition], axes)
    return next(((position, end) for position, cut in found.items() for end in cut.ends), None)
