"""Makes one input of a buffer that a graph takes several times, which torch could not write.

A buffer may be registered under two names. Or the model reaches it through an object that is no
module, as with a static cache of transformers, and then export takes it for a constant as well.
"""

import copy
from collections import defaultdict

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from npucc.torch_internals import exported_programs


def without_aliases(exported: ExportedProgram) -> ExportedProgram:
    """The first name that a buffer is registered under takes the uses of its others."""
    specs, tensors = exported.graph_signature.input_specs, exported.state_dict | exported.constants
    positions: dict[int, list[int]] = defaultdict(list)
    for kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
        for position, spec in enumerate(specs):
            if spec.kind == kind:
                positions[id(tensors[str(spec.target)])].append(position)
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
