"""Finds the sizes of 0 and 1 that a program must refuse.

A named `Dim` may allow them, but tracing takes every size to be 2 or more and records nothing of
what it concludes from that: `x[-2:]` has two rows, and `squeeze` does nothing. So each op is run
again at the small sizes, on tensors without data, and must give the shapes that tracing predicts.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from npucc.aot.branches import Branches
from npucc.capture import nodes
from npucc.capture.arguments import arguments_of
from npucc.capture.refusals import size_refusal
from npucc.runtime.plan import DynamicSize
from npucc.runtime.signature import Condition
from npucc.torch_internals.size_expressions import Symbolic, Symbols, Values, expression_of
from npucc.torch_internals.symbols import free_unbacked_symbols

Choice = frozenset[tuple[sympy.Symbol, int | None]]
"""For some symbols, the value 0 or 1, or None for any larger one."""


def refused_small_sizes(
    programs: Sequence[ExportedProgram],
    branches: Branches | None,
    symbols: Symbols,
    sizes: Mapping[sympy.Symbol, DynamicSize],
) -> Iterator[Condition]:
    """`sizes` are the free ones in order, and `programs` the model before and after decomposing."""
    small = {symbol: range(size.lower, 2) for symbol, size in sizes.items() if size.lower < 2}
    if not small:
        return
    refused: dict[Choice, str] = {}

    @functools.cache
    def values_at(choice: Choice) -> Values:
        return symbols.at({key: sympy.Integer(value) for key, value in choice if value is not None})

    def examine(used: set[Any], is_right: Callable[[Values], bool], reason: str) -> None:
        options = [[(key, value) for value in (None, *small[key])] for key in small if key in used]
        choices = list(map(frozenset, itertools.product(*options)))[1:]
        fresh = [each for each in choices if not any(known <= each for known in refused)]
        wrong = [each for each in fresh if not is_right(values_at(each))]
        for choice in wrong:
            # Name one size alone if it fails whatever the others are.
            alone = (
                frozenset([pair])
                for pair in sorted(choice, key=str)
                if pair[1] is not None and all(each in wrong for each in fresh if pair in each)
            )
            refused.setdefault(next(alone, choice), reason)

    with warnings.catch_warnings(action="ignore"):
        for node, used in _distinct_calls(programs):
            is_as_traced = functools.partial(_is_as_traced, node, symbols.examples)
            examine(used, is_as_traced, f"{nodes.op_name(node)} differs or fails")
    if branches:
        agree = functools.partial(branches.agree, examples=symbols.examples)
        examine(branches.symbols, agree, "the model takes another branch")
    for choice, reason in refused.items():
        yield _condition(dict(choice), reason, sizes)


def _condition(
    choice: Mapping[sympy.Symbol, int | None],
    reason: str,
    sizes: Mapping[sympy.Symbol, DynamicSize],
) -> Condition:
    tests = [
        (size.name, f"s{position}", "< 2" if choice[symbol] is None else f"!= {choice[symbol]}")
        for position, (symbol, size) in enumerate(sizes.items())
        if symbol in choice
    ]
    text = " or ".join(f"{name} {test}" for name, _, test in tests)
    expression = " or ".join(f"{name} {test}" for _, name, test in tests)
    return Condition(f"{text}: otherwise {reason}", expression)


def _distinct_calls(programs: Sequence[ExportedProgram]) -> Iterator[tuple[Node, set[Any]]]:
    """One of each set of calls that are alike, with the symbols in its arguments."""
    seen, used = set(), set[Any]()

    def outline(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.dtype, *map(outline, value.shape)
        if isinstance(value, Symbolic):
            used.update(expression_of(value).free_symbols)
            return hash(expression_of(value))  # printing it is slow
        return value

    modules = (module for program in programs for module in program.graph_module.modules())
    for module in (each for each in modules if isinstance(each, GraphModule)):
        for node in module.graph.nodes:
            if nodes.is_op(node) or (nodes.is_derived_number(node) and node.users):
                used = set()
                key = (
                    node.target,
                    str(map_aggregate(nodes.values((node.args, node.kwargs)), outline)),
                )
                if key not in seen:
                    seen.add(key)
                    yield node, used


def _is_as_traced(node: Node, examples: Values, values: Values) -> bool:
    """A result that differs for the example too, as batch norm's spare ones do, is ignored."""
    differing = _differing_results(node, values)
    if differing is None:
        return False
    return not differing or differing <= (_differing_results(node, examples) or set())


def _differing_results(node: Node, values: Values) -> set[int] | None:
    """The positions of those whose shape is not the traced one, or None if the call is wrong."""

    def concrete(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape = [int(expression_of(size).xreplace(values)) for size in value.shape]
            return torch.empty(shape, dtype=value.dtype, device="meta")
        if isinstance(value, Symbolic):
            kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]
            # Kernels check numbers that are data. As an index, 0 fits whenever any other does.
            data = dict.fromkeys(free_unbacked_symbols(value), sympy.Integer(0))
            return kind(expression_of(value).xreplace({**data, **values}))
        return torch.device("meta") if isinstance(value, torch.device) else value

    target: Any = node.target
    try:
        args, kwargs = map_aggregate(nodes.values((node.args, node.kwargs)), concrete)
        got, traced = target(*args, **kwargs), map_aggregate(nodes.value(node), concrete)
        if not nodes.is_op(node):
            return set() if math.isclose(got, traced) else None
        # Positions from the end, which are now counted from the start, must not lie before it.
        positions = [each for each, _ in arguments_of(node) if isinstance(each, torch.SymInt)]
        if any(concrete(each) < 0 for each in positions) or size_refusal(target, args, kwargs):
            return None
    except Exception:  # whatever the op raises, eager fails at these sizes too
        return None
    pairs = itertools.zip_longest(_shapes(got), _shapes(traced))
    return {position for position, (one, other) in enumerate(pairs) if one != other}


def _shapes(results: Any) -> list[Any]:
    return [each.shape for each in nodes.leaves(results) if isinstance(each, torch.Tensor)]
