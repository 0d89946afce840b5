"""What a call's arguments must satisfy when an exported program has dynamic sizes."""

import ast
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from npucc.capture import Captured, nodes
from npucc.runtime.errors import UnsupportedError
from npucc.runtime.expressions import Evaluator
from npucc.runtime.plan import DynamicSize
from npucc.runtime.signature import ArgumentExtent, Condition
from npucc.torch_internals.size_expressions import Symbols, expression_of

Arguments = Mapping[str, Any]
"""The traced value of each of the user's arguments, in order, by its dotted path."""

_SIZE = re.compile(r"\bs(\d+)\b")


def free_sizes(
    exported: ExportedProgram, captured: Captured, arguments: Arguments
) -> list[tuple[DynamicSize, ArgumentExtent]]:
    """Each free size with its declared range, and the argument that shows it."""
    shown: dict[str, tuple[DynamicSize, ArgumentExtent]] = {}
    for name, source, extent in _extents(arguments):
        constant, rest = expression_of(extent).as_coeff_Add()
        coefficient, symbol = rest.as_coeff_Mul()
        scale, offset = int(coefficient), int(constant)
        example = (int(expression_of(extent).xreplace(Symbols(extent).examples)) - offset) // scale
        name = f"({name} - {offset})" if offset else name
        name = f"{name} // {scale}" if scale != 1 else name
        # Tracing assumes sizes of 2 or more, but the range that the user declared is what counts.
        if bounds := exported.range_constraints.get(expression_of(extent)):
            lower = -((offset - int(max(bounds.lower, 0))) // scale)
            upper = (int(bounds.upper) - offset) // scale if bounds.upper.is_Integer else None
            source = replace(source, scale=scale, offset=offset, example=example)
            shown.setdefault(str(symbol), (DynamicSize(name, max(lower, 0), upper), source))
    sizes = []
    for traced in (size for size in captured.sizes if size.expression is None):
        if traced.symbol not in shown:
            raise UnsupportedError(f"the size {traced.symbol} is not the extent of any input")
        size, source = shown[traced.symbol]
        limits = [limit for limit in (size.upper, traced.upper) if limit is not None]
        lower = max(size.lower, traced.lower) if traced.lower > 2 else size.lower
        sizes.append((replace(size, lower=lower, upper=min(limits, default=None)), source))
    return sizes


def _extents(arguments: Arguments) -> Iterator[tuple[str, ArgumentExtent, torch.SymInt]]:
    arrays = [each for each in arguments.items() if isinstance(each[1], torch.Tensor)]
    integers = [each for each in arguments.items() if isinstance(each[1], torch.SymInt)]
    for position, (path, tensor) in enumerate(arrays):
        for axis, extent in enumerate(tensor.shape):
            if isinstance(extent, torch.SymInt) and expression_of(extent).free_symbols:
                yield f"{path}.shape[{axis}]", ArgumentExtent(position, axis), extent
    for position, (path, integer) in enumerate(integers):
        if expression_of(integer).free_symbols:
            yield path, ArgumentExtent(position, None), integer


def symbols_of(arguments: Arguments) -> Symbols | None:
    return next((Symbols(extent) for *_, extent in _extents(arguments)), None)


def assumed(
    guards: Sequence[str],
    exported: ExportedProgram,
    captured: Captured,
    arguments: Arguments,
    free: Sequence[tuple[DynamicSize, ArgumentExtent]],
) -> Iterator[Condition]:
    """What tracing took for granted, as when the model branches on a size.

    Export's `guards` are Python source about the arguments: `L['x'].size()[0] % 2 == 0`.
    """
    texts: dict[str, str] = {}
    for guard in guards:
        rewriter = _Rewriter(arguments, lambda _, value: f"({captured.expression(value)})")
        text = _Rewriter(arguments, lambda name, _: name).rewritten(guard)
        texts.setdefault(rewriter.rewritten(guard), text)
    for relation in _later_assumptions(exported, arguments):
        if relation.free_symbols and relation.free_symbols <= set(captured.free_symbols):
            expression = captured.expression(relation)
            text = _SIZE.sub(lambda found: f"{free[int(found[1])][0].name}", expression)
            texts.setdefault(expression, text)
    for expression, text in texts.items():
        used = sorted(set(map(int, _SIZE.findall(expression))))
        small = [f"s{position} < 2" for position in used if free[position][0].lower < 2]
        try:
            Evaluator([source.example for _, source in free])[expression]
        except (ValueError, NameError):
            raise UnsupportedError(f"a program cannot check the condition {text}") from None
        # One like `size - 1 >= 1` only repeats that tracing starts at 2. Smaller sizes are
        # examined op by op.
        if small and _holds_from_two(expression, used, free):
            expression = " or ".join([*small, f"({expression})"])
        yield Condition(text, expression)


def _later_assumptions(exported: ExportedProgram, arguments: Arguments) -> Iterator[Any]:
    """Those made while decomposing, and the graph's own assertions.

    Where a decomposition found two sizes unequal it took its general path, which is right anyway.
    """
    if symbols := symbols_of(arguments):
        yield from (guard for guard in symbols.guards if not isinstance(guard, sympy.Ne))
    assertion = torch.ops.aten._assert_scalar.default
    for node in exported.graph.find_nodes(op="call_function", target=assertion):
        yield expression_of(nodes.values(node.args[0]))


def _holds_from_two(
    expression: str, used: Sequence[int], free: Sequence[tuple[DynamicSize, ArgumentExtent]]
) -> bool:
    """Whether it holds at a spread of the allowed sizes from 2 up, in every combination."""

    def spread(position: int, size: DynamicSize, source: ArgumentExtent) -> set[int]:
        if position not in used:
            return {source.example}
        least, most = max(size.lower, 2), size.upper or 2**20
        return {min(each, most) for each in (least, least + 1, source.example, most - 1, most)}

    points = itertools.product(*(spread(position, *each) for position, each in enumerate(free)))
    return all(Evaluator(point)[expression] for point in points)


class _Rewriter(ast.NodeTransformer):
    """Replaces each mention of an argument's size by `spell(description, traced value)`."""

    def __init__(self, arguments: Arguments, spell: Callable[[str, Any], str]) -> None:
        self._spell = spell
        self._numbers: dict[str, tuple[str, Any]] = {}
        for position, (path, value) in enumerate(arguments.items()):
            for key in (path, f"flat_args.{position}"):  # strict export knows only the position
                if not isinstance(value, torch.Tensor):
                    self._numbers[key] = path, value
                    continue
                for axis, size in enumerate(value.shape):
                    self._numbers[f"{key}.size.{axis}"] = f"{path}.shape[{axis}]", size

    def rewritten(self, guard: str) -> str:
        return ast.unparse(self.visit(ast.parse(guard, mode="eval")))

    def visit(self, node: ast.AST) -> ast.AST:
        root, *keys = _chain(node) or [""]
        if root == "torch" and isinstance(node, ast.Attribute):
            return ast.Name(node.attr.removeprefix("sym_"))
        if root == "L":
            path = ".".join(keys)
            # The second spelling is that of *args, and the third that of **kwargs.
            for spelling in (path, path.replace(".", "_", 1), path.partition(".")[2]):
                if spelling in self._numbers:
                    return ast.Name(self._spell(*self._numbers[spelling]))
        return self.generic_visit(node)


def _chain(node: ast.AST) -> list[str]:
    """The steps of `L['x'].size()[0]` are L, x, size and 0. Other expressions have none."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Call(inner, []):
            return _chain(inner)
        case ast.Attribute(inner, key) | ast.Subscript(inner, ast.Constant(key)):
            return [*steps, str(key)] if (steps := _chain(inner)) else []
    return []
