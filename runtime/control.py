"""Branches and loops around a plan's launches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Control:
    """Decides which of the launches from `start` up to `end` run. `middle` divides them in two.

    An `if` runs the first part if the bool in the buffer `predicate` is true, and else the second.
    A `while` runs the first part, and while that leaves it true, the second and the first again.
    """

    kind: Literal["if", "while"]
    predicate: int
    start: int
    middle: int
    end: int
    in_first: tuple["Control", ...] = ()
    in_second: tuple["Control", ...] = ()

    @property
    def tested_at(self) -> int:
        """The predicate is read before this launch."""
        return self.start if self.kind == "if" else self.middle


class Jump(NamedTuple):
    """Go on with the step numbered `to`, unless there is a predicate and it is true."""

    to: int
    unless: int | None = None


def all_of(controls: Sequence[Control]) -> Iterator[Control]:
    """Each one after those inside it."""
    for control in controls:
        yield from all_of(control.in_first + control.in_second)
        yield control


def flattened(launches: int, controls: Sequence[Control]) -> list[int | Jump]:
    """Steps that are each the number of a launch, or a jump."""
    steps: list[int | Jump] = []

    def add(start: int, end: int, controls: Sequence[Control]) -> None:
        for control in controls:
            steps.extend(range(start, control.start))
            top, start = len(steps), control.end
            if control.kind == "if":
                steps.append(Jump(0))
            add(control.start, control.middle, control.in_first)
            between = len(steps)
            steps.append(Jump(0))
            add(control.middle, control.end, control.in_second)
            if control.kind == "if":
                steps[top], steps[between] = Jump(between + 1, control.predicate), Jump(len(steps))
            else:
                steps.append(Jump(top))
                steps[between] = Jump(len(steps), control.predicate)
        steps.extend(range(start, end))

    add(0, launches, controls)
    return steps


def follow(steps: Sequence[int | Jump], is_true: Callable[[int], object]) -> Iterator[int]:
    """The launches as they come. Run each before asking for the next."""
    position = 0
    while position < len(steps):
        step, position = steps[position], position + 1
        if not isinstance(step, Jump):
            yield step
        elif step.unless is None or not is_true(step.unless):
            position = step.to
