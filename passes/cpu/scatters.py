"""Emits a scatter's updates."""

from __future__ import annotations

from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar, plain_read
from npucc.dialects.stage import Combiner
from npucc.dialects.tile import TileOp
from npucc.passes.cpu.evaluator import BodyEmitter, given
from npucc.passes.cpu.indices import LANE
from npucc.passes.cpu.points import Point

_WORDS = {DType.F32: DType.I32, DType.F64: DType.I64}


def scatter(evaluator: BodyEmitter, op: TileOp, point: Point) -> None:
    update, *places = map(point.place, op.values)
    at, memory, positions = point.target(op), evaluator.memory, evaluator.values(places)
    if op.combiner is Combiner.SET:
        value = _moved(evaluator, update)
    else:
        value = given(evaluator.value(update))
        with evaluator.builder.loads_stay_inside():
            value = op.combiner.combine(given(memory.load(at, positions, evaluator.lanes)), value)
    memory.store(at, evaluator.value(value.narrow(op.result.dtype)), evaluator.lanes, positions)


def _moved(evaluator: BodyEmitter, update: Scalar) -> Scalar:
    """One float that is only copied takes an integer register: a core stores more of those."""
    read = plain_read(update)
    if read is None or LANE in read.address.axes or read.tensor.dtype not in _WORDS:
        return update
    pointer = evaluator.memory.pointer(read.tensor, read.address)
    word = evaluator.builder.load("llvm.load", _WORDS[read.tensor.dtype], 0, pointer)
    return given(word).bitcast(update.dtype)
