"""Splits a graph into what can be computed once from the weights, and what each call computes.

%scale = npu.map(%weight, %variance)        once:  (%weight, %variance) -> %scale
%y = npu.map(%x, %scale)                    calls: (%x, %scale) -> %y
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from npucc.dialects.graph import Graph
from npucc.dialects.index import Index, Quotient, Size
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor

_FEW_BYTES = 1 << 10  # no more than this is a few numbers, and not a weight
_TABLE_BYTES = 64 << 10  # a mask or a table of positions that is worth storing
_MOST_PADDING = 4
_FEW_READS = 3
_ROUNDING_UP = 1.5  # below the doubling that any wider type brings
_MOST_PASSING_GROWTH = 16  # for a step on the way to something smaller


@dataclass(frozen=True)
class Split:
    """`calls` takes the other inputs first, then `constants`: weights, and outputs of `once`."""

    once: Graph
    calls: Graph
    constants: tuple[Tensor, ...]


def split_constants(graph: Graph, weights: Collection[Tensor]) -> Split:
    """`weights` are inputs of `graph`. Those that nothing reads any more are left out."""
    given = set(weights)
    known = made_of_weights(graph, [at for at, each in enumerate(graph.inputs) if each in given])
    variables = tuple(tensor for tensor in graph.inputs if tensor not in known)
    calls = graph.with_stages(stage for stage in graph.stages if stage.result not in known)
    constants = tuple(tensor for tensor in _operands(calls.stages) if tensor in known)
    computed = tuple(tensor for tensor in constants if tensor in graph.producers)
    once = Graph((), (), computed, name="constants").with_stages(graph.stages)
    sources = tuple(tensor for tensor in _operands(once.stages) if tensor not in graph.producers)
    places = {tensor: number for number, tensor in enumerate(variables)}
    writes = tuple((output, places[graph.inputs[number]]) for output, number in graph.writes)
    return Split(
        once=replace(once, inputs=sources),
        calls=replace(calls, inputs=variables + constants, writes=writes),
        constants=constants,
    )


def made_of_weights(graph: Graph, weights: Collection[int]) -> set[Tensor]:
    """What costs a call nothing: the inputs at these positions, and the results to be stored.

    Those depend on no other input, and are no bigger than the weights that they come from, but for
    padding and costly work such as a product. So a weight that is widened, unpacked or broadcast is
    stored as it was.
    """
    return _from_weights(graph, weights)[0]


def read_once(graph: Graph, constant: Collection[Tensor]) -> set[Tensor]:
    """The constants that one stage of a call reads, so that it may have them in any layout."""
    readers = Counter(x for s in graph.stages if s.result not in constant for x in s.operands)
    return {tensor for tensor in constant if readers[tensor] == 1}


def made_on_the_way(graph: Graph, weights: Collection[int]) -> set[Tensor]:
    """Those, and the bigger results that can be steps towards them, as unpacked nibbles are."""
    return _from_weights(graph, weights)[1]


def _from_weights(graph: Graph, weights: Collection[int]) -> tuple[set[Tensor], set[Tensor]]:
    known = {graph.inputs[position] for position in weights}
    roots = {tensor: frozenset([tensor]) for tensor in known}
    outputs = set(graph.outputs)
    for stage in graph.stages:
        if stage.result in outputs or not all(tensor in roots for tensor in stage.operands):
            continue
        if dequantizes(stage) or _expands_halves(stage):
            continue
        size, read = _bytes([stage.result]), _bytes(stage.operands)
        if size > _MOST_PASSING_GROWTH * read + _TABLE_BYTES or any(
            map(_is_dynamic, _indices(stage))
        ):
            continue
        sources = frozenset[Tensor]().union(*(roots[tensor] for tensor in stage.operands))
        roots[stage.result], before = sources, _bytes(sources)
        is_exempt = before <= _FEW_BYTES or only_pads(stage) or _mixes(stage)
        may_grow = is_exempt and known.issuperset(stage.operands)
        grown = _MOST_PADDING * read + _TABLE_BYTES if may_grow else 0
        if size <= max(grown, _ROUNDING_UP * before + _FEW_BYTES):
            known.add(stage.result)
        elif len(parts := known & {*stage.operands}) > 1:
            whole = _bytes(frozenset[Tensor]().union(*map(roots.__getitem__, parts)))
            if whole > _FEW_BYTES and _bytes(parts) > _ROUNDING_UP * whole + _FEW_BYTES:
                known -= parts & graph.producers.keys()  # such as the two nibbles of each byte
    return known, {*roots}


def dequantizes(stage: Stage) -> bool:
    """Whether it is a map from bytes to floats that is pinned, and so meant to run in each call."""
    is_pinned = stage.kind is Kind.MAP and bool(stage.along) and stage.result.dtype.is_float
    return is_pinned and any(x.dtype.is_integer and x.dtype.bytes == 1 for x in stage.operands)


def _expands_halves(stage: Stage) -> bool:
    """Whether it is a pinned map that mixes 16-bit floats into more floats, which are wider."""
    is_pinned = stage.kind is Kind.MAP and bool(stage.along) and _mixes(stage)
    return is_pinned and all(
        x.dtype.bytes < stage.result.dtype.bytes and x.volume.hint < stage.result.volume.hint
        for x in stage.operands
    )


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.typical_bytes for tensor in tensors)


def _operands(stages: Iterable[Stage]) -> dict[Tensor, None]:
    return dict.fromkeys(tensor for stage in stages for tensor in stage.operands)


def only_pads(stage: Stage) -> bool:
    """Whether it only moves one tensor's elements, and fills in between them."""
    moves = all(node.op in ("read", "const", "holds", "and", "select") for node in stage.nodes)
    moves = moves and all(node.op != "and" or not node.dtype.is_integer for node in stage.nodes)
    return moves and [a.tensor.dtype for a in stage.reads] == [stage.result.dtype]


def _mixes(stage: Stage) -> bool:
    """Whether each float that it makes comes from many, as in a product or an interpolation."""
    floats = [access for access in stage.reads if access.tensor.dtype.is_float]
    return stage.result.dtype.is_float and (len(floats) > _FEW_READS or bool(stage.reduced))


def _indices(stage: Stage) -> Iterator[Index]:
    yield from (*stage.extents, *stage.where)
    for node in stage.nodes:
        yield from node.indices


def _is_dynamic(index: Index) -> bool:
    return any(
        isinstance(atom, Size)
        or (isinstance(atom, Quotient) and any(map(_is_dynamic, (atom.dividend, atom.divisor))))
        for atoms, _ in index.terms
        for atom in atoms
    )
