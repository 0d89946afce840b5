"""Refuses `self.h = new` where another name has the buffer's old tensor, and so must keep it.

Export spells the assignment as a write in place, which all of the tensor's names would see.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from npucc.aot import exporting
from npucc.aot.inner_assignments import assignments_of
from npucc.capture import nodes
from npucc.runtime.errors import UnsupportedError
from npucc.tensors.overlap import overlapping
from npucc.torch_internals.operators import writes_an_operand
from npucc.torch_internals.tensor_kinds import is_dense


class _Name(NamedTuple):
    method: str
    path: str
    owner: str | None
    """The class of the module that has it, if that module runs."""
    tensor: torch.Tensor
    is_assigned: bool


def refuse_shared_assignments(methods: Mapping[str, ExportedProgram]) -> None:
    """The programs are as exported: functional ones no longer tell assignments from writes."""
    if not any(map(_assigned, methods.values())):
        return
    names = [name for method, each in methods.items() for name in _names(method, each)]
    assigned = {number for number, name in enumerate(names) if name.is_assigned}
    for pair in overlapping([name.tensor for name in names], assigned):
        other, target = sorted((names[number] for number in pair), key=lambda x: x.is_assigned)
        if not _may_be_one_attribute(target, other):
            where = "" if other.method == target.method else f" of the method {other.method}"
            raise UnsupportedError(
                f"the model assigns to the buffer {target.path}, which starts with the memory of "
                f"{other.path}{where}. Give each its own tensor with clone(), "
                "or write in place with copy_() if both are to change"
            )


def _may_be_one_attribute(first: _Name, second: _Name) -> bool:
    attributes = {each.path.rpartition(".")[2] for each in (first, second)}
    owners = {first.owner, second.owner} - {None}
    return first.method != second.method and len(attributes) == 1 and len(owners) < 2


def _names(method: str, exported: ExportedProgram) -> Iterator[_Name]:
    graph, assigned = exported.graph, _assigned(exported)
    stacks = (node.meta.get("nn_module_stack") or {} for node in graph.nodes)
    classes = {path: str(kind) for stack in stacks for path, kind in stack.values()}
    for node, spec in zip(graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs):
        if spec.target and nodes.is_tensor(node):
            tensor, owner = exporting.weight(exported, spec), spec.target.rpartition(".")[0]
            if is_dense(tensor) and tensor.is_cpu:
                yield _Name(method, spec.target, classes.get(owner), tensor, node in assigned)


def _assigned(exported: ExportedProgram) -> set[Node]:
    """`+=` assigns the same tensor."""
    copies = assignments_of(exported)
    return {nodes.parent(x) for x in copies if _before_writes(x.args[1]) is not x.args[0]}


def _before_writes(node: Any) -> Node:
    while nodes.is_op(node) and writes_an_operand(node.target):
        node = node.kwargs.get("out", node.args[0])
    return node
