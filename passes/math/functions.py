"""Chooses the expansion for each float function."""

from collections.abc import Callable, Set

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar
from npucc.passes.math import (
    double_precision,
    exponential,
    floats,
    logarithm,
    power,
    remainder,
    sigmoids,
    trigonometry,
)

Expansions = dict[str, Callable[..., Scalar]]

_EITHER: Expansions = {
    "copysign": floats.copysign,
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
}

_SINGLE: Expansions = {
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "cos": trigonometry.cos,
    "erf": sigmoids.single_erf,
    "pow": power.single_pow,
    "rem": remainder.rem,
    "sin": trigonometry.sin,
    "tanh": sigmoids.single_tanh,
}

# What f64 lacks here stays, and becomes a call to the C library.
_DOUBLE: Expansions = {"erf": sigmoids.double_erf, "tanh": sigmoids.double_tanh}

_EXPANSIONS = {DType.F32: _EITHER | _SINGLE, DType.F64: _EITHER | _DOUBLE}

# Where each holds, and what it then gives. They need a fused multiply-add, and a branch to pay.
_SHORTCUTS: dict[tuple[str, DType], Callable[..., tuple[Scalar, Scalar]]] = {
    ("cos", DType.F32): trigonometry.moderate_cos,
    ("sin", DType.F32): trigonometry.moderate_sin,
    ("rem", DType.F32): remainder.rem_of_few,
    ("atan", DType.F64): double_precision.atan,
    ("atan2", DType.F64): double_precision.atan2,
    ("cos", DType.F64): double_precision.cos,
    ("pow", DType.F64): double_precision.pow,
    ("rem", DType.F64): remainder.rem_of_few,
    ("sin", DType.F64): double_precision.sin,
}


def expand(value: Scalar, native: Set[str], at_most_zero: Set[Scalar] = frozenset()) -> Scalar:
    """`value`, with the float functions that are not `native` replaced by simpler ops."""

    def expanded(node: Scalar) -> Scalar:
        if node.op in native or not node.dtype.is_float:
            return node
        if power.is_simple(node):
            return power.simple_pow(*node.args)
        if power.is_of_two(node):
            return finished(exponential.exp2(node.args[1]), node)
        expansion = _EXPANSIONS[node.dtype].get(node.op)
        return finished(expansion(*node.args), node) if expansion else node

    def finished(expansion: Scalar, original: Scalar) -> Scalar:
        return _with_fma(expansion, original) if "fma" in native else expansion

    def with_shortcut(node: Scalar) -> Scalar:
        shortcut = _SHORTCUTS.get((node.op, node.dtype))
        if shortcut is None or power.is_simple(node) or power.is_of_two(node):
            return node
        holds, result = shortcut(*node.args)
        return scalar.usually(holds, finished(result, node), node)

    if {"fma", "usually"} <= native:
        value = scalar.rewrite(value, with_shortcut)
    if "exp" not in native:
        value = scalar.rewrite(value, lambda node: finished(_cheap_exp(node, at_most_zero), node))
    else:
        value = scalar.rewrite(value, _gelu_by_exp)
    while (simpler := scalar.rewrite(value, expanded)) is not value:  # expansions use each other
        value = simpler
    return value


def _with_fma(expansion: Scalar, original: Scalar) -> Scalar:
    """Fuse only the expansion's own products. The user's are rounded as in eager, or else
    `x * s - max(x * s)` could be far above zero."""
    if expansion is original:
        return original
    users = set(scalar.walk(original))

    def fused(node: Scalar) -> Scalar:
        if node.op == "add" and node.dtype.is_float and node not in users:
            for product, addend in (node.args, node.args[::-1]):
                if product.op == "mul" and product not in users:
                    return scalar.apply("fma", *product.args, addend)
        return node

    return scalar.rewrite(expansion, fused)


def _cheap_exp(node: Scalar, at_most_zero: Set[Scalar]) -> Scalar:
    """Expand an exp of which only part of the range matters."""
    if node.op == "exp" and node.args[0] in at_most_zero:
        return exponential.exp_at_most_zero(node.args[0])
    if node.op == "add":
        for one, term in (node.args, node.args[::-1]):
            if one.op == "const" and one.detail == 1 and term.op == "exp":
                return exponential.exp_beside_one(term.args[0]) + one
    return node


def _gelu_by_exp(node: Scalar) -> Scalar:
    """Where exp is one instruction, `x * (erf(c * x) / 2 + 1 / 2)` takes half as many with it."""
    half = scalar.const(0.5, DType.F32)
    match node.op, node.args:
        case "mul", [x, Scalar(op="add", args=[Scalar(op="mul", args=[erf, a]), b])]:
            inner = erf.args[0] if erf.op == "erf" and a is b is half else half
            scale = inner.args[1] if inner.op == "mul" and inner.args[0] is x else x
            if scale.op == "const" and 0.5 <= scale.detail <= 2:
                return x / (sigmoids.erf_odds(x, scale.detail) + 1)
    return node
