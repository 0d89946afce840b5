"""Sorts records of i32 words with `vsort`, which sorts floats.

Huawei's sources do not say how it orders NaNs, zeros, denormals or equal elements, so it never
sees any. It sorts by one digit at a time, the least significant first. A lane's key is its row,
its digit and its place so far, as the bits of a normal float: no two are equal, and equal digits
keep their order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from npucc.dialects.ascend.instructions import SORT_RUN
from npucc.dialects.index import ONE
from npucc.dialects.scalar import Scalar
from npucc.dialects.tile import TileOp
from npucc.passes.ascend.bounds import at_origin, own_extents
from npucc.passes.ascend.builder import Builder, ChipBuffer, Number
from npucc.passes.ascend.frame import Constant, Frame, Lanes, Value
from npucc.passes.ascend.transfers import each_point

_WORD_BITS = 32
_KEY_BITS = 30
_FIRST_KEY = 0x5FFF_FFFF
"""Keys count down from here, and stay normal floats: the instruction puts the greatest first."""
_HIGHEST = 2**31 - 1


def significant_bits(op: TileOp) -> list[int]:
    """How many low bits of each word can decide the order.

    None of the last word's do if it rises along the row, since the sort is stable.
    """
    *keys, last = op.values
    return [*map(_bits, keys), 0 if _rises(last, op.depth + op.along[1]) else _bits(last)]


def _bits(word: Scalar) -> int:
    masks = (x.detail for x in word.args if word.op == "and" and x.op == "const" and x.detail >= 0)
    return next(masks, 2**_WORD_BITS - 1).bit_length()


def _rises(word: Scalar, position: int, by: int = 1) -> bool:
    """Whether each step along an axis surely adds at least so much to the word."""
    match word.op, word.args:
        case "index", _:
            stride = word.detail.stride(position)
            return stride is not None and (stride - by).nonnegative
        case "cast", [number]:
            return _rises(number, position, by)
        case "mul", [number, scale] if scale.op == "const" and scale.detail > 0:
            return _rises(number, position, -(-by // scale.detail))
        case "add", [number, small]:
            return _rises(number, position, by + 2 ** _bits(small) - 1)
    return False


def in_whole_runs(frame: Frame) -> Frame:
    """`frame`, with its rows padded until together they fill the instruction's runs."""
    while frame.volume(frame.extents) % SORT_RUN:
        frame.padded[frame.last] += frame.granule
    return frame


