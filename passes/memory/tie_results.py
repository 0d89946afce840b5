"""The `tie-results` pass."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.index import ZERO, axes_of, product
from npucc.dialects.rules import foreign_reads, is_element
from npucc.dialects.scalar import Scalar, plain_read
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor
from npucc.passes.base import GraphPass
from npucc.passes.graph.find_updates import as_map
from npucc.passes.graph.store_operands import stored
from npucc.passes.memory.undo import can_be_undone, with_undoing

logger = logging.getLogger("npucc.fusion")

_FEW_TRANSFERS = 64


@dataclass(frozen=True)
class TieResults(GraphPass):
    """Has the stages that make an input's new value write it where the old one lies.

        %y = scatter<64x8> at %p { %x, %v }        %old = map<8> { %x[0, d0] }
        %z = map<8> { %x[0, d0] + %y[0, d0] }  ->  %y = scatter<64x8> tied %x at %p { %x, %v }
        return %y (writes %x), %z                  %z = map<8> { %old[d0] + %y[0, d0] }

    Tied stages come as late as they can, and after every check, so a call that fails has written
    nothing. What is read of an old value after its write is set aside before. A small update
    that a check needs is undone before that check fails. A value that cannot be made in place is
    made elsewhere, and then copied by a tied map.
    """

    target: Target

    def transform(self, graph: Graph) -> Graph:
        if not graph.writes:
            return graph
        outputs, copies, early = list(graph.outputs), [], []
        tied: dict[Tensor, Stage] = {}
        checked = graph.sources_of(stage for stage in graph.stages if stage.may_fail)
        for number, written in graph.writes:
            new, old = outputs[number], graph.inputs[written]
            if old.volume == 0:
                continue
            chain = list(_chain(graph, new, old, tied))
            is_early = new in checked and can_be_undone(chain, graph)
            if refusal := self._refusal(chain, set() if is_early else checked):
                logger.debug("%s is copied into its input: %s", new.name, refusal)
                copies.append(replace(copy_of(new), tied=old, origins=chain[0].origins))
                outputs[number] = copies[-1].result
            else:
                tied |= {stage.result: stage for stage in chain}
                early += [chain] * is_early
        stages = (*(tied.get(stage.result) or as_map(stage) for stage in graph.stages), *copies)
        result = replace(graph, stages=stages, outputs=tuple(outputs), writes=())
        if not early:
            return result.with_stages(_in_safe_order(result, {}))
        result, waits = with_undoing(result, early, graph)
        kept = replace(result, outputs=(*result.outputs, result.stages[-1].result))
        return replace(result, stages=kept.with_stages(_in_safe_order(result, waits)).stages)

    def _refusal(self, chain: Sequence[Stage], checked: set[Tensor]) -> str | None:
        if chain[-1].tied is None:
            return "it is neither a map nor an update of the input"
        if any(stage.result in checked for stage in chain):
            return "a check needs it"
        if not self.target.scratchpad.spills and any(map(self._is_dense, chain)):
            return "its updates would take more transfers than the whole of it"
        return None

    def _is_dense(self, stage: Stage) -> bool:
        data = (x for dim, x in zip(stage.along, stage.values[2:]) if dim not in stage.slices)
        transfers = product(stage.extents[n] for n in scalar.axes_used(scalar.walk(*data))).hint
        nbytes = stage.result.typical_bytes
        return transfers > max(_FEW_TRANSFERS, nbytes // self.target.burst_bytes)


def _chain(graph: Graph, new: Tensor, old: Tensor, taken: dict[Tensor, Stage]) -> Iterator[Stage]:
    """The stages that could make `new` in the memory of `old`, last first, tied in turn."""
    while new is not old:
        stage = graph.producers[new]
        start = plain_read(stage.values[0]) if stage.kind is Kind.SCATTER else None
        base = start.tensor if start else new
        is_free = base in graph.producers and base not in graph.outputs and base not in taken
        is_alike = (base.dtype, base.volume) == (new.dtype, new.volume)
        in_step = is_alike and is_element(stage.values[0], base, stage.write.address)
        if not (in_step and (base is old or is_free)):
            stage = as_map(stage)
            yield replace(stage, tied=old) if stage.kind is Kind.MAP else stage
            return
        yield replace(stage.substitute(dict.fromkeys(stage.along, ZERO)), tied=base)
        new = base


def copy_of(tensor: Tensor) -> Stage:
    return Stage(Kind.MAP, replace(tensor), (scalar.read(tensor, axes_of(tensor.shape)),))


def _in_safe_order(graph: Graph, waits: Mapping[Tensor, Sequence[Tensor]]) -> list[Stage]:
    """Whatever needs no write goes first, and then a write whose old value is no longer wanted."""
    stages, places = list(graph.stages), {s.result: n for n, s in enumerate(graph.stages)}
    earlier = ((*stage.operands, *waits.get(stage.result, ())) for stage in stages)
    needs = ([places[tensor] for tensor in each if tensor in places] for each in earlier)
    sorter = TopologicalSorter(dict(enumerate(needs)))
    waiting, ready, writes, done = set(places), list[int](), list[int](), list[Stage]()

    def readers(place: int) -> list[int]:
        users = graph.consumers[graph.ties[stages[place].result]]
        return [places[stage.result] for stage in users if stage.result in waiting]

    sorter.prepare()
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place) if stages[place].tied is None else writes.append(place)
        if ready:
            place = heapq.heappop(ready)
        else:
            writes.remove(place := next((n for n in writes if readers(n) == [n]), writes[0]))
            whole = copy_of(graph.ties[stages[place].result])
            done.append(whole)  # which is dropped if nothing reads it
            for reader in readers(place):
                copies, stages[reader] = _set_aside(stages[reader], whole, waiting)
                done += copies
        done.append(stages[place])
        waiting.remove(stages[place].result)
        sorter.done(place)
    return done


def _set_aside(reader: Stage, whole: Stage, waiting: set[Tensor]) -> tuple[list[Stage], Stage]:
    """Maps that keep what a write would spoil for `reader`, and the stage that reads those instead.

    `whole` copies all of the old value, for when the pieces would be no smaller.
    """
    (old,) = whole.operands
    reads = [node for node in reader.nodes if node.op == "read" and node.detail.tensor is old]
    reads = foreign_reads(reader, old) if reader.tied is old else reads
    pieces = {read: piece for read in reads if (piece := _piece(reader, read, old, waiting))}
    copies = [copy for copy, _ in pieces.values()]
    in_pieces = len(pieces) == len(reads) and sum(c.volume.hint for c in copies) < old.volume.hint

    def kept(node: Scalar) -> Scalar:
        if in_pieces:
            return pieces[node][1] if node in pieces else node
        is_old = node.op == "read" and node.detail.tensor is old
        return (
            scalar.load(replace(node.detail, tensor=whole.result), *node.args) if is_old else node
        )

    first = int(reader.is_update and reader.tied is old)
    values = (*reader.values[:first], *(scalar.rewrite(x, kept) for x in reader.values[first:]))
    return copies if in_pieces else [], replace(reader, values=values) if reads else reader


def _piece(
    stage: Stage, read: Scalar, old: Tensor, waiting: set[Tensor]
) -> tuple[Stage, Scalar] | None:
    """A map of just what `read` gives the stage, and the read of that, if it can be made now."""
    lookups = {node.detail.tensor for node in scalar.walk(*read.args) if node.op == "read"}
    if stage.kind is Kind.CONTRACT or old in lookups or lookups & waiting:
        return None
    value = scalar.protected(read, stage.where)
    return stored(stage, value, old.dtype, sorted(scalar.axes_used(scalar.walk(value))))
