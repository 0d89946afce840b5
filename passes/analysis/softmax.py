"""Recognizes the weights of a softmax, however it was spelled, and the mask on its scores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from npucc.dialects import scalar
from npucc.dialects.index import Index, at_best
from npucc.dialects.scalar import Scalar, plain_read
from npucc.dialects.stage import Combiner, Kind, Stage
from npucc.dialects.tensor import Access, Tensor

Producers = Mapping[Tensor, Stage]


@dataclass(frozen=True)
class SoftmaxWeights:
    """A map of `exp(score - shift)`, where the shift is the greatest score along one axis."""

    stage: Stage
    axis: int
    score: Scalar
    shift: Scalar
    top: Stage
    """The reduction that finds that score."""

    @property
    def is_masked(self) -> bool:
        """Whether data says which keys count."""
        return self.top.term.op == "masked"

    def as_masked(self, score: Scalar) -> Scalar:
        """`score`, with what the reduction knows of its mask."""
        for mask in _masks(self.top.term):
            score = scalar.masked(score, mask.args[1], mask.detail)
        return score


def weights_of(stage: Stage | None, producers: Producers) -> SoftmaxWeights | None:
    if stage is None or stage.kind is not Kind.MAP or stage.term.op != "exp":
        return None
    difference = unrounded(stage.term.args[0])
    if difference.op != "sub":
        return None
    score, shift = difference.args
    found = unrounded(seen_through(shift, producers))
    if found.op == "max" and found.args[1].op == "const":  # which keeps a row of -inf from NaN
        found = found.args[0]
    top = producers.get(found.detail.tensor) if found.op == "read" else None
    if top is None or (top.kind, top.combiner, top.where) != (Kind.REDUCE, Combiner.MAX, ()):
        return None
    free = [n for n in range(stage.result.rank) if n not in found.detail.axes]
    if len(free) != 1 or top.reduced != (stage.extents[free[0]],):
        return None
    same = scalar.substitute(
        scalar.without_masks(top.term),
        dict(enumerate((*found.detail.indices, stage.axes[free[0]]))),
    )
    return SoftmaxWeights(stage, free[0], score, shift, top) if same is score else None


def live_turns(stage: Stage, producers: Producers) -> list[Index]:
    """For a reduction of the greatest score in each chunk, or of sums in those units: conditions
    on its axes outside which a mask hides the whole chunk, whose weights are then all zero.
    """
    if (chunks := _chunks_of(stage, producers)) is None:
        return []
    scores = scalar.without_masks(chunks.term)
    best = (_for_chunk(each, stage, chunks) for each in _unmasked(scores, producers))
    return [each for each in best if each is not None]


def data_bounds(stage: Stage, producers: Producers) -> list[tuple[Index, Access]]:
    """The same for masks that are data: a chunk is hidden if an index is below what is read."""
    if (chunks := _chunks_of(stage, producers)) is None:
        return []
    axes = dict(enumerate(stage.values[0].detail.indices))
    found = (
        (_for_chunk(mask.detail, stage, chunks), plain_read(scalar.substitute(mask.args[1], axes)))
        for mask in _masks(chunks.term)
    )
    return [(index, hidden) for index, hidden in found if index is not None and hidden is not None]


def _chunks_of(stage: Stage, producers: Producers) -> Stage | None:
    """The reduction that gives `stage` the greatest score in each chunk."""
    top = stage.values[0]
    chunks = producers.get(top.detail.tensor) if top.op == "read" else None
    if chunks is None or stage.combiner not in (Combiner.MAX, Combiner.SCALED_SUM):
        return None
    return chunks if (chunks.kind, chunks.combiner) == (Kind.REDUCE, Combiner.MAX) else None


def _for_chunk(index: Index, stage: Stage, chunks: Stage) -> Index | None:
    """The greatest value in a chunk of an index on its keys, on the axes of `stage`."""
    best = at_best(index, range(chunks.result.rank, len(chunks.extents)))
    return (
        None if best is None else best.substitute(dict(enumerate(stage.values[0].detail.indices)))
    )


def _masks(score: Scalar) -> Iterator[Scalar]:
    while score.op == "masked":
        yield score
        score = score.args[0]


def _unmasked(score: Scalar, producers: Producers) -> list[Index]:
    """Conditions on the axes outside which a mask makes the score -inf."""
    score = unrounded(seen_through(score, producers))
    match score.op, score.args:
        case "select", [test, chosen, other] if _is_minus_infinity(other):
            return _implied(test, True) + _unmasked(chosen, producers)
        case "select", [test, chosen, other] if _is_minus_infinity(chosen):
            return _implied(test, False) + _unmasked(other, producers)
        case "add", [left, right]:
            return _unmasked(left, producers) + _unmasked(right, producers)
        case (("mul" | "div"), [value, factor]) if factor.op == "const" and factor.detail > 0:
            return _unmasked(value, producers)
    return []


def seen_through(value: Scalar, producers: Producers) -> Scalar:
    """What `value` is made from, if it is a plain read of a map's result."""
    if not scalar.is_plain(value):
        return value
    source = producers.get(value.detail.tensor)
    if source is None or source.kind is not Kind.MAP:
        return value
    term = source.term.narrow(source.result.dtype)
    return scalar.substitute(term, dict(enumerate(value.detail.indices)))


def _implied(test: Scalar, truth: bool) -> list[Index]:
    """The conditions that hold wherever `test` has this truth value."""
    if test.op == "holds":
        return [test.detail if truth else -1 - test.detail]
    if test.op == ("and" if truth else "or"):
        return [condition for side in test.args for condition in _implied(side, truth)]
    if test.op == "xor" and test.args[1] is scalar.holds():
        return _implied(test.args[0], not truth)
    return []


def unrounded(value: Scalar) -> Scalar:
    return value.args[0] if value.op == "narrow" else value


def _is_minus_infinity(value: Scalar) -> bool:
    return value.op == "const" and value.detail == -math.inf
