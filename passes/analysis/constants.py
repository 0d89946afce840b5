"""Splits a graph into what can be computed once from the weights, and what each call computes.

%scale = npu.map(%weight, %variance)        once:  (%weight, %variance) -> %scale
%y = npu.map(%x, %scale)                    calls: (%x, %scale) -> %y
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, Quotient, Size
from npucc.dialects.stage import Stage
from npucc.dialects.tensor import Tensor

# Folding may pad or widen weights, but must not store a broadcast or a large mask.
_MOST_GROWTH = 4
_FREE_BYTES = 64 << 10


@dataclass(frozen=True)
class Split:
    """`calls` takes the other inputs first, then `constants`: weights, and outputs of `once`."""

    once: Graph
    calls: Graph
    constants: tuple[Tensor, ...]


def split_constants(graph: Graph, weights: Collection[Tensor]) -> Split:
    """`weights` are inputs of `graph`. Those that nothing reads any more are left out."""
    known, outputs = set(weights), set(graph.outputs)
    variables = tuple(tensor for tensor in graph.inputs if tensor not in known)
    folded, remaining = [], []
    for stage in graph.stages:
        if stage.result not in outputs and known.issuperset(stage.operands) and _folds(stage):
            known.add(stage.result)
            folded.append(stage)
        else:
            remaining.append(stage)
    constants = tuple(tensor for tensor in _operands(remaining) if tensor in known)
    computed = tuple(tensor for tensor in constants if tensor in graph.producers)
    sources = tuple(tensor for tensor in _operands(folded) if tensor not in graph.producers)
    places = {tensor: number for number, tensor in enumerate(variables)}
    writes = tuple((output, places[graph.inputs[number]]) for output, number in graph.writes)
    return Split(
        once=Graph(sources, tuple(folded), computed, name="constants"),
        calls=replace(graph, inputs=variables + constants, stages=tuple(remaining), writes=writes),
        constants=constants,
    )


def made_of_weights(graph: Graph, weights: Collection[int]) -> set[Tensor]:
    """The inputs at these positions, and the results that depend on no others."""
    known = {graph.inputs[position] for position in weights}
    for stage in graph.stages:
        if known.issuperset(stage.operands):
            known.add(stage.result)
    return known


def _operands(stages: list[Stage]) -> dict[Tensor, None]:
    return dict.fromkeys(tensor for stage in stages for tensor in stage.operands)


def _folds(stage: Stage) -> bool:
    if any(map(_is_dynamic, _indices(stage))):
        return False
    read = sum(tensor.volume.hint * tensor.dtype.bytes for tensor in stage.operands)
    return stage.result.volume.hint * stage.result.dtype.bytes <= _MOST_GROWTH * read + _FREE_BYTES


def _indices(stage: Stage) -> Iterator[Index]:
    yield from (*stage.extents, *stage.where)
    for node in stage.nodes:
        if isinstance(node.detail, Index):
            yield node.detail
        yield from getattr(node.detail, "indices", ())
        yield from getattr(node.detail, "guards", ())


def _is_dynamic(index: Index) -> bool:
    return any(
        isinstance(atom, Size)
        or (isinstance(atom, Quotient) and any(map(_is_dynamic, (atom.dividend, atom.divisor))))
        for atoms, _ in index.terms
        for atom in atoms
    )
