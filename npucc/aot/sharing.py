"""Finds a program's state: the memory that any of its methods writes, whatever they call it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from npucc.aot import exporting
from npucc.aot.misuse import SHARED_AND_WRITTEN
from npucc.capture import nodes
from npucc.runtime.artifact import StatePlace
from npucc.runtime.errors import UnsupportedError
from npucc.runtime.signature import GENERATOR
from npucc.runtime.zeros import Contents, Zeros, zeros
from npucc.tensors import Tensors
from npucc.tensors.overlap import overlapping, span


class _Use(NamedTuple):
    """One of a method's own tensors."""

    method: str
    name: str
    node: Node
    tensor: torch.Tensor
    is_written: bool


class SharedState:
    """`places` has each method's buffers by their names, as places in the `storages`.

    A buffer that a method only reads is among them if it overlaps one that another writes.
    """

    def __init__(self, methods: Mapping[str, ExportedProgram]) -> None:
        shared = {GENERATOR: torch.zeros(2, dtype=torch.int64)}  # each method has its own so far
        uses = [use for name, each in methods.items() for use in _uses(name, each, shared)]
        written = {number for number, use in enumerate(uses) if use.is_written}
        state = set(written)
        for pair in overlapping([use.tensor for use in uses], written):
            first, second = (uses[number] for number in pair)
            if first.method == second.method:
                raise UnsupportedError(f"{SHARED_AND_WRITTEN} ({first.name} and {second.name})")
            state.update(pair)
        self._groups = [[uses[number] for number in group] for group in _by_storage(uses, state)]
        self.places: dict[str, dict[str, StatePlace]] = {method: {} for method in methods}
        for storage, group in enumerate(self._groups):
            start = _start(group)
            for method, name, node, tensor, _ in group:
                self.places[method][name] = StatePlace(storage, tensor.data_ptr() - start)
                node.meta[nodes.STRIDES] = tensor.stride()  # kernels find it as it lies

    def storages(self) -> tuple[Contents, ...]:
        """Their present contents, with zeros in the gaps between elements."""
        return tuple(map(_contents, self._groups))


def _uses(
    method: str, exported: ExportedProgram, shared: Mapping[str, torch.Tensor]
) -> Iterator[_Use]:
    """`shared` has the tensors that go by their names."""
    specs = exported.graph_signature
    results = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
    written = {spec.target for spec in specs.output_specs if spec.kind not in results}
    for node, spec in zip(exported.graph.find_nodes(op="placeholder"), specs.input_specs):
        if spec.target and nodes.is_tensor(node) and (node.users or spec.target in written):
            tensor = shared.get(spec.target, exporting.weight(exported, spec))
            if is_written := spec.target in written:
                Tensors().dtype_of(spec.target, tensor)  # it must have memory of its own
            yield _Use(method, spec.target, node, tensor, is_written)


def _start(group: Sequence[_Use]) -> int:
    """An address from which every view of a storage is aligned."""
    start = min(use.tensor.data_ptr() for use in group)
    widest = max((use.tensor for use in group), key=lambda tensor: tensor.itemsize)
    return start - (start - widest.data_ptr()) % widest.itemsize


def _contents(group: Sequence[_Use]) -> Contents:
    start, is_zero = _start(group), True
    data = zeros(max(use.tensor.data_ptr() + span(use.tensor) for use in group) - start)
    for tensor in (use.tensor for use in group):
        if (bits := Tensors().as_numpy(tensor).view(f"u{tensor.itemsize}")).any():
            strides, is_zero = [step * tensor.itemsize for step in tensor.stride()], False
            np.ndarray(bits.shape, bits.dtype, data, tensor.data_ptr() - start, strides)[...] = bits
    return Zeros(data.nbytes) if is_zero else data


def _by_storage(uses: Sequence[_Use], state: set[int]) -> list[list[int]]:
    """Groups whose address ranges meet, in an order that does not depend on the addresses."""
    groups: list[list[int]] = [[number] for number in state if not uses[number].tensor.numel()]
    end = 0
    for number in sorted(state, key=lambda number: uses[number].tensor.data_ptr()):
        if nbytes := span(tensor := uses[number].tensor):
            if tensor.data_ptr() >= end:
                groups.append([])
            groups[-1].append(number)
            end = max(end, tensor.data_ptr() + nbytes)
    return sorted(groups, key=min)
