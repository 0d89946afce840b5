"""Whether a model's code does at a size of 0 or 1, or in another layout, what it did in tracing."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from npucc.aot import layouts
from npucc.capture import nodes
from npucc.capture.arguments import arguments_of
from npucc.runtime.errors import NpuccError
from npucc.torch_internals.comparisons import (
    Question,
    Relation,
    layouts_overheard,
    make_contiguous,
    overheard,
)
from npucc.torch_internals.size_expressions import Symbolic, Values, expression_of

aten = torch.ops.aten

_ATTENTION = aten.scaled_dot_product_attention.default
_MOST_PLACES = 3  # each doubles the number of exports that show whether their answers matter


class Branches:
    """Exports a model, and notes each comparison that it makes of a dynamic size.

    If it runs other ops for another layout, `exported` marks the tensors that it asks about.
    """

    def __init__(self, export: Callable[[], ExportedProgram]) -> None:
        self._export = export
        heard: list[tuple[Relation, Any, Any]] = []
        asked: list[tuple[Question, torch.Tensor]] = []
        with (
            overheard(lambda *comparison: heard.append(comparison)),
            layouts_overheard(lambda *question: asked.append(question)),
        ):
            self.exported = export()
        self._idle_places = {question.place for question, _ in asked}
        self._layouts: list[tuple[Question, list[Any], list[Any]]] = []
        if asked and self._layout_matters([question for question, _ in asked]):
            self._idle_places = set()
            for question, x in asked:
                self._note(question, x)
            with layouts_overheard(self._mark):
                self.exported = export()
        for x in map(nodes.value, layouts.perhaps_written(self.exported.graph)):
            self._note(Question((None, 0), "is_contiguous", torch.Tensor.is_contiguous), x)
        self._comparisons = dict.fromkeys(
            (relation, *map(expression_of, sides)) for relation, *sides in heard
        )
        self._others: dict[tuple[bool | None, ...], ExportedProgram | None] = {}

    @property
    def symbols(self) -> set[Any]:
        """Those on which `agree` depends."""
        sides: list[Any] = [side for _, *sides in self._comparisons for side in sides]
        sides += [each for _, shape, strides in self._layouts for each in (*shape, *strides)]
        attention = self.exported.graph.find_nodes(op="call_function", target=_ATTENTION)
        return {symbol for each in (*sides, *map(_keys, attention)) for symbol in each.free_symbols}

    def agree(self, values: Values, examples: Values) -> bool:
        """Whether the model, given the answers that hold at `values`, runs the same ops."""
        if any(_about(values, *each) != _about(examples, *each) for each in self._layouts):
            return False
        answers, traced = (
            tuple(_answer(at, *each) for each in self._comparisons) for at in (values, examples)
        )
        if answers == traced:
            return True
        if answers not in self._others:
            try:
                with overheard(functools.partial(_answer, values)), layouts_overheard(self._mark):
                    self._others[answers] = self._export()
            except NpuccError:
                self._others[answers] = None
        other = self._others[answers]
        return other is not None and _are_alike(self.exported, other, values)

    def _note(self, question: Question, x: torch.Tensor) -> None:
        shape, strides = (list(map(expression_of, each)) for each in (x.shape, x.stride()))
        self._layouts.append((question, shape, strides))

    def _mark(self, question: Question, tensor: torch.Tensor) -> None:
        if question.place not in self._idle_places:
            layouts.mark_as_seen(tensor, with_offset=question.method == "storage_offset")

    def _layout_matters(self, questions: list[Question]) -> bool:
        """It does not if the model only makes tensors contiguous that are not."""
        places = list(dict.fromkeys(question.place for question in questions))
        if len(places) > _MOST_PLACES or any(x.method != "is_contiguous" for x in questions):
            return True
        for answers in itertools.product((False, True), repeat=len(places)):
            try:
                with layouts_overheard(functools.partial(_pretend, dict(zip(places, answers)))):
                    other = self._export()
            except NpuccError:
                return True
            if not _are_alike(self.exported, other, {}):
                return True
        return False


def _pretend(answers: Mapping[Any, bool], question: Question, tensor: torch.Tensor) -> bool | None:
    if question.place not in answers:
        layouts.mark_as_seen(tensor, with_offset=False)
    elif answers[question.place] and not question.ask(tensor):
        make_contiguous(tensor)  # or a view of it would fail
    return answers.get(question.place)


def _about(values: Values, question: Question, shape: list[Any], strides: list[Any]) -> Any:
    """What decides the answer at these sizes. An axis of 0 or 1 may have any stride."""
    shape, strides = ([int(each.xreplace(values)) for each in some] for some in (shape, strides))
    if question.method == "is_contiguous":
        return question.ask(torch.empty_strided(shape, strides, device="meta"))
    return [size < 2 for size in shape]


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
    """Each op and its arguments, without names, arithmetic on sizes or idle ops."""
    labels: dict[Node, Any] = {}
    count, seen = 0, layouts.seen_in(module)
    small = {symbol: value for symbol, value in values.items() if value in (0, 1)}

    def shape(node: Node) -> list[Any]:
        return [expression_of(size).xreplace(small) for size in nodes.value(node).shape]

    for node in module.graph.nodes:
        if isinstance(nodes.value(node), Symbolic) and not node.meta.get("unbacked_bindings"):
            labels[node] = expression_of(nodes.value(node)).xreplace(small)
            continue
        is_unseen = seen.keys().isdisjoint(node.all_input_nodes)
        is_idle = node.target is aten.expand.default and shape(node) == shape(nodes.parent(node))
        if is_idle or (node.target is aten.contiguous.default and is_unseen):
            labels[node] = labels[nodes.parent(node)]
            continue
        labels[node], count = f"%{count}", count + 1
        arguments: Any = node.args, node.kwargs
        if node.target is _ATTENTION:
            arguments = list(map(operator.itemgetter(0), arguments_of(node)))
            arguments[5] &= _keys(node).xreplace(values) != 1  # is_causal hides nothing of one key
        target = node.target if node.op == "call_function" else node.op
        if target is aten.reshape.default and is_unseen:
            target = aten.view.default
        yield f"{target} {torch.fx.map_arg(arguments, labels.__getitem__)}"


def _keys(attention: Node) -> Any:
    key, _ = arguments_of(attention)[1]
    return expression_of(nodes.value(key).shape[-2])
