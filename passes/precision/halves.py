"""Rounds weights, and the operands of products, to 16-bit floats."""

from __future__ import annotations

from dataclasses import replace

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Access, Tensor
from npucc.passes.lowering.array import Array, emit
from npucc.passes.precision.products import Layer, Operand

_FEWEST_USES = 32  # of each element of an activation, to repay rounding both operands


class Halves:
    """Activations are rounded only for a target that multiplies `dtype` faster than float32."""

    def __init__(self, graph: Graph, dtype: DType, target: Target) -> None:
        self._graph, self._dtype = graph, dtype
        narrow, wide = (target.unit([each, each], DType.F32) for each in (dtype, DType.F32))
        self._is_faster = narrow is not None and (
            wide is None or narrow.cycles_per_product < wide.cycles_per_product
        )
        self._copies: dict[Tensor, Tensor] = {}

    def product(self, layer: Layer) -> Stage:
        activation, weight = layer.activation.access, self._rounded(layer.weight.access)
        if self._is_faster and weight.tensor.dtype is self._dtype:
            activation = self._rounded(activation)
        return layer.multiplying(scalar.load(activation), scalar.load(weight))

    def of_activations(self, operands: tuple[Operand, Operand]) -> Stage:
        stage = operands[0].stage
        pays = all(x.uses >= _FEWEST_USES and not self._is_cache(x.tensor) for x in operands)
        return stage.map_accesses(self._rounded) if self._is_faster and pays else stage

    def lookup(self, stage: Stage, access: Access) -> Stage:
        return stage.map_accesses(lambda each: self._rounded(each) if each == access else each)

    def _rounded(self, access: Access) -> Access:
        tensor = access.tensor
        if tensor.dtype is DType.F32 and tensor not in self._copies:
            value = Array.reading(tensor).value
            copy = emit(Kind.MAP, tensor.shape, self._dtype, value, name=tensor.name)
            self._copies[tensor] = copy.value.detail.tensor
        return replace(access, tensor=self._copies.get(tensor, tensor))

    def _is_cache(self, tensor: Tensor) -> bool:
        """Whether it outlives the call: a mask may hide most of it, and rounding would read all."""
        source = self._graph.producers.get(tensor)
        if source is None or source.kind is Kind.SCATTER or tensor in self._graph.outputs:
            return source is not None
        copied = scalar.plain_read(source.term) if source.kind is Kind.MAP else None
        return copied is not None and self._is_cache(copied.tensor)
