"""Lets an update be made in place although a check needs its result, as when a model samples.

%y = scatter tied %x at %p { %x, %v }        %y  = scatter tied %x at %p { %x, %v }
%z = map { check(%y[d0] > 0) ... }      ->   %z  = map { %y[d0] > 0 ... }
                                             %ok = reduce min { %y[d0] > 0 }
                                             %r  = scatter tied %y at %p { %y, %y or %x by %ok }
                                             %_  = map<> { check(%ok) }
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.tensor import Access, Tensor

_LEAST_BYTES = 8 << 10  # less is copied sooner than its update is undone
_SMALL_PART = 4


def can_be_undone(chain: Sequence[Stage], graph: Graph) -> bool:
    """Whether these tied stages, last first, change so little that undoing beats copying."""
    whole = chain[0].result
    changed = sum(stage.volume.hint for stage in chain)
    is_small = _SMALL_PART * changed <= whole.volume.hint >= _LEAST_BYTES // whole.dtype.bytes
    is_alike = len({(stage.result.shape, stage.result.layout) for stage in chain}) == 1
    if not (is_small and is_alike and all(x.is_update and not x.may_fail for x in chain)):
        return False
    return all(index.as_axis is not None or index == 0 for index in _start(chain, graph).indices)


def _start(chain: Sequence[Stage], untied: Graph) -> Access:
    """Where the old value has each element of the new ones."""
    return untied.producers[chain[-1].result].values[0].detail


class Undoable(NamedTuple):
    graph: Graph
    """Its last stage raises, and nothing reads that."""
    waits: Mapping[Tensor, Sequence[Tensor]]
    """What must come before a stage, although the stage does not read it."""


def with_undoing(graph: Graph, chains: Sequence[Sequence[Stage]], untied: Graph) -> Undoable:
    """The checks that need those updates only find out if they hold, and fail after the undoing."""
    later = {stage.result for chain in chains for stage in chain}
    stages, verdicts = [], list[tuple[Stage, str]]()
    for stage in graph.stages:
        if not later.isdisjoint(stage.operands):
            later.add(stage.result)
            verdicts += _verdicts(stage)
            stage = stage.map_values(_unchecked) if stage.may_fail else stage
        stages.append(stage)
    truths = [(scalar.load(stage.write), message) for stage, message in verdicts]
    passed = reduce(operator.and_, (truth for truth, _ in truths))
    undoing = {
        chain[0].result: list(_undoing(chain, _start(chain, untied), passed)) for chain in chains
    }
    checks = reduce(operator.and_, (scalar.check(*each) for each in truths))
    failing = Stage(Kind.MAP, Tensor((), DType.BOOL), (checks,), origins=verdicts[0][0].origins)

    undone = [each[-1].result for each in undoing.values()]
    early = {stage.result for chain in chains for stage in chain}
    waits = {failing.result: undone} | {new: [failing.result] for new in graph.ties.keys() - early}
    stages += [*(stage for stage, _ in verdicts), *(s for each in undoing.values() for s in each)]
    outputs = tuple(undoing[t][-1].result if t in undoing else t for t in graph.outputs)
    return Undoable(replace(graph, stages=(*stages, failing), outputs=outputs), waits)


def _unchecked(value: Scalar) -> Scalar:
    return scalar.rewrite(value, lambda node: node.args[0] if node.op == "check" else node)


def _verdicts(stage: Stage) -> Iterator[tuple[Stage, str]]:
    """For each of its checks, whether that holds everywhere, and its message."""
    for check in (node for node in stage.nodes if node.op == "check"):
        holds = _unchecked(check.args[0]) | ~scalar.holds(*check.detail.guards)
        result = Tensor((), DType.BOOL)
        verdict = Stage(Kind.REDUCE, result, (holds,), stage.extents, Combiner.MIN, stage.where)
        verdict = verdict if stage.extents else Stage(Kind.MAP, result, (holds,))
        yield replace(verdict, origins=stage.origins), check.detail.message


def _undoing(chain: Sequence[Stage], old: Access, passed: Scalar) -> Iterator[Stage]:
    """Updates of the same elements: to what they are if all passed, or else to what they were."""
    new = chain[0].result
    for update in chain:
        positions, own = update.values[2:], update.write.indices
        at = dict(enumerate(own)) | dict(zip(update.along, positions)) | update.slices
        now = scalar.read(new, list(at.values()))
        before = scalar.read(old.tensor, [at[min(x.axes)] if x.axes else x for x in old.indices])
        values = (scalar.read(new, own), scalar.select(passed, now, before), *positions)
        undoing = replace(update, result=replace(new), values=values, combiner=Combiner.SET)
        yield replace(undoing, tied=new)
        new = undoing.result
