"""The ways in which a custom op can share memory that a functional graph keeps apart."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from npucc.dynamo import examples
from npucc.torch_internals import operators
from npucc.torch_internals.pytree import tree_leaves
from npucc.torch_internals.tensor_kinds import storage_of, was_written


class _UndeclaredAlias(Exception):
    """A custom op returned the memory of an operand. No input has been written yet."""


def writes_what_it_reads(graph: Graph) -> bool:
    """Whether one in Dynamo's graph writes, and has operands that are views of each other.

    Tracing would have it write to a copy, and read the original.
    """
    for node in graph.nodes:
        if any(map(operators.writes_an_operand, _custom_ops(node))):
            storages = _storages(examples.tensors((node.args, node.kwargs)))
            if len(set(storages)) < len(storages):
                return True
    return False


def has_a_write(graph: Graph) -> bool:
    """Tracing finds the views that such an op writes as if each input began its storage."""
    return any(operators.writes_an_operand(op) for node in graph.nodes for op in _custom_ops(node))


def may_hide_a_write(graph: Graph) -> bool:
    """Whether Dynamo's graph has both a custom op and a write that might pass through it."""
    calls = list(filter(_custom_ops, graph.nodes))
    return any(map(was_written, examples.tensors([[n, *n.all_input_nodes] for n in calls])))


def check_results(graph: Graph) -> None:
    """Follow each custom op in an aten graph by `require_fresh`."""
    for node in list(graph.nodes):
        if operators.is_custom(node.target) and not node.target.is_view:
            with graph.inserting_after(node):
                graph.call_function(require_fresh, (node, node.all_input_nodes))


def require_fresh(results: Any, operands: list[Any]) -> None:
    if not set(_storages(results)).isdisjoint(_storages(operands)):
        raise _UndeclaredAlias


def until_an_alias_shows(
    compiled: Callable[..., Any], op_by_op: Callable[..., Any]
) -> Callable[..., Any]:
    chosen = compiled

    def run(*inputs: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*inputs)
        except _UndeclaredAlias:
            chosen = op_by_op
        return op_by_op(*inputs)

    return run


def _custom_ops(node: Node) -> list[operators.OpOverload]:
    return list(filter(operators.is_custom, operators.overloads(node.target)))


def _storages(values: Any) -> list[int]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return list(filter(None, map(storage_of, tensors)))
