"""Quantizers store a zero point for each channel, even where all of them are zero."""

from collections.abc import Mapping

import torch

from npucc.dialects import scalar
from npucc.dialects.graph import Graph
from npucc.dialects.scalar import Scalar
from npucc.dialects.tensor import Tensor

_BYTES = torch.uint8, torch.int8
_ZERO_POINTS = *_BYTES, torch.int16, torch.int32, torch.int64


def uniform_zero_points(weights: Mapping[int, torch.Tensor]) -> dict[int, int]:
    """In a model with weights of bytes, a number for each integer weight that holds only that."""
    if not any(weight.dtype in _BYTES for weight in weights.values()):
        return {}
    integers = {at: x for at, x in weights.items() if x.dtype in _ZERO_POINTS and x.numel()}
    ends = {at: weight.aminmax() for at, weight in integers.items()}
    return {at: int(low) for at, (low, high) in ends.items() if low == high}


def with_numbers(graph: Graph, uniform: Mapping[Tensor, int]) -> Graph:
    """With numbers in place of the reads of these tensors."""
    if not uniform:
        return graph
    numbers = {tensor: scalar.const(number, tensor.dtype) for tensor, number in uniform.items()}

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
