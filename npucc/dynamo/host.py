"""The Python function that calls a graph's compiled regions and runs what is left in eager."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from npucc import progress
from npucc.capture import nodes
from npucc.capture.literals import without_literals
from npucc.capture.support import describe, report_fallback
from npucc.compiler.cache.pickles import made_by
from npucc.compiler.garbage import collecting_rarely
from npucc.dialects.targets import Target
from npucc.dynamo.draws import draw_ahead
from npucc.dynamo.fallback import report_failure
from npucc.dynamo.partition import Partition, Region, is_rebinding, is_write
from npucc.dynamo.regions import compile_region
from npucc.dynamo.writes import are_the_only_ways_in, move_writes_last, write_back
from npucc.runtime.errors import UnsupportedError
from npucc.torch_internals.repeated_draws import record_values
from npucc.torch_internals.size_expressions import expression_of
from npucc.torch_internals.symbols import PythonPrinter, spellings, statically_known_true

_MODULES = [{"math": math, "torch": torch}]  # what the printed expressions of sizes refer to

DEVICES: dict[str, Callable[..., Callable[..., Any]]] = {}
"""For each device whose memory is the host's: how it compiles a graph, given how the host does."""


@progress.working("compiling")
@collecting_rarely()
def compile_with_host(
    module: GraphModule, target: Target, fallback: bool, in_place: bool = False
) -> Callable[..., Any]:
    """Compile a functional aten graph to a function with the same arguments and results.

    With `in_place`, the caller vouches that the inputs that are written overlap no other.
    """
    try:
        module = without_literals(module)
        record_values(module.graph)
        draw_ahead(module.graph)
        devices = {x.device.type for node in module.graph.nodes for x in nodes.tensors(node)}
        for device in devices & DEVICES.keys():
            if any(map(is_rebinding, module.graph.nodes)):
                raise UnsupportedError(f"npucc cannot give an input on {device} another storage")
            return DEVICES[device](
                module, lambda hosted: compile_with_host(hosted, target, fallback, in_place)
            )
        writes = move_writes_last(module.graph, target) if in_place else set()
        partition = Partition(module.graph, target)
        if partition.fallbacks and not fallback:
            report_fallback(describe(partition.fallbacks), allowed=False)
        function = _Host(module, partition, target, writes).function()
    except Exception as error:
        report_failure(error, fallback)
        module.recompile()
        return module.forward
    if partition.fallbacks:
        report_fallback(describe(partition.fallbacks), allowed=True)
    elif isinstance(host := getattr(function, "__self__", None), GraphModule):
        made_by(function, getattr, host, "forward")  # one that warns is traced again, and warns
    return function


