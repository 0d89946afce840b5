"""Native builtins that look at tensors, in a tenth of the time that their Python methods take.

They go through the C functions that torch exports for AOTInductor. Those do not give a tensor's
dispatch keys, so their place is found by looking at some known tensors.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir

from npucc.runtime.native import ndarrays
from npucc.runtime.native.emitter import WORD_BYTES, Emitter
from npucc.runtime.native.objects import METH_FASTCALL, METH_O, TYPE, builtin, linked_forever
from npucc.torch_internals import relying_on
from npucc.torch_internals.dispatcher import as_at_top_level
from npucc.torch_internals.untraced import untraced

_GETTERS = "data_ptr", "dtype", "dim", "sizes", "strides", "storage_size", "storage_offset"
_MOST_KEY_WORD = 22  # a TensorImpl is longer than this

_Pattern = IntEnum("_Pattern", "TYPE KEYS DTYPE ITEMSIZE SPAN RANK", start=0)
_Range = IntEnum("_Range", "START END IS_WRITTEN", start=0)

with relying_on("C functions for tensors"):
    _library = ctypes.CDLL(torch._C.__file__)
    _FUNCTIONS = {name: getattr(_library, f"aoti_torch_get_{name}") for name in _GETTERS}
    _FUNCTIONS["itemsize"] = _library.aoti_torch_dtype_element_size
    _dispatch_keys = torch._C._dispatch_keys


class TensorBuiltins(NamedTuple):
    address: Callable[[Any], int]
    """The data pointer of what must be a tensor with a storage."""
    match: Callable[..., bool]
    """Takes `pattern_of(tensors, spans)`, and then as many values as it has tensors."""
    apart: Callable[..., bool]
    """apart(written, *values): whether they are numbers and plain CPU tensors, and no address range
    at a position in `written` meets another."""


class _Places(NamedTuple):
    tensor: int
    """The word of a Python tensor that is its `at::Tensor`, a pointer to its `TensorImpl`."""
    keys: int
    """The word of that which holds the dispatch keys."""
    plain_keys: tuple[int, ...]


@functools.cache
@untraced
def builtins() -> TensorBuiltins:
    module = ir.Module("npucc_tensors")
    _emit_address(Emitter(module, "tensor_address", 2))
    _emit_match(Emitter(module, "tensors_match", 3))
    _emit_is_later(Emitter(module, "is_later", 2))
    _emit_apart(Emitter(module, "tensors_apart", 3))
    functions = linked_forever(module, "tensor_address", "tensors_match", "tensors_apart")
    return TensorBuiltins(*map(builtin, functions, (METH_O, METH_FASTCALL, METH_FASTCALL)))


@untraced
def pattern_of(tensors: Sequence[torch.Tensor], spans: Sequence[int]) -> tuple[np.ndarray, object]:
    """Words for their types, keys, dtypes and layouts, and the objects that those point to.

    A match also has its span of bytes inside its storage, which can be freed under a tensor.
    """
    words: list[int] = []
    for x, span in zip(tensors, spans, strict=True):
        handle, dtype = ctypes.c_void_p(id(x) + _places().tensor * WORD_BYTES), ctypes.c_int32()
        _FUNCTIONS["dtype"](handle, ctypes.byref(dtype))
        words += [id(type(x)), _keys(x), dtype.value, x.itemsize, span, x.ndim]
        words += [*x.shape, *x.stride()]
    return np.array([*words, 0], np.int64), list(map(type, tensors))


def _keys(x: torch.Tensor) -> int:
    return ctypes.c_int64(_dispatch_keys(x).raw_repr()).value


@functools.cache
def _places() -> _Places:
    def place(count: int, pairs: Sequence[tuple[int, int]]) -> int:
        for word in range(count):
            if all(
                ctypes.c_int64.from_address(at + word * WORD_BYTES).value == x for at, x in pairs
            ):
                return word
        raise AttributeError("a tensor's fields are not where they were")

    with as_at_top_level(), relying_on("layout of tensors"):
        samples = []
        for is_inference in (False, True):
            with torch.inference_mode(is_inference):
                samples.append(torch.empty(1, device="cpu"))
        words = torch.Tensor.__basicsize__ // WORD_BYTES
        tensor = place(words, [(id(x), x._cdata) for x in samples])
        keys = place(_MOST_KEY_WORD, [(x._cdata, _keys(x)) for x in samples])
        return _Places(tensor, keys, tuple(map(_keys, samples)))


def _call(f: Emitter, name: str, *arguments: ir.Value) -> ir.Value:
    address = ctypes.cast(_FUNCTIONS[name], ctypes.c_void_p).value
    assert address is not None
    return f.call(address, *arguments)


def _getter(f: Emitter) -> Callable[[str, ir.Value], ir.Value]:
    """None of these fails for a dense CPU tensor."""
    result = f.stack(1)

    def get(name: str, x: ir.Value) -> ir.Value:
        f.store(0, result)  # a dtype fills half of it
        _call(f, name, f.at(x, _places().tensor), result)
        return f.load(result)

    return get


def _keys_of(f: Emitter, x: ir.Value) -> ir.Value:
    return f.load(f.load(x, _places().tensor), _places().keys)


def _emit_address(f: Emitter) -> None:
    x, result = f.arguments[1], f.stack(1)
    status = f.c_int(_call(f, "data_ptr", f.at(x, _places().tensor), result))
    with f.when(f.compare(status, "!=", 0)):  # torch's own method raises the error
        f.ret(f.call("PyObject_CallOneArg", id(torch.Tensor.data_ptr), x))
    f.ret(f.call("PyLong_FromVoidPtr", f.load(result)))


def _emit_match(f: Emitter) -> None:
    get = _getter(f)
    with ndarrays.matching(f, _Pattern.RANK) as (x, pattern):
        f.require(f.load(x, TYPE), "==", f.load(pattern, _Pattern.TYPE))  # it may be no tensor
        f.require(_keys_of(f, x), "==", f.load(pattern, _Pattern.KEYS))
        f.require(get("dtype", x), "==", f.load(pattern, _Pattern.DTYPE))
        layout = get("dim", x), get("sizes", x), get("strides", x)
        ndarrays.require_layout(f, f.at(pattern, _Pattern.RANK), *layout)
        span = f.load(pattern, _Pattern.SPAN)
        with f.when(f.compare(span, "!=", 0)):
            start = f.mul(get("storage_offset", x), f.load(pattern, _Pattern.ITEMSIZE))
            f.require(get("storage_size", x), ">=", f.add(start, span))


def _emit_is_later(f: Emitter) -> None:
    first, second = (f.load(each, _Range.START) for each in f.arguments)
    f.ret(f.min(1, f.max(-1, f.sub(first, second))))


def _emit_apart(f: Emitter) -> None:
    _, objects, count = f.arguments
    get, written, count = _getter(f), f.load(objects, 0), f.sub(count, 1)
    ranges, last = f.stack(f.mul(count, len(_Range))), f.stack(1)

    def is_among(value: ir.Value, choices: Sequence[int]) -> ir.Value:
        found = (f.select(f.compare(value, "==", each), 1, 0) for each in choices)
        return functools.reduce(f.add, found)

    f.call("memset", ranges, 0, f.mul(count, len(_Range) * WORD_BYTES))
    with f.each(count) as position:
        x, entry = f.load(objects, f.add(position, 1)), f.at(ranges, f.mul(position, len(_Range)))
        with f.when(f.compare(is_among(f.load(x, TYPE), (id(int), id(float))), "==", 0)):
            f.require(is_among(f.load(x, TYPE), (id(torch.Tensor), id(torch.nn.Parameter))), ">", 0)
            f.require(is_among(_keys_of(f, x), _places().plain_keys), ">", 0)
            sizes, strides, start = get("sizes", x), get("strides", x), get("data_ptr", x)
            f.require(start, "!=", 0)
            f.store(0, last)
            with f.each(get("dim", x)) as axis:
                reach = f.mul(f.sub(f.load(sizes, axis), 1), f.load(strides, axis))
                f.store(f.add(f.load(last), reach), last)
            span = f.mul(f.add(f.load(last), 1), _call(f, "itemsize", get("dtype", x)))
            number = f.call("PyLong_FromLong", position)
            is_written = f.c_int(f.call("PySequence_Contains", written, number))
            f.call("Py_DecRef", number)
            for field, value in zip(_Range, (start, f.add(start, span), is_written)):
                f.store(value, entry, field)
    f.call("qsort", ranges, count, len(_Range) * WORD_BYTES, f.function("is_later", 2))
    ends = f.stack(2)  # the furthest so far of the ranges that are only read, and of the written
    f.call("memset", ends, 0, 2 * WORD_BYTES)
    with f.each(count) as position:
        entry = f.at(ranges, f.mul(position, len(_Range)))
        start, end, is_written = (f.load(entry, field) for field in _Range)
        f.require(start, ">=", f.max(f.load(ends, 1), f.mul(f.load(ends, 0), is_written)))
        f.store(f.max(end, f.load(ends, is_written)), ends, is_written)
    f.ret(f.call("PyBool_FromLong", 1))
