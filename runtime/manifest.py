"""Turns frozen dataclasses into JSON and back, guided by their annotations."""

import dataclasses
import functools
import json
import typing
from collections.abc import Callable
from typing import Any, TypeVar

Described = TypeVar("Described")


def dumps(value: Any) -> bytes:
    return json.dumps(dataclasses.asdict(value), separators=(",", ":"), sort_keys=True).encode()


def loads(kind: type[Described], text: bytes) -> Described:
    return _reader(typing.cast(Any, kind))(json.loads(text))


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return lambda data: kind(**{name: _reader(hints[name])(data[name]) for name in data})
    if typing.get_args(kind)[1:] == (type(None),):
        read_present = _reader(typing.get_args(kind)[0])
        return lambda data: None if data is None else read_present(data)
    if typing.get_origin(kind) is tuple:
        read_item = _reader(typing.get_args(kind)[0])
        return lambda data: tuple(map(read_item, data))
    return lambda data: data
