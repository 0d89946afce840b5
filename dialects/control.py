"""The Python mirror of a function that has `scf.if` and `scf.while` among its stages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from npucc.dialects.graph import Graph
from npucc.dialects.index import Size
from npucc.dialects.stage import Origin, Stage
from npucc.dialects.tensor import Tensor

Work = TypeVar("Work")
"""What lies between control ops: stages, or the graphs that they are cut into."""


@dataclass(frozen=True, eq=False)
class Scope(Generic[Work]):
    """One region. Its steps may read whatever is defined before them, inside it or outside."""

    steps: tuple[Work | ControlOp[Work], ...]
    results: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class ControlOp(Generic[Work]):
    """An `if` takes a predicate, and gives the results of `first` if it holds, else of `second`.

    A `while` takes a start for each tensor that is `carried`. As long as the one result of `first`
    holds, the results of `second` replace them. It gives their last values.

    Each operand, and each result of a scope, is made for that use alone by a stage of the same
    scope, so that it can lie wherever it is wanted. A loop may also leave a tensor as it is.
    """

    operands: tuple[Tensor, ...]
    first: Scope[Work]
    second: Scope[Work]
    results: tuple[Tensor, ...]
    carried: tuple[Tensor, ...] | None = None
    origins: tuple[Origin, ...] = ()

    @property
    def scopes(self) -> tuple[Scope[Work], Scope[Work]]:
        return self.first, self.second

    @property
    def predicate(self) -> Tensor:
        return (self.operands if self.carried is None else self.first.results)[0]

    @cached_property
    def inside(self) -> tuple[Work, ...]:
        """All its work, however deep."""
        steps = nested(step for scope in self.scopes for step in scope.steps)
        return tuple(step for step in steps if not isinstance(step, ControlOp))

    @property
    def may_fail(self: ControlOp[Stage]) -> bool:
        return any(stage.may_fail for stage in self.inside)


StageOrControl = Stage | ControlOp[Stage]


@dataclass(frozen=True, eq=False)
class ControlGraph:
    """As a `Graph`, but that the stages which may fail are computed even if nothing reads them."""

    inputs: tuple[Tensor, ...]
    steps: tuple[StageOrControl, ...]
    outputs: tuple[Tensor, ...]
    sizes: tuple[Size, ...] = ()
    name: str = "main"
    writes: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def around(signature: Graph, steps: Iterable[StageOrControl]) -> ControlGraph:
        fields = signature.outputs, signature.sizes, signature.name, signature.writes
        return ControlGraph(signature.inputs, tuple(steps), *fields)


def nested(steps: Iterable[Any]) -> Iterator[Any]:
    """The steps, and after each control op those of its scopes."""
    for step in steps:
        yield step
        for scope in step.scopes if isinstance(step, ControlOp) else ():
            yield from nested(scope.steps)


def with_origins(step: StageOrControl, origins: tuple[Origin, ...]) -> StageOrControl:
    """The step, and whatever in it has no origins yet, with these."""
    if isinstance(step, Stage):
        return step if step.origins else replace(step, origins=origins)
    first, second = (
        replace(scope, steps=tuple(with_origins(each, origins) for each in scope.steps))
        for scope in step.scopes
    )
    return replace(step, first=first, second=second, origins=step.origins or origins)


def control_faults(steps: Iterable[StageOrControl], results: Iterable[Tensor]) -> Iterator[str]:
    """How a scope, or one inside it, breaks the rule of `ControlOp`."""
    steps = list(steps)
    ops = [step for step in steps if isinstance(step, ControlOp)]
    made = {step.result for step in steps if isinstance(step, Stage)}
    read = {t for step in nested(steps) if isinstance(step, Stage) for t in step.operands}
    handed = [*results, *(tensor for op in ops for tensor in op.operands)]
    given = {tensor for op in ops for tensor in op.operands}
    if len(set(handed)) < len(handed) or not made.issuperset(handed) or given & read:
        yield "what control flow takes or yields must each come from a stage of its own"
    for op in ops:
        for scope in op.scopes:
            kept = op.carried if scope is op.second and op.carried else [None] * len(scope.results)
            fresh = (new for new, old in zip(scope.results, kept) if new is not old)
            yield from control_faults(scope.steps, fresh)
