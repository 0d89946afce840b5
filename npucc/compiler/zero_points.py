"""Quantizers store a zero point for each channel, even where all of them are zero."""

from collections.abc import Mapping

import torch

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.scalar import Scalar
from npucc.dialects.tensor import Tensor

_ZERO_POINTS = DType.U8, DType.I8, DType.I16, DType.I32, DType.I64


def with_uniform_zero_points(graph: Graph, weights: Mapping[Tensor, torch.Tensor]) -> Graph:
    """In a model with weights of bytes, a number for each integer weight that holds only that."""
    if not any(tensor.dtype in (DType.I8, DType.U8) for tensor in weights):
        return graph
    integers = {t: data for t, data in weights.items() if t.dtype in _ZERO_POINTS and data.numel()}
    ends = {tensor: data.aminmax() for tensor, data in integers.items()}
    numbers = {t: scalar.const(int(low), t.dtype) for t, (low, high) in ends.items() if low == high}

    def known(node: Scalar) -> Scalar:
        return (
            numbers.get(node.detail.tensor, node) if node.op == "read" and not node.args else node
        )

    return graph.with_stages(
        stage
        if numbers.keys().isdisjoint(stage.operands)
        else stage.map_values(lambda value: scalar.rewrite(value, known))
        for stage in graph.stages
    )
