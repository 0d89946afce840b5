"""What each instruction does to simulated memory.

The vector unit works on whole tiles, padding and all, so an undefined element makes the results
that depend on it undefined. The fault comes when one is used: stored, taken as an index, or
read by the scalar unit. So it is with the rows and columns of a product on the cube.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from npucc.dialects.ascend.chip import BLOCK, MemorySpace
from npucc.runtime.simulator.races import ActiveCore, note_read, note_scalar_read, note_write
from npucc.runtime.simulator.storage import Fault, MemRef

Operand = MemRef | np.generic


def _divide(lhs: np.ndarray, rhs: Any, out: np.ndarray) -> None:
    if out.dtype.kind == "f":
        np.divide(lhs, rhs, out=out)
    else:
        np.floor_divide(lhs - np.fmod(lhs, rhs), rhs, out=out)


FUNCTIONS: dict[str, Any] = {
    "abs": np.abs,
    "exp": np.exp,
    "ln": np.log,
    "sqrt": np.sqrt,
    "not": np.invert,
    "add": np.add,
    "sum": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "prod": np.multiply,
    "div": _divide,
    "mod": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

ROUNDINGS = {"rint": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}


def _lanes(operand: Operand) -> tuple[Any, Any]:
    return operand.rows(or_column=True) if isinstance(operand, MemRef) else (operand, np.True_)


def _require_defined(defined: np.ndarray, view: MemRef) -> None:
    if not defined.all():
        where = np.argwhere(~np.atleast_1d(defined))[0].tolist()
        raise Fault(f"read of uninitialized scratchpad: element {where} of {view} is undefined")


def _fetch(core: ActiveCore, source: MemRef) -> np.ndarray:
    values, marks = source.rows()
    note_read(core, source, marks)
    core.bytes_read += values.nbytes
    return values


def load(core: ActiveCore, source: MemRef, padding: int, destination: MemRef) -> None:
    values, (out, defined) = _fetch(core, source), destination.rows(padding=padding)
    out[...], defined[...] = values, True


def load_matrix(core: ActiveCore, source: MemRef, destination: MemRef) -> None:
    (rows, columns), is_bias = source.sizes, destination.storage.data.size == destination.strides[0]
    width = 1 if is_bias else BLOCK // source.dtype.itemsize
    out, defined = destination.corner(rows, -(-columns // width) * width).access()
    out[:, :columns], out[:, columns:], defined[...] = _fetch(core, source), 0, True


def store(core: ActiveCore, source: MemRef, destination: MemRef, relu: bool = False) -> None:
    (values, defined), (out, marks) = source.rows(), destination.rows()
    _require_defined(defined, source)
    note_write(core, marks)
    out[...] = np.maximum(values, 0) if relu else values
    core.bytes_written += out.nbytes


def fixpipe(core: ActiveCore, source: MemRef, destination: MemRef, relu: bool = False) -> None:
    store(core, source.corner(*destination.sizes), destination, relu)


def copy(_: ActiveCore, source: Operand, destination: MemRef) -> None:
    out, defined = destination.rows()
    out[...], defined[...] = _lanes(source)


def unary(_: ActiveCore, source: MemRef, destination: MemRef, function: str) -> None:
    (values, known), (out, defined) = source.rows(), destination.rows()
    FUNCTIONS[function](values, out=out)
    defined[...] = known


def binary(_: ActiveCore, lhs: MemRef, rhs: Operand, destination: MemRef, function: str) -> None:
    (left, left_known), (right, right_known) = _lanes(lhs), _lanes(rhs)
    out, defined = destination.rows()
    known = left_known & right_known if isinstance(rhs, MemRef) else left_known
    if left.dtype == np.bool_:
        decisive = function == "or"
        known |= (left_known & (left == decisive)) | (right_known & (right == decisive))
    FUNCTIONS[function](left, right, out=out)
    defined[...] = known


def select(
    _: ActiveCore, mask: MemRef, chosen: Operand, other: Operand, destination: MemRef
) -> None:
    (bits, bits_known), (out, defined) = mask.rows(), destination.rows()
    (left, left_known), (right, right_known) = _lanes(chosen), _lanes(other)
    known = bits_known & ((bits & left_known) | (~bits & right_known))
    out[...], defined[...] = np.where(bits, left, right), known


def cast(_: ActiveCore, source: MemRef, destination: MemRef, rounding: str) -> None:
    (values, known), (out, defined) = source.rows(), destination.rows()
    if values.dtype == out.dtype:
        values = ROUNDINGS[rounding](values)
    elif values.dtype.kind == "f" and out.dtype.kind in "iu":
        values = _saturated(ROUNDINGS[rounding](values), out.dtype)
    out[...], defined[...] = values, known


def _saturated(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(dtype)
    result = values.astype(dtype)
    result[values >= limits.max] = limits.max
    result[values <= limits.min] = limits.min
    result[np.isnan(values)] = 0
    return result


def arange(_: ActiveCore, start: int, step: int, destination: MemRef) -> None:
    out, defined = destination.rows()
    out[...], defined[...] = start + step * np.arange(out.size), True


def gather(_: ActiveCore, source: MemRef, indices: MemRef, destination: MemRef) -> None:
    (values, known), (out, defined) = source.access(), destination.rows()
    places, places_known = indices.rows()
    _require_defined(places_known, indices)
    if places.view(np.uint32).max() >= values.size:
        raise Fault(f"out of bounds: indices {places.min()} to {places.max()} into {source}")
    out[...], defined[...] = values.take(places), known.take(places)


def transpose(_: ActiveCore, source: MemRef, destination: MemRef) -> None:
    (values, known), (out, defined) = source.rows(), destination.rows()
    out[...], defined[...] = values.T, known.T


def reduce(_: ActiveCore, source: MemRef, destination: MemRef, function: str, dim: int) -> None:
    (values, known), (out, defined) = source.rows(), _lanes(destination)
    if not values.size:
        raise Fault(f"out of bounds: {source} is empty")
    out[...] = (
        _in_halves(FUNCTIONS[function], values)
        if dim == 0 and values.ndim > 1
        else (FUNCTIONS[function].reduce(values, dim, values.dtype, keepdims=True))
    )
    defined[...] = known.all(dim, keepdims=True)


def _in_halves(function: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """Fold rows onto each other as the chip does, which keeps the error of a long sum small."""
    while len(rows) > 1:
        half = len(rows) // 2
        folded = function(rows[:half], rows[half : 2 * half])
        if len(rows) % 2:
            function(folded[0], rows[-1], out=folded[0])
        rows = folded
    return rows


def scan(_: ActiveCore, source: MemRef, destination: MemRef, function: str, dim: int) -> None:
    (values, known), (out, defined) = source.rows(), destination.rows()
    out[...] = FUNCTIONS[function].accumulate(values, dim, values.dtype)
    defined[...] = np.logical_and.accumulate(known, dim)


def sort(_: ActiveCore, source: MemRef, destination: MemRef) -> None:
    (values, known), (out, defined) = source.rows(), destination.rows()
    _require_defined(known, source)
    sizes, limits = np.abs(values), np.finfo(values.dtype)
    if not (is_normal := (sizes >= limits.smallest_normal) & (sizes <= limits.max)).all():
        raise Fault(f"unspecified order: {source} holds {values[~is_normal][0]}")
    out[...], defined[...] = np.sort(values)[::-1], True


def matmul(
    _: ActiveCore, lhs: MemRef, rhs: MemRef, first: bool, m: int, k: int, n: int, *rest: Any
) -> None:
    *bias, destination, transposed = rest

    def corner(view: MemRef, rows: int, columns: int, flip: bool) -> tuple[np.ndarray, np.ndarray]:
        values, known = (array.T if flip else array for array in view.rows())
        if not (0 < rows <= values.shape[0] and 0 < columns <= values.shape[1]):
            raise Fault(f"out of bounds: {view} holds no {rows}x{columns} matrix")
        return values[:rows, :columns], known[:rows, :columns]

    left, left_known = corner(lhs, m, k, transposed[0])
    right, right_known = corner(rhs, k, n, transposed[1])
    out, defined = corner(destination, m, n, False)
    if first:
        destination.storage.marks.fill(False)  # the library works on all the accumulator's rows
        out[...], defined[...] = corner(bias[0], 1, n, False) if bias else (0, True)
    out += (_widened(left) @ _widened(right)).astype(out.dtype, copy=False)
    if not (left_known.all() and right_known.all()):
        defined &= np.outer(left_known.all(1), right_known.all(0))


def _widened(matrix: np.ndarray) -> np.ndarray:
    """As a type that BLAS multiplies. In float64, sums of products of bytes are exact."""
    return matrix.astype(np.float64 if matrix.dtype == np.int8 else np.float32, copy=False)


def read_element(core: ActiveCore, view: MemRef, position: int) -> Any:
    values, marks = view.access()
    _require_inside(view, position)
    if view.storage.space is MemorySpace.GLOBAL:
        note_scalar_read(core, view, marks[position : position + 1])
        core.bytes_read += values.itemsize
    elif not marks[position]:
        raise Fault(f"read of uninitialized scratchpad: element {position} of {view} is undefined")
    return values[position]


def write_element(_: ActiveCore, value: Any, view: MemRef, position: int) -> None:
    if view.storage.space is not MemorySpace.UNIFIED:
        raise Fault("race: the scalar unit's writes to global memory are not coherent")
    values, defined = view.access()
    _require_inside(view, position)
    values[position], defined[position] = value, True


def _require_inside(view: MemRef, position: int) -> None:
    if not 0 <= position < view.sizes[0]:
        raise Fault(f"out of bounds: element {position} of {view}")


INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    "ascend.load": load,
    "ascend.load_matrix": load_matrix,
    "ascend.store": store,
    "ascend.fixpipe": fixpipe,
    "ascend.copy": copy,
    "ascend.broadcast": copy,
    "ascend.unary": unary,
    "ascend.binary": binary,
    "ascend.compare": binary,
    "ascend.select": select,
    "ascend.cast": cast,
    "ascend.arange": arange,
    "ascend.gather": gather,
    "ascend.transpose": transpose,
    "ascend.reduce": reduce,
    "ascend.scan": scan,
    "ascend.sort": sort,
    "ascend.matmul": matmul,
    "memref.load": read_element,
    "memref.store": write_element,
}