def sorted_rows(
    frame: Frame, words: Sequence[Value], bits: Sequence[int], real: Value | None = None
) -> list[Lanes]:
    """Sort along the frame's last axis. Lanes outside the mask `real` go to the end of the row."""
    axes, length = frame.extents, frame.padded[frame.last]
    place_bits = (length - 1).bit_length()
    row_shift = _KEY_BITS - (frame.volume(axes) // length - 1).bit_length()
    lane = frame.arange("i32", axes, 0, 1)
    row = frame.small_quotient(lane, length)
    row_start = frame.binary("mul", row, length)
    rank = frame.binary("add", frame.binary("mul", row, 2**row_shift - length), lane)
    first_keys = frame.binary("add", frame.binary("mul", rank, -1), _FIRST_KEY)
    row_end = frame.binary("add", row_start, 2**place_bits - 1)

    order: Lanes | None = None
    for word, count in reversed(list(zip(words, bits, strict=True))):
        if count and real is not None:
            word = frame.select(real, word, Constant(min(2**count - 1, _HIGHEST), "i32"))
        for digit in _digits(frame, word, count, row_shift - place_bits):
            digit = digit if order is None else _taken(frame, digit, order)
            keys = frame.binary("add", frame.binary("mul", digit, -(2**place_bits)), first_keys)
            ordered = frame.apply("ascend.sort", "f32", frame.bitcast(keys, "f32"))
            places = frame.binary("and", frame.bitcast(ordered, "i32"), 2**place_bits - 1)
            moves = frame.binary("sub", row_end, places)
            order = moves if order is None else _taken(frame, order, moves)
    dense = [frame.dense(word, axes) for word in words]
    return dense if order is None else [_taken(frame, word, order) for word in dense]


def _digits(frame: Frame, word: Value, bits: int, most: int) -> Iterator[Lanes]:
    """The fewest even parts of the word, from its low end. None is negative."""
    size = -(-bits // max(1, -(-bits // most)))
    for shift in range(0, bits, size or 1):
        digit = frame.dense(word, frame.extents)
        digit = frame.binary("shr", digit, shift) if shift else digit
        if shift + size < bits:
            digit = frame.binary("and", digit, 2**size - 1)
        elif bits == _WORD_BITS:
            digit = frame.binary("add", digit, 2 ** (bits - 1 - shift))
        yield digit


def _taken(frame: Frame, lanes: Lanes, places: Lanes) -> Lanes:
    start = frame.builder.index(lanes.offset)
    return frame.take(lanes.buffer, places, start, frame.volume(frame.extents))


def merge_pieces(builder: Builder, op: TileOp, result: ChipBuffer) -> None:
    """Put each row of `result` in order, given that its pieces are.

    This is a bitonic network whose elements are halves of pieces, and whose comparators sort two.
    """
    own, arith = own_extents(op), builder.arith
    word, place = (op.depth + dim for dim in op.along)
    rows = {position: n for position, n in own.items() if position not in (word, place)}
    half, length = own[place] // 2, op.result.shape[op.along[1]]
    frame = Frame(builder, {place: own[place]}, SORT_RUN)
    count = length.ceil_div(half)
    levels = ((count.limit or _HIGHEST // half) - 1).bit_length()

    def exchange(low: Number, high: Number) -> None:
        left = arith("subi", builder.index(length), arith("muli", high, half))
        blocks = (0, low, half), (half, high, arith("minsi", left, half))
        words = [frame.dense(Constant(_HIGHEST, "i32"), [place]) for _ in op.values]

        def views(number: int, lanes: Lanes) -> Iterator[tuple[Number, Number]]:
            row = builder.index(at_origin(op.write.address, [word, place]))
            row = arith("addi", row, builder.index(op.result.layout[op.along[0]] * number))
            for offset, block, size in blocks:
                start = arith("addi", row, arith("muli", block, half))
                near = builder.view(lanes.buffer, [size], offset=offset)
                yield near, builder.view(result, [size], offset=start)

        for number, lanes in enumerate(words):
            for near, far in views(number, lanes):
                builder.emit("ascend.load", far, 0, near)
        for number, lanes in enumerate(sorted_rows(frame, words, [_WORD_BITS] * len(words))):
            for near, far in views(number, lanes):
                builder.emit("ascend.store", near, far)

    last = builder.index(count - 1)
    with each_point(builder, rows, op.where), builder.loop(1, levels) as level:
        run = arith("shli", 1, level)
        with (
            builder.when([arith("subi", last, run)]),
            builder.loop(0, arith("addi", level, 1)) as step,
        ):
            # The first step of a merge folds its two runs onto each other.
            fold = arith("muli", arith("maxsi", arith("subi", 1, step), 0), arith("subi", run, 1))
            flip = arith("addi", arith("shli", 1, arith("subi", level, step)), fold)
            with builder.loop(0, last) as low:
                high = arith("xori", low, flip)
                with builder.when([arith("subi", high, low), arith("subi", last, high)]):
                    exchange(low, high)


def word_of(op: TileOp, number: int) -> TileOp:
    """The part of the sort that writes one word of each record."""
    dim = op.along[0]
    parallel = tuple(ONE if n == dim else x for n, x in enumerate(op.parallel))
    at = tuple(
        at_origin(index, [op.depth + dim]) + number * (n == dim) for n, index in enumerate(op.at)
    )
    return replace(op, parallel=parallel, at=at)
