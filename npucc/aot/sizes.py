"""What a call's arguments must satisfy when an exported program has dynamic sizes."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from npucc.capture import Captured
from npucc.runtime.errors import UnsupportedError
from npucc.runtime.expressions import Evaluator
from npucc.runtime.plan import Size
from npucc.runtime.signature import Condition, SizeSource

Arguments = Mapping[str, Any]
"""The traced value of each of the user's arguments, in order, by its dotted path."""


def free_sizes(
    exported: ExportedProgram, captured: Captured, arguments: Arguments
) -> list[tuple[Size, SizeSource]]:
    """Each free size with its declared range, and the argument that shows it."""
    shown: dict[str, tuple[Size, SizeSource]] = {}
    for name, source, extent in _extents(arguments):
        constant, rest = extent.node.expr.as_coeff_Add()
        coefficient, symbol = rest.as_coeff_Mul()
        scale, offset = int(coefficient), int(constant)
        example = (int(extent.node.hint) - offset) // scale
        name = f"({name} - {offset})" if offset else name
        name = f"{name} // {scale}" if scale != 1 else name
        # Tracing assumes sizes of 2 or more, but the range that the user declared is what counts.
        if bounds := exported.range_constraints.get(extent.node.expr):
            lower = -((offset - int(max(bounds.lower, 0))) // scale)
            upper = (int(bounds.upper) - offset) // scale if bounds.upper.is_Integer else None
            source = replace(source, scale=scale, offset=offset, example=example)
            shown.setdefault(str(symbol), (Size(name, max(lower, 0), upper), source))
    sizes = []
    for traced in (size for size in captured.sizes if size.expression is None):
        if traced.symbol not in shown:
            raise UnsupportedError(f"the size {traced.symbol} is not the extent of any input")
        size, source = shown[traced.symbol]
        limits = [limit for limit in (size.upper, traced.upper) if limit is not None]
        lower = max(size.lower, traced.lower) if traced.lower > 2 else size.lower
        sizes.append((replace(size, lower=lower, upper=min(limits, default=None)), source))
    return sizes


def _extents(arguments: Arguments) -> Iterator[tuple[str, SizeSource, torch.SymInt]]:
    arrays = [each for each in arguments.items() if isinstance(each[1], torch.Tensor)]
    integers = [each for each in arguments.items() if isinstance(each[1], torch.SymInt)]
    for position, (path, tensor) in enumerate(arrays):
        for axis, extent in enumerate(tensor.shape):
            if isinstance(extent, torch.SymInt) and extent.node.expr.free_symbols:
                yield f"{path}.shape[{axis}]", SizeSource(position, axis), extent
    for position, (path, integer) in enumerate(integers):
        if integer.node.expr.free_symbols:
            yield path, SizeSource(position, None), integer


def conditions(
    guards: Sequence[str],
    captured: Captured,
    arguments: Arguments,
    free: Sequence[tuple[Size, SizeSource]],
) -> Iterator[Condition]:
    """What tracing took for granted, as when the model branches on a size.

    torch keeps each as Python source about the arguments: `L['x'].size()[0] % 2 == 0`.
    """
    example = Evaluator([source.example for _, source in free])
    # Only a named Dim starts below 2. Export has proved the guards on those for their whole range,
    # but for ones like `size != 1`, which are artefacts of tracing.
    proved = {
        f"s{position}"
        for position, (size, source) in enumerate(free)
        if size.lower < 2 and source.axis is not None
    }
    for guard in dict.fromkeys(guards):
        text = _Rewriter(arguments, lambda name, _: name).rewritten(guard)
        rewriter = _Rewriter(arguments, lambda _, value: f"({captured.expression(value)})")
        expression = rewriter.rewritten(guard)
        mentioned = set(re.findall(r"\bs\d+\b", expression))
        if mentioned and mentioned <= proved:
            continue
        try:
            example[expression]
        except ValueError:
            raise UnsupportedError(f"a program cannot check the condition {text}") from None
        yield Condition(text, expression)


class _Rewriter(ast.NodeTransformer):
    """Replaces each mention of an argument's size by `spell(description, traced value)`."""

    def __init__(self, arguments: Arguments, spell: Callable[[str, Any], str]) -> None:
        self._spell = spell
        self._numbers: dict[str, tuple[str, Any]] = {}
        for path, value in arguments.items():
            if not isinstance(value, torch.Tensor):
                self._numbers[path] = path, value
                continue
            for axis, size in enumerate(value.shape):
                self._numbers[f"{path}.size.{axis}"] = f"{path}.shape[{axis}]", size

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
