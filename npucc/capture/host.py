"""The Python function that calls a graph's compiled regions and runs what is left in eager."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.printers import PythonPrinter

from npucc.capture import nodes
from npucc.capture.importer import float_dtype, import_graph
from npucc.capture.partition import Partition, Region
from npucc.capture.support import describe, report_fallback
from npucc.compiler import compile_captured
from npucc.dialects.targets import Target

_MODULES = [{"math": math, "torch": torch}]  # what the printed expressions of sizes refer to


def compile_graph(module: GraphModule, target: Target, fallback: bool) -> Callable[..., Any]:
    """Compile a functional aten graph to a function with the same arguments and results."""
    if any(x.device.type == "npu" for node in module.graph.nodes for x in nodes.tensors(node)):
        from npucc.npu.graphs import compile_on_host  # importing it registers the device

        return compile_on_host(module, lambda hosted: compile_graph(hosted, target, fallback))
    partition = Partition(module.graph, target)
    if partition.fallbacks:
        report_fallback(describe(partition.fallbacks), fallback)
    host = _Host(module, partition, target)
    for step in partition.steps:
        if isinstance(step, Region):
            host.call_region(step)
        else:
            host.run(step)
    return GraphModule(host.attributes, host.graph).forward


class _Host:
    """Builds the FX graph that runs on the host."""

    def __init__(self, module: GraphModule, partition: Partition, target: Target) -> None:
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self._module = module
        self._views = partition.bases
        self._target = target
        self._copies: dict[Node, Node] = {}
        self._symbols: dict[sympy.Basic, Node] = {}

    def run(self, node: Node) -> None:
        if node.op == "get_attr":
            name = str(node.target)
            self.attributes[name] = operator.attrgetter(name)(self._module)
        copy = self._copies[node] = self.graph.node_copy(node, self._fetch)
        self._bind_symbols(nodes.value(node), copy)

    def call_region(self, region: Region) -> None:
        graph, operands = self._extract(region)
        captured = import_graph(graph)
        arguments = [self._operand(node, graph) for node in operands]
        arguments += [self._number(symbol) for symbol in captured.free_symbols]
        results = self._call(compile_captured(captured, self._target), *arguments)
        for position, node in enumerate(region.results):
            self._copies[node] = self.graph.call_function(operator.getitem, (results, position))
            offset = nodes.value(node).storage_offset()
            if any(map(nodes.is_view, node.users)) and not statically_known_true(offset == 0):
                moved = (self._copies[node], self._number(offset))
                self._copies[node] = self.graph.call_function(_at_offset, moved)

    def _extract(self, region: Region) -> tuple[Graph, list[Node]]:
        """The region as a graph of its own, and the nodes that feed its tensor placeholders."""
        graph, operands = Graph(), []
        copies: dict[Node, Node] = {}
        first = graph._root

        def fetch(node: Node) -> Node:
            nonlocal first
            for missing in self._views_down_to(node, copies):
                copies[missing] = graph.node_copy(missing, fetch)
            if node not in copies:
                with graph.inserting_after(first):
                    first = copies[node] = graph.placeholder(node.name)
                first.meta["val"] = nodes.value(node)
                if nodes.is_operand(node):
                    operands.append(node)
            return copies[node]

        for node in region.members:
            copies[node] = graph.node_copy(node, fetch)
        graph.output(tuple(copies[node] for node in region.results))
        return graph, operands

    def _views_down_to(self, node: Node, known: dict[Node, Node]) -> list[Node]:
        chain = []
        while node in self._views and node not in known:
            chain.append(node)
            node = nodes.parent(node)
        return chain[::-1]

    def _operand(self, node: Node, region: Graph) -> Node:
        if nodes.is_tensor(node):
            return self._copies[node]
        number = (self._fetch(node),)
        options: dict[str, Any] = {"dtype": float_dtype(region), "device": "cpu"}
        return self.graph.call_function(torch.scalar_tensor, number, options)

    def _fetch(self, node: Node) -> Any:
        """The host's value for a node, making the views and numbers that it does not have yet."""
        if nodes.is_derived_number(node):
            return self._number(nodes.value(node))
        for view in self._views_down_to(node, self._copies):
            self._copies[view] = self.graph.node_copy(view, self._fetch)
        return self._copies[node]

    def _bind_symbols(self, value: Any, holder: Node) -> None:
        def bind(number: Any, read: Callable[[], Node]) -> None:
            if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
                for symbol in (number.node.expr, number.node._expr):
                    if symbol.is_Symbol and symbol not in self._symbols:
                        self._symbols[symbol] = read()

        bind(value, lambda: holder)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            for method, numbers in (("size", value.shape), ("stride", value.stride())):
                for dim, number in enumerate(numbers):
                    bind(number, functools.partial(self.graph.call_method, method, (holder, dim)))
            bind(
                value.storage_offset(), lambda: self.graph.call_method("storage_offset", (holder,))
            )

    def _number(self, number: Any) -> Any:
        if isinstance(number, int | float):
            return number
        expression = number if isinstance(number, sympy.Basic) else number.node.expr
        if expression in self._symbols:
            return self._symbols[expression]
        symbols = sorted(expression.free_symbols, key=str)
        function = sympy.lambdify(symbols, expression, _MODULES, printer=PythonPrinter())
        self._symbols[expression] = self._call(function, *(self._symbols[s] for s in symbols))
        return self._symbols[expression]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Node:
        name = f"npucc_function_{len(self.attributes)}"
        self.attributes[name] = function
        return self.graph.call_function(operator.call, (self.graph.get_attr(name), *arguments))


def _at_offset(tensor: torch.Tensor, offset: int) -> torch.Tensor:
    """A copy that starts `offset` elements into its storage.

    A write to part of an input is traced as a tensor with that input's offset, and views that are
    returned of it take theirs from it.
    """
    storage = tensor.new_empty(offset + tensor.untyped_storage().nbytes() // tensor.itemsize)
    return storage.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)
