"""The `reduce-precision` pass."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.stage import Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor
from npucc.passes.base import GraphPass
from npucc.passes.graph.reshaping import Replacements
from npucc.passes.lowering.array import recording
from npucc.passes.precision.convolutions import Convolutions
from npucc.passes.precision.halves import Halves
from npucc.passes.precision.matrices import Matrices
from npucc.passes.precision.products import Candidates
from npucc.passes.precision.rounding import Forms

HALVES = {"bf16": DType.BF16, "f16": DType.F16}
PRECISIONS = (*HALVES, "int8", "int4")


@dataclass(frozen=True)
class ReducePrecision(GraphPass):
    """Rounds the weights and the operands of products to bf16, f16, int8 or int4.

        %y = contract<8x4> over 64 {          %a = map<8x64xi8> { round(%x[d0, d1] / %s[d0]) }
          %x[d0, d2], %w[d1, d2] }       ->   %b = map<4x64xi8> { round(%w[d0, d1] / %t[d0]) }
                                              %y = contract<8x4> over 64 {
                                                %a[d0, d2] * %s[d0], %b[d1, d2] * %t[d1] }

    The products stay in float32, as in a model that came quantized: `factor-scales` makes them
    integer ones. It takes a graph straight from `torch-to-npu`.

    `weights` are the positions of the constant inputs. `kept` names modules to leave as they are.
    `statistics` holds pairs of positions: a weight, and the input that describes the channels that
    it multiplied in calibration. That has a row of means, and then one of ranges for a convolution
    or of standard deviations for a matrix.
    """

    target: Target
    precision: str = "int8"
    weights: tuple[int, ...] = ()
    kept: tuple[str, ...] = ()
    statistics: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision is one of {', '.join(PRECISIONS)}, not {self.precision}")

    def transform(self, graph: Graph) -> Graph:
        found = Candidates(graph, self.weights, self.kept, self.statistics)
        unnamed: set[Tensor] = set()
        if self.precision in HALVES:
            reduced = self._in_halves(graph, found)
        else:
            convolutions = Convolutions(graph, found, self._forms)
            reduced = self._in_integers(graph, found, convolutions)
            unnamed = convolutions.unpoisoned
        stages = [stage for stage in graph.stages if stage.result in found.sources]
        for stage in (stage for stage in graph.stages if stage.result not in found.sources):
            with recording(added := list[Stage]()):
                new = reduced(stage)
            stages += [*(replace(each, origins=stage.origins) for each in added), new]
        return _without_names(graph.with_stages(stages), unnamed)

    @property
    def _forms(self) -> Forms:
        """Whoever calibrates has asked for the fastest scales, and gets the fastest weights too."""
        return Forms.of(self.target, may_shorten=self.precision == "int8" and bool(self.statistics))

    def _in_halves(self, graph: Graph, found: Candidates) -> Callable[[Stage], Stage]:
        halves = Halves(graph, HALVES[self.precision], self.target)

        def reduced(stage: Stage) -> Stage:
            if stage in found.layers:
                return halves.product(found.layers[stage])
            if stage in found.lookups:
                return halves.lookup(stage, found.lookups[stage])
            return halves.of_activations(found.others[stage]) if stage in found.others else stage

        return reduced

    def _in_integers(
        self, graph: Graph, found: Candidates, convolutions: Convolutions
    ) -> Callable[[Stage], Stage]:
        halves = Halves(graph, DType.BF16, self.target)
        # Cores that only multiply are fed through memory, so that narrow operands always pay.
        is_fed = any(unit.takes_matrices for unit in self.target.units)
        # A target that cannot unpack them would store four-bit weights as floats.
        unpacks = is_fed or any(each.unpacks for each in self.target.units)
        matrices = Matrices(
            found, self._forms, nibbles=self.precision == "int4" and unpacks, target=self.target
        )

        def reduced(stage: Stage) -> Stage:
            if layer := found.layers.get(stage):
                return (convolutions if layer.is_convolution else matrices).product(layer)
            if stage in found.lookups:
                return matrices.lookup(stage, found.lookups[stage])
            if is_fed and stage in found.others:
                return halves.of_activations(found.others[stage])
            return convolutions.other(stage)

        return reduced


def _without_names(graph: Graph, tensors: Collection[Tensor]) -> Graph:
    """They no longer show eager's NaNs, so `check` must not take them for eager's values."""
    if not tensors:
        return graph
    replacements, stages = Replacements(), []
    for stage in map(replacements.update, graph.stages):
        if stage.result in tensors:
            replacements.rename(stage.result, result := replace(stage.result, name=None))
            stage = replace(stage, result=result)
        stages.append(stage)
    return replacements.finish(graph, stages)
