"""Native builtins that read NumPy arrays' fields, in a tenth of the time that attributes take.

NumPy's C API compiles these fields' places into every extension, so they cannot move.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from llvmlite import ir

from npucc.runtime.native.emitter import WORD_BYTES, Emitter

_HEADER_WORDS = object.__basicsize__ // WORD_BYTES
_TYPE = _HEADER_WORDS - 1
_Field = IntEnum("_Field", "DATA RANK SHAPE STRIDES BASE DTYPE", start=_HEADER_WORDS)
_Pattern = IntEnum("_Pattern", "TYPE DTYPE ALIGNMENT RANK SHAPE", start=0)  # strides follow


def pattern_of(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, object]:
    """The first two arguments of `arrays_match`: words, and the objects that they point to."""
    kinds = [(type(array), array.dtype) for array in arrays]
    words: list[int] = []
    for array, (kind, dtype) in zip(arrays, kinds):
        words += [id(kind), id(dtype), dtype.alignment, array.ndim, *array.shape, *array.strides]
    return np.array(words, np.int64), kinds


def emit(module: ir.Module) -> None:
    """Define `array_address(array)` and `arrays_match(words, objects, *values)`."""
    f = Emitter(module, "array_address", 2)
    f.ret(f.call("PyLong_FromVoidPtr", f.load(f.arguments[1], _Field.DATA)))
    _emit_arrays_match(Emitter(module, "arrays_match", 3))


def _emit_arrays_match(f: Emitter) -> None:
    _, objects, count = f.arguments
    cursor = f.stack(1)
    f.store(f.load(f.load(objects, 0), _Field.DATA), cursor)

    def require(found: ir.Value, expected: ir.Value | int) -> None:
        with f.when(f.compare(found, "!=", expected)):
            f.ret(f.call("PyBool_FromLong", 0))

    with f.each(f.sub(count, 2)) as position:
        value, pattern = f.load(objects, f.add(position, 2)), f.load(cursor)
        rank, shape = f.load(pattern, _Pattern.RANK), f.at(pattern, _Pattern.SHAPE)
        require(f.load(value, _TYPE), f.load(pattern, _Pattern.TYPE))  # first: it may be no array
        require(f.load(value, _Field.DTYPE), f.load(pattern, _Pattern.DTYPE))
        require(f.rem(f.load(value, _Field.DATA), f.load(pattern, _Pattern.ALIGNMENT)), 0)
        require(f.c_int(f.load(value, _Field.RANK)), rank)
        with f.each(rank) as axis:
            require(f.load(f.load(value, _Field.SHAPE), axis), f.load(shape, axis))
            require(f.load(f.load(value, _Field.STRIDES), axis), f.load(shape, f.add(rank, axis)))
        f.store(f.at(shape, f.mul(rank, 2)), cursor)
    f.ret(f.call("PyBool_FromLong", 1))
