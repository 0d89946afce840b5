"""Sees attention's scores as a product, and a bias that does not depend on it."""

from __future__ import annotations

from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.scalar import Scalar
from npucc.dialects.stage import Kind, Stage
from npucc.passes.analysis.softmax import Producers, seen_through

_MOST_MAPS = 3
_TAME = ("const", "mul", "div", "tanh", "narrow", "cast")  # these hide no key


@dataclass(frozen=True)
class Scores:
    """On the axes of the reduction that finds their maximum."""

    bias: Scalar
    """What the scores would be, were the product zero."""
    rows: frozenset[int]
    """The axes along which the keys stay the same."""


def scores_of(top: Stage, producers: Producers) -> Scores | None:
    """None unless the product only adds to the bias."""
    score = _opened(scalar.without_masks(top.term), top, producers, _MOST_MAPS)
    products = _products(score, top, producers)
    if len(products) != 1 or (bias := _bias(score, products[0])) is None:
        return None
    at, contract = dict(enumerate(products[0].detail.indices)), producers[products[0].detail.tensor]
    sides = (
        frozenset[int]().union(*(at[n].axes for n in scalar.axes_used(scalar.walk(x)) if n in at))
        for x in contract.values
    )
    keys = frozenset[int]().union(*(side for side in sides if top.result.rank in side))
    return Scores(bias, frozenset(range(top.result.rank)) - keys)


def _products(value: Scalar, top: Stage, producers: Producers) -> list[Scalar]:
    """The reads of contractions that have a result for each score."""
    reads = ((x, producers.get(x.detail.tensor)) for x in scalar.walk(value) if scalar.is_plain(x))
    return [x for x, s in reads if s and s.kind is Kind.CONTRACT and s.result.volume == top.volume]


def _opened(value: Scalar, top: Stage, producers: Producers, depth: int) -> Scalar:
    """`value`, with the maps on the way from such a contraction written out."""

    def opened(node: Scalar) -> Scalar:
        is_full = scalar.is_plain(node) and node.detail.tensor.volume == top.volume
        if not is_full or (inside := seen_through(node, producers)) is node:
            return node
        inside = _opened(inside, top, producers, depth - 1)
        return inside if _products(inside, top, producers) else node

    return scalar.rewrite(value, opened) if depth else value


def _bias(score: Scalar, product: Scalar) -> Scalar | None:
    nodes, zero = scalar.walk(score), scalar.const(0, score.dtype)
    if product not in nodes:
        return score
    if all(node is product or node.op in _TAME for node in nodes):
        return zero
    match score.op, score.args:
        case "select", [test, *choices] if product not in scalar.walk(test):
            first, second = (_bias(each, product) for each in choices)
            return None if first is None or second is None else scalar.select(test, first, second)
        case "add", terms:
            first, second = (_bias(each, product) for each in terms)
            if first is None or second is None:
                return None
            return second if first is zero else first if second is zero else first + second
        case (("mul" | "div"), [value, factor]) if factor.op == "const" and factor.detail > 0:
            inner = _bias(value, product)
            return (
                inner if inner is None or inner is zero else scalar.apply(score.op, inner, factor)
            )
        case "narrow", [value]:
            return _bias(value, product)
    return None
