"""Reads off an exported program how its caller's arguments and results relate to the plan's."""

import collections
import dataclasses
import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node

from npucc.aot import exporting, layouts, size_conditions
from npucc.aot.branches import Branches
from npucc.aot.indexed_writes import with_named_writes
from npucc.aot.small_sizes import refused_small_sizes
from npucc.capture import Captured, nodes
from npucc.capture.importer import Result
from npucc.runtime.errors import UnsupportedError
from npucc.runtime.plan import Plan
from npucc.runtime.signature import Condition, Kind, Signature, Tree
from npucc.torch_internals.pytree import TreeSpec
from npucc.torch_internals.size_expressions import Symbolic

_CONSTANTS = (bool, int, float, str, type(None))


class Boundary:
    """`tensors` are the graph's tensor inputs: the user's, the mutable `state` and the weights."""

    def __init__(
        self,
        original: ExportedProgram,
        exported: ExportedProgram,
        captured: Captured,
        state: Container[str],
    ) -> None:
        """`original` is the program before it was decomposed into `exported`.

        `state` has the names of the buffers that this method or another writes.
        """
        self._original, self._exported, self._captured = original, exported, captured
        specs = exported.graph_signature
        inputs = list(zip(exported.graph.find_nodes(op="placeholder"), specs.input_specs))
        self._user_nodes = [node for node, spec in inputs if spec.kind == InputKind.USER_INPUT]
        self.tensors: list[InputSpec] = [spec for node, spec in inputs if nodes.is_tensor(node)]
        values: Any = exported.graph.output_node().args[0]
        self._outputs = list(zip(values, specs.output_specs))
        self._user = [spec for spec in self.tensors if spec.kind == InputKind.USER_INPUT]
        self.state = [spec for spec in self.tensors if spec.target and spec.target in state]
        self.weights = [spec for spec in self.tensors if spec.target and spec.target not in state]
        self.parameters, self._positional = self._parameter_tree()
        paths = dict(self.parameters.leaves())
        self.arguments = dict(zip(paths, map(nodes.value, self._user_nodes)))
        self._free = size_conditions.free_sizes(exported, captured, self.arguments)

    def conditions(self, branches: Branches | None) -> list[Condition]:
        """What a call's sizes must satisfy."""
        programs, arguments = (self._original, self._exported), self.arguments
        guards = exporting.size_guards(self._original)
        assumed = size_conditions.assumed(
            guards, self._exported, self._captured, arguments, self._free
        )
        if not (symbols := size_conditions.symbols_of(arguments)):
            return list(assumed)
        sizes = dict(zip(self._captured.free_symbols, (size for size, _ in self._free)))
        return [*refused_small_sizes(programs, branches, symbols, sizes), *assumed]

    def attach(self, plan: Plan, conditions: Sequence[Condition]) -> tuple[Plan, Signature]:
        """`plan` takes the tensors that are not weights, in the graph's order.

        It is returned taking the user's first, and with names that the user knows.
        """
        weights = {spec.arg.name for spec in self.weights}
        taken = [spec.arg.name for spec in self.tensors if spec.arg.name not in weights]
        buffer_of = dict(zip(taken, plan.inputs, strict=True))
        inputs = tuple(buffer_of[spec.arg.name] for spec in self._user + self.state)
        parameters, positional = self.parameters, self._positional
        result, mutations = self._results()
        state = tuple(str(spec.target) for spec in self.state)
        paths = [path for path, leaf in parameters.leaves() if leaf.kind == "array"]
        free = self._free
        plan = replace(plan, sizes=(*(size for size, _ in free), *plan.sizes[len(free) :]))
        sources = tuple(source for _, source in free)
        signature = Signature(
            parameters, positional, result, sources, tuple(conditions), state, mutations
        )

        names = dict(zip(inputs, [*paths, *state]))
        names |= {plan.outputs[new]: names[inputs[old]] for old, new in mutations}
        for name, leaf in signature.result_names():
            if leaf.kind == "array":
                names[plan.outputs[leaf.value]] = name
        buffers = [
            replace(each, name=names.get(at, each.name)) for at, each in enumerate(plan.buffers)
        ]
        plan = replace(plan, inputs=inputs, buffers=tuple(buffers))
        graph, taken = self._exported.graph, [spec.arg.name for spec in self._user + self.state]
        placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
        written = {placeholders[taken[old]]: names[inputs[old]] for old, _ in mutations}
        return with_named_writes(plan, graph, written), signature

    def _parameter_tree(self) -> tuple[Tree, int]:
        args, kwargs = self._exported.call_spec.in_spec.children()
        declared = self._exported.module_call_graph[0].signature
        names = list(declared and declared.forward_arg_names or [])[: args.num_children]
        names += [f"arg{position}" for position in range(len(names), args.num_children)]
        values = list(map(nodes.value, self._user_nodes))
        pinned = layouts.pinned(self._original, values)
        leaves = (
            Tree("array", value=pinned[position]) if position in pinned else self._leaf(value)
            for position, value in enumerate(values)
        )
        named = zip([*names, *kwargs.context], [*args.children(), *kwargs.children()])
        children = tuple(_tree(spec, leaves, name) for name, spec in named)
        return Tree("dict", children=children), args.num_children

    def _results(self) -> tuple[Tree, tuple[tuple[int, int], ...]]:
        inputs = {spec.arg.name: position for position, spec in enumerate(self._user)}
        state = {spec.target: len(inputs) + position for position, spec in enumerate(self.state)}
        leaves, mutations, written, tensors = [], [], {}, 0
        for value, spec in self._outputs:
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                written[value] = inputs[str(spec.target)]
                mutations.append((written[value], tensors))
            elif spec.kind != OutputKind.USER_OUTPUT:
                mutations.append((state[spec.target], tensors))
            elif not nodes.is_tensor(value):
                leaves.append(self._leaf(nodes.value(value) if isinstance(value, Node) else value))
            elif value in written:
                leaves.append(Tree("argument", value=written[value]))
                continue
            else:
                leaves.append(Tree("array", value=tensors))
            tensors += nodes.is_tensor(value)
        return _tree(self._exported.call_spec.out_spec, iter(leaves)), tuple(mutations)

    def _leaf(self, value: Any) -> Tree:
        if isinstance(value, torch.Tensor):
            return Tree("array")
        if isinstance(value, Symbolic):
            return Tree("size", value=self._captured.expression(value))
        if isinstance(value, _CONSTANTS):
            return Tree("constant", value=value)
        raise UnsupportedError(f"a program cannot take or return a {type(value).__name__}")


