"""The constants that all the plans of one program share."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np

from npucc.dialects.graph import Graph
from npucc.dialects.tensor import Tensor
from npucc.runtime.memory import aligned_copy

Data = Mapping[Tensor, np.ndarray]
"""The bytes of each tensor."""

_SAMPLED_BYTES = 4096


class Weights:
    """Computes each constant once, and gives equal constants as the very same array."""

    def __init__(self) -> None:
        self._recipes: dict[Hashable, int] = {}
        self._made: dict[int, np.ndarray] = {}
        self._by_sample: dict[Hashable, list[np.ndarray]] = defaultdict(list)
        self._sources: list[np.ndarray] = []  # kept, so that no other data gets their addresses

    def copy_of(self, data: np.ndarray) -> np.ndarray:
        """The program's own copy of a model's weight."""
        if (recipe := self._source(data)) not in self._made:
            self._made[recipe] = self._shared(data, aligned_copy)
        return self._made[recipe]

    def folded(self, graph: Graph, data: Data, evaluate: Callable[[Graph, Data], Data]) -> Data:
        """The outputs of a graph whose inputs are `data`. `evaluate` runs it for the new ones."""
        recipes = {tensor: self._source(data[tensor]) for tensor in graph.inputs}
        for stage in graph.stages:
            step = Graph(stage.operands, (stage,), (stage.result,)).fingerprint
            recipes[stage.result] = self._numbered((step, *map(recipes.get, stage.operands)))
        new = {recipes[each]: each for each in graph.outputs if recipes[each] not in self._made}
        if new:
            rest = replace(graph, outputs=tuple(new.values())).with_stages(graph.stages)
            for tensor, result in evaluate(rest, data).items():
                self._made[recipes[tensor]] = self._shared(result, np.asarray)
        return {tensor: self._made[recipes[tensor]] for tensor in graph.outputs}

    def _source(self, data: np.ndarray) -> int:
        self._sources.append(data)
        return self._numbered((data.ctypes.data, data.nbytes))

    def _numbered(self, recipe: Hashable) -> int:
        return self._recipes.setdefault(recipe, len(self._recipes))

    def _shared(self, data: np.ndarray, keep: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        sample = data[:: data.nbytes // _SAMPLED_BYTES | 1].tobytes()
        alike = self._by_sample[data.nbytes, zlib.crc32(sample)]
        equal = next((each for each in alike if np.array_equal(each, data)), None)
        if equal is None:
            alike.append(equal := keep(data))
        return equal
