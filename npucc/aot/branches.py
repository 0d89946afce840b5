"""Whether a model's Python code does at a size of 0 or 1 what it did for the example."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from npucc.capture import nodes
from npucc.capture.arguments import arguments_of
from npucc.runtime.errors import CompileError
from npucc.torch_internals.comparisons import Relation, overheard
from npucc.torch_internals.size_expressions import Symbolic, Values, expression_of

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


class Branches:
    """Exports a model, and notes each comparison that it makes of a dynamic size."""

    def __init__(self, export: Callable[[], ExportedProgram]) -> None:
        self._export = export
        heard: list[tuple[Relation, Any, Any]] = []
        with overheard(lambda *comparison: heard.append(comparison)):
            self.exported = export()
        self._comparisons = dict.fromkeys(
            (relation, *map(expression_of, sides)) for relation, *sides in heard
        )
        self._others: dict[tuple[bool | None, ...], ExportedProgram | None] = {}

    @property
    def symbols(self) -> set[Any]:
        """Those on which `agree` depends."""
        sides: list[Any] = [side for _, *sides in self._comparisons for side in sides]
        attention = self.exported.graph.find_nodes(op="call_function", target=_ATTENTION)
        return {symbol for each in (*sides, *map(_keys, attention)) for symbol in each.free_symbols}

    def agree(self, values: Values, examples: Values) -> bool:
        """Whether the model, given the answers that hold at `values`, runs the same ops."""
        answers, traced = (
            tuple(_answer(at, *each) for each in self._comparisons) for at in (values, examples)
        )
        if answers == traced:
            return True
        if answers not in self._others:
            try:
                with overheard(functools.partial(_answer, values)):
                    self._others[answers] = self._export()
            except CompileError:
                self._others[answers] = None
        other = self._others[answers]
        return other is not None and _are_alike(self.exported, other, values)


def _answer(values: Values, relation: Relation, *sides: Any) -> bool | None:
    try:
        left, right = (expression_of(side).xreplace(values) for side in sides)
    except ZeroDivisionError:
        return None
    return bool(relation(float(left), float(right))) if (left - right).is_number else None


def _are_alike(first: ExportedProgram, second: ExportedProgram, values: Values) -> bool:
    def outline(program: ExportedProgram) -> tuple[Any, ...]:
        specs = program.graph_signature.input_specs
        modules = (each for each in program.graph_module.modules() if isinstance(each, GraphModule))
        steps = [list(_steps(module, values)) for module in modules]
        return [spec.target for spec in specs], program.call_spec.out_spec, steps

    return outline(first) == outline(second) and all(
        constant is second.constants[name]
        or (
            constant.dtype == second.constants[name].dtype
            and constant.equal(second.constants[name])
        )
        for name, constant in first.constants.items()
        if isinstance(constant, torch.Tensor)
    )


def _steps(module: GraphModule, values: Values) -> Iterator[str]:
    """Each op and its arguments, without the nodes' names and the arithmetic on sizes."""
    labels: dict[Node, Any] = {}
    count = 0
    for node in module.graph.nodes:
        if isinstance(nodes.value(node), Symbolic) and not node.meta.get("unbacked_bindings"):
            labels[node] = expression_of(nodes.value(node))
            continue
        labels[node], count = f"%{count}", count + 1
        arguments: Any = node.args, node.kwargs
        if node.target is _ATTENTION:
            arguments = list(map(operator.itemgetter(0), arguments_of(node)))
            arguments[5] &= _keys(node).xreplace(values) != 1  # is_causal hides nothing of one key
        target = node.target if node.op == "call_function" else node.op
        yield f"{target} {torch.fx.map_arg(arguments, labels.__getitem__)}"


def _keys(attention: Node) -> Any:
    key, _ = arguments_of(attention)[1]
    return expression_of(nodes.value(key).shape[-2])
