"""The arena reuses memory, and never gives two live tensors the same bytes at any size."""

import itertools
import random

import pytest

from npucc.dialects.dtypes import DType
from npucc.dialects.graph import FusedGraph, Graph, Launch
from npucc.dialects.index import Index, Size
from npucc.dialects.tensor import Tensor
from npucc.passes.memory.arena import plan_arena
from npucc.passes.schedule.bundles import Bundle

ROWS, COLUMNS = Index.of(Size(0, hint=10)), Index.of(Size(1, hint=100))


def spans(graph, sizes):
    result = {}
    bundles = [Bundle((launch,)) for launch in graph.launches]
    for tensor, below in plan_arena(bundles, graph.inputs + graph.outputs).items():
        start = max((result[other].stop for other in below), default=0)
        result[tensor] = range(start, start + tensor.volume.evaluate(sizes))
    return result


def graph_of(extents, operands_among):
    tensors, launches = [Tensor((ROWS,), DType.U8)], []
    for extent in extents:
        result = Tensor((Index.of(extent),), DType.U8)
        operands = tuple(operands_among(tensors))
        launches.append(Launch(Graph(operands, (), (result,)), operands, (result,)))
        tensors.append(result)
    return FusedGraph((tensors[0],), tuple(launches), (tensors[-1],))


def test_a_chain_needs_room_for_two():
    graph = graph_of([ROWS * COLUMNS] * 20, lambda tensors: tensors[-1:])
    assert max(span.stop for span in spans(graph, (7, 9)).values()) == 2 * 7 * 9


@pytest.mark.parametrize("seed", range(20))
def test_live_tensors_never_overlap(seed):
    draw = random.Random(seed)
    extents = draw.choices([ROWS, COLUMNS, ROWS * COLUMNS, ROWS * ROWS, 500], k=40)
    graph = graph_of(extents, lambda tensors: draw.choices(tensors[-8:], k=2))
    lives = {}
    for position, launch in enumerate(graph.launches):
        for tensor in launch.operands + launch.results:
            lives[tensor] = range(lives.get(tensor, [position])[0], position + 1)

    def meet(first, second):
        return max(first.start, second.start) < min(first.stop, second.stop)

    for sizes in [(10, 100), (1000, 1), (0, 3), (1, 1000)]:
        placed = spans(graph, sizes)
        for first, second in itertools.combinations(placed, 2):
            assert not (meet(lives[first], lives[second]) and meet(placed[first], placed[second]))
