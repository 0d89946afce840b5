"""Native builtins that read NumPy arrays' fields, in a tenth of the time that attributes take.

NumPy's C API compiles these fields' places into every extension, so they cannot move.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
from llvmlite import ir

from npucc.runtime.native.emitter import Emitter
from npucc.runtime.native.objects import HEADER_WORDS, TYPE

_Field = IntEnum("_Field", "DATA RANK SHAPE STRIDES BASE DTYPE FLAGS", start=HEADER_WORDS)
_Pattern = IntEnum("_Pattern", "TYPE DTYPE ALIGNMENT FLAGS RANK", start=0)
_WRITEABLE = 0x400


def pattern_of(arrays: Sequence[np.ndarray], written: Container[int]) -> tuple[np.ndarray, object]:
    """The first two arguments of `arrays_match`: words, and the objects that they point to."""
    kinds = [(type(array), array.dtype) for array in arrays]
    words: list[int] = []
    for position, (array, (kind, dtype)) in enumerate(zip(arrays, kinds)):
        words += [id(kind), id(dtype), dtype.alignment, _WRITEABLE * (position in written)]
        words += [array.ndim, *array.shape, *array.strides]
    return np.array([*words, 0], np.int64), kinds


def emit(module: ir.Module) -> None:
    """Define `array_address(array)` and `arrays_match(words, objects, *values)`."""
    f = Emitter(module, "array_address", 2)
    f.ret(f.call("PyLong_FromVoidPtr", f.load(f.arguments[1], _Field.DATA)))
    _emit_arrays_match(Emitter(module, "arrays_match", 3))


def _emit_arrays_match(f: Emitter) -> None:
    with matching(f, _Pattern.RANK) as (x, pattern):
        f.require(f.load(x, TYPE), "==", f.load(pattern, _Pattern.TYPE))  # it may be no array
        f.require(f.load(x, _Field.DTYPE), "==", f.load(pattern, _Pattern.DTYPE))
        f.require(f.rem(f.load(x, _Field.DATA), f.load(pattern, _Pattern.ALIGNMENT)), "==", 0)
        flags = f.load(pattern, _Pattern.FLAGS)
        f.require(f.both(f.load(x, _Field.FLAGS), flags), "==", flags)
        rank, shape, strides = (f.load(x, at) for at in (_Field.RANK, _Field.SHAPE, _Field.STRIDES))
        require_layout(f, f.at(pattern, _Pattern.RANK), f.c_int(rank), shape, strides)


@contextmanager
def matching(f: Emitter, rank_at: int) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The body of `match(words, objects, *values)`, which tests a value against its pattern.

    `words` is an array of patterns. Each ends with a rank, a shape and strides, and a zero
    follows the last.
    """
    _, objects, count = f.arguments
    cursor = f.stack(1)
    f.store(f.load(f.load(objects, 0), _Field.DATA), cursor)
    with f.each(count, start=2) as position:
        pattern = f.load(cursor)
        f.require(f.load(pattern), "!=", 0)  # there are more values than patterns
        yield f.load(objects, position), pattern
        f.store(f.at(pattern, f.add(f.mul(f.load(pattern, rank_at), 2), rank_at + 1)), cursor)
    f.require(f.load(f.load(cursor)), "==", 0)
    f.ret(f.call("PyBool_FromLong", 1))


def require_layout(
    f: Emitter, expected: ir.Value, rank: ir.Value, shape: ir.Value, strides: ir.Value
) -> None:
    f.require(rank, "==", f.load(expected))
    sizes = f.at(expected, 1)
    with f.each(rank) as axis:
        f.require(f.load(shape, axis), "==", f.load(sizes, axis))
        f.require(f.load(strides, axis), "==", f.load(sizes, f.add(rank, axis)))
