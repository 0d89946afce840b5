"""Ties a plan's buffers to the values that eager computes, for `npucc.check`."""

from collections import defaultdict
from dataclasses import replace

from torch.export import ExportedProgram
from torch.fx import Graph, Node

from npucc.capture import control, nodes
from npucc.runtime.plan import Plan, SourceOp


def origin(node: Node) -> SourceOp:
    node = nodes.parent(node) if nodes.is_getitem(node) else node
    op = str(node.target).removesuffix(".default")
    return SourceOp.at(op, nodes.module_path(node), *(nodes.source_line(node) or ("", 0)))


def modules(exported: ExportedProgram) -> set[str]:
    """The names of the modules that made its ops, in branches and loops too."""
    graphs = (part.graph for part in control.modules_of(exported.graph_module))
    return {nodes.module_path(node) for graph in graphs for node in graph.nodes} - {""}


def value_keys(graph: Graph) -> dict[Node, str]:
    """A key for each computed tensor that is the same in every export of the model.

    Nodes' names are not: they count the arithmetic on dynamic sizes too.
    """
    groups: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_function" and nodes.is_tensor(node):
            where = origin(node)
            result = f"[{node.args[1]}]" if nodes.is_getitem(node) else ""
            groups[where.module, where.op + result].append(node)
    return {
        node: f"{module}/{op}/{position + 1} of {len(group)}"
        for (module, op), group in groups.items()
        for position, node in enumerate(group)
    }


def with_value_keys(plan: Plan, graph: Graph) -> Plan:
    """`plan`'s buffers have the names of the nodes whose values they hold."""
    keys = {node.name: key for node, key in value_keys(graph).items()}
    buffers = tuple(replace(each, value=keys.get(each.name, "")) for each in plan.buffers)
    return replace(plan, buffers=buffers)
