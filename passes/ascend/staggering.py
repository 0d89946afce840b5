"""Runs the parts of a staggered loop at different turns, so that no core waits for another.

The body is a product, vector work, a second product and more vector work. For attention a pass is

    scores(t + 1)   values(t - 1)   softmax(t)   load scores(t + 1)   add values(t - 1)   keep(t)

where `keep` copies what the softmax leaves for the next pass. Each workspace has one copy, and
this order of the text is what keeps its uses apart.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npucc.dialects.tile import Statement
from npucc.passes.ascend.builder import Builder, Number
from npucc.passes.ascend.tile_ops import quarters_of

Lower = Callable[[Sequence[Statement], Sequence[Number]], None]
"""Lowers statements that run only if none of the margins is negative."""


class Phase(NamedTuple):
    statements: Sequence[Statement]
    lag: int
    """How many turns it is behind the first."""


class Phases(NamedTuple):
    """In the order of a pass."""

    first: Phase
    second: Phase
    early: Phase
    loads: Phase
    late: Phase
    keep: Phase

    @staticmethod
    def of(body: Sequence[Statement]) -> Phases:
        """If the early run does its own loading, the first product cannot run ahead of it."""
        first, early, second, late = quarters_of(body)
        lead = len(early) - 1
        parts = first, second, early[-1:], early[:-1], late[-1:], late[:-1]
        return Phases(*map(Phase, parts, (0, lead + 1, lead, 0, lead + 1, lead)))


@dataclass(frozen=True)
class Turning:
    """The turns of a loop. `bind` gives the axes their values for one of them."""

    first: Number
    end: Number
    step: int
    bind: Callable[[Number], None]

    def margins(self, builder: Builder, turn: Number) -> list[Number]:
        """None is negative if there is such a turn."""
        last = builder.arith("subi", self.end, 1)
        return [builder.arith("subi", turn, self.first), builder.arith("subi", last, turn)]


def stagger(builder: Builder, turns: Turning, phases: Phases, lower: Lower) -> None:
    end = builder.arith("addi", turns.end, phases.late.lag * turns.step)
    with builder.loop(turns.first, end, turns.step) as newest:
        for statements, lag in (phase for phase in phases if phase.statements):
            turn = builder.arith("subi", newest, lag * turns.step)
            turns.bind(turn)
            lower(statements, turns.margins(builder, turn))


def stagger_across(
    builder: Builder,
    tiles: Turning,
    turns_of: Callable[[], Turning],
    phases: Phases,
    lower: Lower,
    start: Callable[[], None],
    finish: Callable[[], None],
) -> None:
    """Stagger the turns of all a block's tiles as one run, which fills and drains only once.

    `turns_of` gives those of the tile that is bound, and `start` and `finish` lower what is around
    them. Each tile gets at least one pass, and one more tile stands for the passes that drain.
    """
    arith, deepest = builder.arith, phases.late.lag

    def passes(tile: Number) -> tuple[Turning, Number]:
        tiles.bind(tile)
        turns = turns_of()
        beyond = arith(
            "maxsi", arith("minsi", arith("subi", tile, arith("subi", tiles.end, 1)), 1), 0
        )
        count = arith("maxsi", arith("subi", turns.end, turns.first), 1)
        count = arith("addi", count, arith("muli", beyond, arith("subi", deepest, count)))
        return turns, arith("addi", turns.first, arith("subi", count, 1))

    def before(tile: Number, turn: Number) -> tuple[Number, Number]:
        inside = arith("minsi", arith("subi", turn, passes(tile)[0].first), 1)
        wraps = arith("subi", 1, inside)
        tile = arith("subi", tile, arith("muli", wraps, tiles.step))
        same = arith("muli", inside, arith("subi", turn, 1))
        return tile, arith("addi", same, arith("muli", wraps, passes(tile)[1]))

    with builder.loop(tiles.first, arith("addi", tiles.end, tiles.step), tiles.step) as newest:
        turns, last = passes(newest)
        with builder.loop(turns.first, arith("addi", last, 1)) as turn:
            steps: list[tuple[Number, Number]] = [(newest, turn)]
            for _ in range(deepest):
                steps.append(before(*steps[-1]))
            for phase in (each for each in phases if each.statements or each is phases.late):
                tile, turn = steps[phase.lag]
                (turns, last), there = passes(tile), tiles.margins(builder, tile)
                if phase is phases.late:
                    with builder.when([*there, arith("subi", turns.first, turn)]):
                        start()
                turns.bind(turn)
                lower(phase.statements, [*there, *turns.margins(builder, turn)])
                if phase is phases.late:
                    with builder.when([*there, arith("subi", turn, last)]):
                        finish()
