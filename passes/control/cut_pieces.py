"""The `cut-pieces` pass."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from npucc.dialects.control import ControlGraph, ControlOp, Scope, StageOrControl, nested
from npucc.dialects.graph import Graph
from npucc.dialects.reader import Unit
from npucc.dialects.stage import Stage
from npucc.dialects.tensor import Tensor
from npucc.passes.analysis.constants import split_constants
from npucc.passes.base import UnitPass
from npucc.passes.graph.reshaping import Replacements
from npucc.passes.levels import CONTROL, GRAPH
from npucc.passes.memory.tie_results import copy_of


@dataclass(frozen=True, eq=False)
class Piece:
    """A straight graph, and what its inputs and outputs are in the graph that it was cut from."""

    graph: Graph
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


@dataclass(frozen=True)
class CutPieces(UnitPass):
    """Makes a function of each run of stages between control ops. A compile links their launches.

        %a = map { %x + 1 }                      func @main_0(%x) -> %a
        %y = scf.while (%c = %a) { %p = ... }    func @main_1(%c) -> %p
             do { %n = map { %c * 2 } }      ->  func @main_2(%c) -> %n (writes %c)

    A stage goes into the latest piece that it can, so the last one has all writes, and a loop's
    body updates what it carries in place. What can be computed from the inputs in `weights` alone
    is repeated in each piece that reads it, where it is then folded and packed as anywhere else.
    """

    takes = (CONTROL, GRAPH)
    weights: tuple[int, ...] = ()

    def apply(self, unit: Unit) -> list[Unit]:
        if not isinstance(unit, ControlGraph):
            return [unit]
        return [piece.graph for piece in pieces_of(cut(unit, self.weights or None))]


def cut(graph: Graph | ControlGraph, weights: Collection[int] | None) -> Scope[Piece]:
    """With no `weights`, nothing will be folded."""
    if isinstance(graph, Graph):
        return Scope((Piece(graph, graph.inputs, graph.outputs),), graph.outputs)
    writes = {graph.outputs[output]: graph.inputs[written] for output, written in graph.writes}
    folded = set() if weights is None else _folded(graph, weights)
    return _Cutter(graph, folded).scope(_live(Scope(graph.steps, graph.outputs)), writes)


def pieces_of(scope: Scope[Piece]) -> list[Piece]:
    return [step for step in nested(scope.steps) if isinstance(step, Piece)]


def _folded(graph: ControlGraph, weights: Collection[int]) -> set[Stage]:
    steps = list(nested(graph.steps))
    ops = [step for step in steps if isinstance(step, ControlOp)]
    handed = (t for op in ops for t in (*op.operands, *op.first.results, *op.second.results))
    stages = tuple(step for step in steps if isinstance(step, Stage) and not step.may_fail)
    flat = Graph(graph.inputs, stages, (*graph.outputs, *handed))
    return set(split_constants(flat, [graph.inputs[at] for at in weights]).once.stages)


def _uses(step: StageOrControl) -> Iterator[Tensor]:
    return (tensor for each in nested([step]) for tensor in each.operands)


def _live(scope: Scope[Stage]) -> Scope[Stage]:
    """Without the steps that neither are needed nor can fail."""
    needed, kept = set(scope.results), []
    for step in reversed(scope.steps):
        results = step.results if isinstance(step, ControlOp) else (step.result,)
        if step.may_fail or not needed.isdisjoint(results):
            if isinstance(step, ControlOp):
                step = replace(step, first=_live(step.first), second=_live(step.second))
            needed.update(_uses(step))
            kept.append(step)
    return Scope(tuple(reversed(kept)), scope.results)


class _Cutter:
    def __init__(self, graph: ControlGraph, folded: set[Stage]) -> None:
        self._signature = Graph((), (), (), graph.sizes, graph.name)
        self._folded = [step for step in nested(graph.steps) if step in folded]
        self._is_folded = folded.__contains__
        self._numbers = itertools.count()

    def scope(self, scope: Scope[Stage], writes: Mapping[Tensor, Tensor]) -> Scope[Piece]:
        """`writes` has some of its results, each with the tensor whose memory it takes."""
        steps: list[Piece | ControlOp[Piece]] = []
        waiting: list[Stage] = []
        for position, step in enumerate(scope.steps):
            if isinstance(step, Stage):
                waiting += [] if self._is_folded(step) else [step]
                continue
            checks = [stage.result for stage in waiting if stage.may_fail]
            now = _needed(waiting, [*_uses(step), *checks])
            taken = set(now)
            waiting = [stage for stage in waiting if stage not in taken]
            later = (t for each in (*waiting, *scope.steps[position:]) for t in _uses(each))
            steps += self._piece(now, {*later, *scope.results}, {})
            steps.append(self._control(step))
        made = {stage.result for stage in waiting}
        copies = {new: copy_of(new) for new in writes if new not in made}
        final = {new: copy.result for new, copy in copies.items()}
        results = tuple(final.get(each, each) for each in scope.results)
        writes = {final.get(new, new): old for new, old in writes.items()}
        steps += self._piece([*waiting, *copies.values()], set(results), writes)
        return Scope(tuple(steps), results)

    def _control(self, op: ControlOp[Stage]) -> ControlOp[Piece]:
        writes = {
            new: old for new, old in zip(op.second.results, op.carried or ()) if new is not old
        }
        scopes = self.scope(op.first, {}), self.scope(op.second, writes)
        return ControlOp(op.operands, *scopes, op.results, op.carried, op.origins)

    def _piece(
        self, stages: Sequence[Stage], wanted: set[Tensor], writes: Mapping[Tensor, Tensor]
    ) -> list[Piece]:
        if not stages:
            return []
        read = {tensor for stage in stages for tensor in stage.operands}
        results = tuple(s.result for s in stages if s.result in wanted or s.result not in read)
        stages = [*_needed(self._folded, read), *stages]
        made = {stage.result for stage in stages}
        used = (*(tensor for stage in stages for tensor in stage.operands), *writes.values())
        operands = tuple(dict.fromkeys(tensor for tensor in used if tensor not in made))

        own = Replacements()  # what crosses between pieces needs strides
        for tensor in operands:
            own.rename(tensor, replace(tensor, strides=tensor.layout))
        inner = [
            own.restride(own.update(s), s.result.layout) if s.result in results else own.update(s)
            for s in stages
        ]
        graph = replace(
            self._signature,
            name=f"{self._signature.name}_{next(self._numbers)}",
            inputs=tuple(own.tensors[tensor] for tensor in operands),
            outputs=results,
            writes=tuple((results.index(new), operands.index(old)) for new, old in writes.items()),
        )
        return [Piece(own.finish(graph, inner), operands, results)]


def _needed(stages: Sequence[Stage], tensors: Iterable[Tensor]) -> list[Stage]:
    return list(Graph((), (), tuple(tensors)).with_stages(stages).stages)
