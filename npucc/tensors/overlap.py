"""The memory that tensors cover, and whether a call's written inputs share any with the others."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch

from npucc.torch_internals.tensor_kinds import inner_tensors, is_dense


def writes_overlap(inputs: Sequence[Any], written: Container[int]) -> bool:
    """Compares address ranges, so tensors that only interleave count as overlapping too."""
    ranges = sorted(
        (part.data_ptr(), span(part), position in written)
        for position, x in enumerate(inputs)
        for part in _dense_parts(x)
    )
    end_of_any = end_of_written = 0
    for start, nbytes, is_written in ranges:
        if not (start and nbytes):  # it is empty, or on the meta device
            continue
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any = max(end_of_any, start + nbytes)
        if is_written:
            end_of_written = max(end_of_written, start + nbytes)
    return False


def may_repeat(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may share an address."""
    reach = 1
    for step, extent in sorted(zip(strides, shape)):
        if extent > 1 and step < reach:
            return True
        reach += step * max(extent - 1, 0)
    return False


def span(x: torch.Tensor) -> int:
    """The bytes from the start of the tensor's first element to the end of its last."""
    if x.is_contiguous():  # as every empty tensor is
        return x.nbytes
    return x.itemsize * (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride())))


def _dense_parts(x: Any) -> Iterator[torch.Tensor]:
    if not isinstance(x, torch.Tensor):
        return
    if is_dense(x):
        yield x
        return
    for inner in inner_tensors(x):
        yield from _dense_parts(inner)
