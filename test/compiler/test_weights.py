"""The plans of one program compute and hold each constant once."""

import numpy as np

from npucc.compiler.weights import Weights
from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import ONE, Index, axes_of
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor


def test_equal_weights_are_one_array_and_the_models_are_not_kept():
    store, weight = Weights(), np.arange(40_000).astype(np.uint8)
    nearly = weight.copy()
    nearly[1] = 7  # which no sample of it sees
    own = store.copy_of(weight)
    assert not np.shares_memory(own, weight)
    assert store.copy_of(weight.copy()) is own
    np.testing.assert_array_equal(store.copy_of(nearly), nearly)


def test_a_constant_is_computed_once_for_all_graphs():
    store, weight, runs = Weights(), np.ones(4, np.float32).view(np.uint8), []

    def scaled(factor):
        source, result = (Tensor((Index.of(4),), DType.F32, (ONE,)) for _ in range(2))
        stage = Stage(Kind.MAP, result, (scalar.read(source, axes_of(source.shape)) * factor,))

        def evaluate(graph, data):
            runs.append(factor)
            return {result: (data[source].view(np.float32) * factor).view(np.uint8)}

        return store.folded(Graph((source,), (stage,), (result,)), {source: weight}, evaluate)[
            result
        ]

    assert scaled(2) is scaled(2) is not scaled(3)
    assert runs == [2, 3]