def plan_results(exported: ExportedProgram) -> list[Result]:
    """The plan's outputs. A mutated argument that is also returned is listed only once."""
    signature = exported.graph_signature
    placeholders = zip(exported.graph.find_nodes(op="placeholder"), signature.input_specs)
    inputs = {
        (spec.kind == InputKind.USER_INPUT, spec.target or spec.arg.name): node
        for node, spec in placeholders
    }
    values: Any = exported.graph.output_node().args[0]
    results: list[Result] = []
    arguments = set()
    for value, spec in itertools.zip_longest(values, signature.output_specs):
        if spec is not None and spec.target is not None:
            is_argument = spec.kind == OutputKind.USER_INPUT_MUTATION
            results.append((value, inputs[is_argument, spec.target]))
            arguments.update([value] * is_argument)
        elif nodes.is_tensor(value) and value not in arguments:
            results.append((value, None))
    return results


def _tree(spec: TreeSpec, leaves: Iterator[Tree], key: str | int = "") -> Tree:
    """torch's description of a nested value, in a form that needs no torch and no pickle."""
    if spec.is_leaf():
        return replace(next(leaves), key=key)
    kind: Kind
    name, keys = None, list(range(spec.num_children))
    is_mapping = issubclass(spec.type, dict) if isinstance(spec.type, type) else False
    if spec.type is collections.namedtuple:
        kind, name, keys = "named", spec.context.__name__, spec.context._fields
    elif hasattr(spec.type, "__match_args__") and issubclass(spec.type, tuple):
        kind, name, keys = "named", spec.type.__name__, spec.type.__match_args__  # as of torch.max
    elif spec.type is collections.defaultdict:
        kind, keys = "dict", spec.context[1]
    elif dataclasses.is_dataclass(spec.type):
        # A dataclass that is also a mapping, as in transformers, lists only the keys that it has.
        kind, keys = "record", spec.context if is_mapping else spec.context[0]
    elif is_mapping:
        kind, keys = "dict", spec.context
    elif issubclass(spec.type, tuple | list | collections.deque):
        kind = "tuple" if issubclass(spec.type, tuple) else "list"
    else:
        raise UnsupportedError(f"a program cannot take or return a {spec.type.__name__}")
    if not all(isinstance(each, str | int) for each in keys):
        raise UnsupportedError(f"the keys of a mapping must be strings or integers, not {keys}")
    children = zip(spec.children(), keys, strict=True)
    return Tree(kind, key, name, tuple(_tree(child, leaves, each) for child, each in children))
