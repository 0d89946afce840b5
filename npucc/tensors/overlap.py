"""The memory that tensors cover, and whether a call's written inputs share any with the others."""

import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch

from npucc.runtime.overlap import Elements, may_share
from npucc.torch_internals.native_tensors import builtins
from npucc.torch_internals.tensor_kinds import inner_tensors, is_dense

_START = operator.itemgetter(0)


def writes_overlap(inputs: Sequence[Any], written: Container[int]) -> bool:
    """Whether a written input has a byte in common with another input."""
    return not builtins().apart(written, *inputs) and any(overlapping(inputs, written))


def overlapping(inputs: Sequence[Any], written: Container[int]) -> Iterator[tuple[int, int]]:
    """The positions of each pair that has a byte in common, and of which one is written."""
    for positions, first, second in _meeting(inputs, written):
        if may_share(_elements(first), _elements(second), second.data_ptr() - first.data_ptr()):
            yield positions


def writes_interleave(inputs: Sequence[Any], written: Container[int]) -> bool:
    """Whether the address range of a written input meets that of another, if only in its gaps."""
    return bool(_meeting(inputs, written))


def _meeting(
    inputs: Sequence[Any], written: Container[int]
) -> list[tuple[tuple[int, int], torch.Tensor, torch.Tensor]]:
    """The pairs whose address ranges meet, and of which at least one is written."""
    ranges = [
        (part.data_ptr(), span(part), position, part)
        for position, x in enumerate(inputs)
        for part in _dense_parts(x)
    ]
    ranges.sort(key=_START)
    pairs, furthest = [], 0
    reaching: list[tuple[int, int, torch.Tensor]] = []
    for start, nbytes, position, part in ranges:
        if not (start and nbytes):  # it is empty, or on the meta device
            continue
        if start >= furthest:
            reaching.clear()
        for end, other_position, other in reaching:
            if start < end and (position in written or other_position in written):
                pairs.append(((other_position, position), other, part))
        reaching.append((start + nbytes, position, part))
        furthest = max(furthest, start + nbytes)
    return pairs


def _elements(x: torch.Tensor) -> Elements:
    return Elements(x.shape, x.stride(), x.itemsize)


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