class _Host:
    """Builds the FX graph that runs on the host."""

    def __init__(
        self, module: GraphModule, partition: Partition, target: Target, writes: set[Node]
    ) -> None:
        self._graph = Graph()
        self._attributes: dict[str, Any] = {}
        self._module = module
        self._steps, self._views = partition.steps, partition.bases
        self._target, self._writes = target, writes
        self._copies: dict[Node, Node] = {}
        self._symbols: dict[sympy.Basic, Node] = {}

    def function(self) -> Callable[..., Any]:
        for step in self._steps:
            if not isinstance(step, Region):
                self._run(step)
            elif step.results:
                self._call_region(step)
        return self._only_call() or GraphModule(self._attributes, self._graph).forward

    def _only_call(self) -> Callable[..., Any] | None:
        """The region's own function, if the host would just pass arguments and results along."""
        inputs = self._graph.find_nodes(op="placeholder")
        steps = [node for node in self._graph.nodes if node.op != "placeholder"]
        if len(steps) < 4 or steps[1].target is not operator.call:
            return None
        function, call, *results, output = steps
        is_direct = (
            list(call.args) == [function, *inputs]
            and all(map(nodes.is_getitem, results))
            and list(output.args[0]) == results
        )
        return self._attributes[function.target] if is_direct else None

    def _run(self, node: Node) -> None:
        if is_rebinding(node):  # views keep the old storage
            for view in [view for view, base in self._views.items() if base is node.args[0]]:
                self._fetch(view)
        if node.op == "get_attr":
            name = str(node.target)
            self._attributes[name] = operator.attrgetter(name)(self._module)
        copy = self._copies[node] = self._graph.node_copy(node, self._fetch)
        if self._writes and is_write(node):
            copy.target, copy.args, copy.kwargs = write_back, copy.args[:2], {}
        else:
            self._bind_symbols(nodes.value(node), copy)

    def _call_region(self, region: Region) -> None:
        from npucc.capture.importer import import_graph  # 0.5 s, which a cache hit is spared

        graph, operands = self._extract(region)
        written = [nodes.parent(node) for node in region.results if node in self._writes]
        inputs = dict(zip(operands, filter(nodes.is_operand, graph.find_nodes(op="placeholder"))))
        in_place = self._writes if are_the_only_ways_in(written, operands) else set()
        olds = (inputs[nodes.parent(x)] if x in in_place else None for x in region.results)
        returned: Any = graph.output_node().args[0]
        captured = import_graph(graph, self._target, list(zip(returned, olds)))
        arguments = [self._operand(node, captured.float_dtype) for node in operands]
        arguments += [self._number(symbol) for symbol in captured.free_symbols]
        results = self._call(compile_region(captured, self._target), *arguments)
        for position, node in enumerate(region.results):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, position))
            if nodes.is_number(node):
                self._copies[node] = self._graph.call_method("item", (self._copies[node],))
                self._bind_symbols(nodes.value(node), self._copies[node])
                continue
            offset = nodes.value(node).storage_offset()
            if any(map(nodes.is_view, node.users)) and not statically_known_true(offset == 0):
                moved = (self._copies[node], self._number(offset))
                self._copies[node] = self._graph.call_function(_at_offset, moved)

    def _extract(self, region: Region) -> tuple[Graph, list[Node]]:
        """The region as a graph of its own, and the nodes that feed its tensor placeholders."""
        graph, operands = Graph(), []
        copies: dict[Node, Node] = {}
        last_input: Node | None = None

        def fetch(node: Node) -> Node:
            nonlocal last_input
            for missing in self._views_down_to(node, copies):
                copies[missing] = graph.node_copy(missing, fetch)
            if node not in copies:
                with graph.inserting_after(last_input) if last_input else graph.inserting_before():
                    last_input = copies[node] = graph.placeholder(node.name)
                last_input.meta["val"] = nodes.value(node)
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

    def _operand(self, node: Node, floats: torch.dtype) -> Node:
        if nodes.is_tensor(node):
            return self._copies[node]
        number = (self._fetch(node),)
        options: dict[str, Any] = {"dtype": floats, "device": "cpu"}
        return self._graph.call_function(torch.scalar_tensor, number, options)

    def _fetch(self, node: Node) -> Any:
        """The host's value for a node, making the views and numbers that it does not have yet."""
        if nodes.is_derived_number(node):
            return self._number(nodes.value(node))
        for view in self._views_down_to(node, self._copies):
            self._copies[view] = self._graph.node_copy(view, self._fetch)
        return self._copies[node]

    def _bind_symbols(self, value: Any, holder: Node) -> None:
        def bind(number: Any, read: Callable[[], Node]) -> None:
            if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
                for symbol in spellings(number):
                    if symbol.is_Symbol and symbol not in self._symbols:
                        self._symbols[symbol] = read()

        bind(value, lambda: holder)
        if isinstance(value, torch.SymBool):  # torch spells an unknown bool as `u0 == 1`
            for symbol in expression_of(value).free_symbols - self._symbols.keys():
                self._symbols[symbol] = self._graph.call_function(int, (holder,))
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            for method, numbers in (("size", value.shape), ("stride", value.stride())):
                for dim, number in enumerate(numbers):
                    bind(number, functools.partial(self._graph.call_method, method, (holder, dim)))
            bind(
                value.storage_offset(), lambda: self._graph.call_method("storage_offset", (holder,))
            )

    def _number(self, number: Any) -> Any:
        if isinstance(number, int | float):
            return number
        expression = number if isinstance(number, sympy.Basic) else expression_of(number)
        if expression in self._symbols:
            return self._symbols[expression]
        symbols = sorted(expression.free_symbols, key=str)
        function = _evaluator(symbols, expression)
        self._symbols[expression] = self._call(function, *(self._symbols[s] for s in symbols))
        return self._symbols[expression]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Node:
        name = f"npucc_function_{len(self._attributes)}"
        self._attributes[name] = function
        return self._graph.call_function(operator.call, (self._graph.get_attr(name), *arguments))


def _evaluator(symbols: list[sympy.Basic], expression: sympy.Basic) -> Callable[..., Any]:
    function = sympy.lambdify(symbols, expression, _MODULES, printer=PythonPrinter())
    return made_by(function, _evaluator, symbols, expression)


def _at_offset(tensor: torch.Tensor, offset: int) -> torch.Tensor:
    """A copy that starts `offset` elements into its storage.

    A write to part of an input is traced as a tensor with that input's offset, and views that are
    returned of it take theirs from it.
    """
    storage = tensor.new_empty(offset + tensor.untyped_storage().nbytes() // tensor.itemsize)
    return storage.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)
