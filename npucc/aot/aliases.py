"""Makes one input of a buffer that a graph takes several times, which torch could not write.

A buffer may be registered under two names. Or the model reaches it through an object that is no
module, as with a static cache of transformers, and then export takes it for a constant as well.
"""

import copy
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from npucc.torch_internals import exported_programs
from npucc.torch_internals.tensor_kinds import is_dense


def without_aliases(exported: ExportedProgram) -> ExportedProgram:
    """The first name that a buffer is registered under takes the uses of its others."""
    specs, tensors = exported.graph_signature.input_specs, exported.state_dict | exported.constants
    positions: dict[Hashable, list[int]] = defaultdict(list)
    for kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
        for position, spec in enumerate(specs):
            if spec.kind == kind:
                positions[identity(tensors[str(spec.target)])].append(position)
    aliases = {
        other: first
        for first, *others in positions.values()
        for other in others
        if specs[first].kind == InputKind.BUFFER
    }
    if not aliases:
        return exported
    graph, unused = copy.deepcopy(exported.graph), {}
    placeholders = graph.find_nodes(op="placeholder")
    for other, first in aliases.items():
        placeholders[other].replace_all_uses_with(placeholders[first])
        tensor = tensors[name := str(specs[other].target)]
        assert isinstance(tensor, torch.Tensor)
        unused[name] = torch.empty_like(tensor)
    return exported_programs.with_tensors(exported_programs.with_graph(exported, graph), unused)


def identity(x: Any) -> Hashable:
    """A .pt2 file keeps which tensors have the same memory, but not which are the same object."""
    if isinstance(x, torch.Tensor) and is_dense(x) and x.is_cpu and x.numel():
        return x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_neg()
    return id(x)
