"""Finds the tables that one method looks up and another multiplies, as an encoder and a decoder."""

from collections.abc import Collection, Iterator

import torch
from torch.export import ExportedProgram

from npucc.aot import exporting
from npucc.capture import nodes

aten = torch.ops.aten


def tables_in_part(methods: Collection[ExportedProgram]) -> set[int]:
    """The addresses of the weights that have both uses, but not both in every method."""
    uses = [{*_uses(each)} for each in methods]
    found = set().union(*uses)
    tables = {at for at, is_lookup in found if (at, not is_lookup) in found}
    return {at for own in uses for at, x in own if at in tables and (at, not x) not in own}


def _uses(exported: ExportedProgram) -> Iterator[tuple[int, bool]]:
    """A weight's address, and whether it is looked up or else multiplied by its transpose."""
    inputs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs)
    for node, spec in inputs:
        if spec.target and nodes.is_tensor(node) and nodes.value(node).ndim == 2:
            for user in node.users:
                is_lookup = user.target is aten.embedding.default and user.args[0] is node
                if is_lookup or user.target in (aten.t.default, aten.permute.default):
                    yield exporting.weight(exported, spec).data_ptr(), is_lookup
