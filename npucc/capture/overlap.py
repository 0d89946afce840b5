"""Whether a call's written inputs share memory with its other inputs."""

from collections.abc import Container, Sequence
from typing import Any

import torch


def writes_overlap(inputs: Sequence[Any], written: Container[int]) -> bool:
    """Compares address ranges, so tensors that only interleave count as overlapping too."""
    ranges = sorted(
        (x.data_ptr(), _span(x), position in written)
        for position, x in enumerate(inputs)
        if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided and x.numel()
    )
    end_of_any = end_of_written = 0
    for start, span, is_written in ranges:
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any = max(end_of_any, start + span)
        if is_written:
            end_of_written = max(end_of_written, start + span)
    return False


def _span(x: torch.Tensor) -> int:
    if x.is_contiguous():
        return x.nbytes
    return x.itemsize * (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride())))
