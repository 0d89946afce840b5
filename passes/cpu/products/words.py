"""Sees a group of narrow elements as one word, and packs panels a word at a time."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import reduce

from npucc.dialects import scalar
from npucc.dialects.dtypes import DType
from npucc.dialects.index import ZERO, Index, at_best, conditions
from npucc.dialects.scalar import Scalar
from npucc.dialects.tensor import Access, Shape, Tensor, dense_strides
from npucc.dialects.tile import TileOp, filling
from npucc.passes.cpu.evaluator import BodyEmitter
from npucc.passes.cpu.loops import NestEmitter
from npucc.passes.cpu.memory import MemoryOps
from npucc.passes.cpu.nests import gather
from npucc.passes.cpu.pacing import PacedNest

_BITS = {1: DType.U8, 2: DType.U16, 4: DType.I32}


def in_words(op: TileOp, memory: MemoryOps) -> TileOp:
    """The copy into panels with a word for each group, between new views of the same memory.

    Its lanes are then columns, and an operand that lies the other way is transposed as words.
    """
    source, panels, where = op.term.detail, op.result, op.where
    member, k, size = op.depth + panels.rank - 1, panels.shape[-1].hint, panels.dtype.bytes

    def at(index: Index, number: int) -> Index:
        return index.substitute({member: Index.of(number)})

    ragged = [condition for condition in where if member in condition.axes]
    word = at(source.address, 0).exact_div(Index.of(k))
    if not ragged and word is not None and source.address.stride(member) == 1:
        value = scalar.read(flat_view(memory, source.tensor, _BITS[size * k]), [word])
    else:
        bits = flat_view(memory, source.tensor, _BITS[size])

        def shifted(number: int) -> Scalar:
            guards = conditions(at(condition, number) for condition in ragged)
            element = scalar.load(Access(bits, (at(source.address, number),), guards))
            return element << 8 * size * number

        value = reduce(operator.or_, map(shifted, range(k)))
    anywhere = conditions(at_best(condition, [member]) or ZERO for condition in where)
    words = _view(memory, panels, panels.shape[:-1], _BITS[size * k])
    return replace(filling(words, value, op.depth, anywhere), origins=op.origins)


def flat_view(memory: MemoryOps, tensor: Tensor, dtype: DType) -> Tensor:
    """The memory from the tensor's first element to its last, as elements of `dtype`."""
    return _view(memory, tensor, (tensor.span * tensor.dtype.bytes // dtype.bytes,), dtype)


def _view(memory: MemoryOps, tensor: Tensor, shape: Shape, dtype: DType) -> Tensor:
    view = Tensor(shape, dtype, dense_strides(shape), space=tensor.space)
    memory.bases[view] = memory.bases[tensor]
    return view


def emit_alone(op: TileOp, evaluator: BodyEmitter) -> None:
    """An op on views shares its loops with no other, since what it depends on is hidden."""
    for nest in gather([op]):
        NestEmitter(PacedNest.of(nest, evaluator.target), evaluator).emit()
