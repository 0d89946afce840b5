"""The `fold-rescaling` pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import product
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import dense_strides
from npucc.passes.analysis.quantization import is_zero
from npucc.passes.base import GraphPass
from npucc.passes.graph.store_operands import stored

Terms = dict[Scalar | None, Scalar]
"""The coefficient of each value in a sum, and under None what is added."""

_FEWEST_USES = 16  # of a coefficient, to repay storing it
_ONE = scalar.const(1, DType.F32)


@dataclass(frozen=True)
class FoldRescaling(GraphPass):
    """Makes one multiply-add of the steps between an integer product and its rounding to bytes.

        %y = map<99x8xu8> { round(                   %k = map<8> { %t[d0] * %a[d0] * %c[d0] }
          ((%s[d0, d1] * %t[d1]) * %a[d1]       ->   %m = map<8> { %b[d0] * %c[d0] }
            + %b[d1]) * %c[d1]) }                    %y = map { round(fma(%s, %k[d1], %m[d1])) }

    Those are a zero point, a scale, a batch norm, a residual, a ReLU and the next layer's scale.
    Their order changes only the last bits of a float, which a byte shows only at a near tie.
    """

    def transform(self, graph: Graph) -> Graph:
        sums = {s.result for s in graph.stages if s.kind is Kind.CONTRACT}
        if not (sums := {each for each in sums if each.dtype.is_integer}):
            return graph
        return graph.with_stages(
            new
            for stage in graph.stages
            for new in ([stage] if sums.isdisjoint(stage.operands) else _folded(stage))
        )


def _folded(stage: Stage) -> Iterator[Stage]:
    rounded = [node.args[0] for node in stage.nodes if node.op == "round"]
    rounded = [value for value in rounded if value.dtype is DType.F32]
    is_plain = stage.kind is Kind.MAP and not any(a.guards or a.lookups for a in stage.reads)
    if not is_plain or len(rounded) != 1 or stage.result.dtype not in (DType.I8, DType.U8):
        yield stage
        return
    value, has_floor = rounded[0], False
    while value.op in ("min", "max") and value.args[1].op == "const":
        value, has_floor = value.args[0], value.op == "max" and is_zero(value.args[1])
    value = value.args[0] if value.op == "narrow" else value
    terms = _terms(_through_relu(value, stage) if has_floor else value, stage)
    if not all(_is_small(each, stage) for each in terms.values()):
        yield stage
        return
    for part, coefficient in terms.items():
        if coefficient.args:
            axes = sorted(scalar.axes_used(scalar.walk(coefficient)))
            strides = dense_strides([stage.extents[position] for position in axes])
            made, terms[part] = stored(stage, coefficient, DType.F32, axes, strides)
            yield made
    total = terms.get(None, scalar.const(0, DType.F32))
    for part, coefficient in terms.items():
        total = total if part is None else scalar.apply("fma", part, coefficient, total)
    old = scalar.apply("round", rounded[0])
    new = scalar.rewrite(old, lambda node: total if node is value else node)
    yield stage.map_values(lambda term: scalar.rewrite(term, lambda x: new if x is old else x))


def _through_relu(value: Scalar, stage: Stage) -> Scalar:
    """What is the same as `value` once both are kept from going below zero."""
    match value.op, value.args:
        case "mul", [Scalar(op="max", args=[x, zero]), c] if is_zero(zero) and _is_small(c, stage):
            return x * scalar.apply("max", c, 0)
    return value


def _terms(value: Scalar, stage: Stage) -> Terms:
    if _is_small(value, stage):
        return {None: value}
    match value.op, value.args:
        case "narrow", [exact]:
            return _terms(exact, stage)
        case "sub", [first, second] if _is_small(second, stage):
            return _terms(first + -second, stage)
        case "cast", [Scalar(op="sub", args=[Scalar(op="read") as first, zero])]:
            if _is_small(zero, stage):  # a zero point, or what it adds to the sums
                return {first.cast(DType.F32): _ONE, None: -zero.cast(DType.F32)}
    if value.op == "add":
        left, right = (_terms(each, stage) for each in value.args)
        return left | right | {part: left[part] + right[part] for part in left if part in right}
    for main, factor in (value.args, value.args[::-1]) if value.op == "mul" else ():
        if _is_small(factor, stage):
            return {part: each * factor for part, each in _terms(main, stage).items()}
    return {value: _ONE}


def _is_small(value: Scalar, stage: Stage) -> bool:
    size = product(stage.extents[n] for n in scalar.axes_used(scalar.walk(value)))
    return size.hint * _FEWEST_USES <= stage.volume.hint
