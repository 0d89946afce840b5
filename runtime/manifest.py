"""Turns frozen dataclasses into JSON values and back, guided by their annotations.

A format grows by `extension` fields. One that has its default is left out, so a release that lacks
it refuses only the files that use it.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

Described = TypeVar("Described")


class UnknownField(Exception):
    """A later release wrote it."""


def extension(default: Described) -> Described:
    return dataclasses.field(default=default, metadata={"extension": True})


def to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(to_json, value))
    if not dataclasses.is_dataclass(value):
        return value
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {f.name: to_json(x) for f, x in fields if not f.metadata or x != f.default}


def from_json(kind: type[Described], data: Any) -> Described:
    return _reader(typing.cast(Any, kind))(data)


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return functools.partial(_read_fields, kind, typing.get_type_hints(kind))
    if typing.get_args(kind)[1:] == (type(None),):
        read_present = _reader(typing.get_args(kind)[0])
        return lambda data: None if data is None else read_present(data)
    if typing.get_origin(kind) is tuple:
        read_item = _reader(typing.get_args(kind)[0])
        return lambda data: tuple(map(read_item, data))
    return lambda data: data


def _read_fields(kind: type, hints: dict[str, Any], data: dict[str, Any]) -> Any:
    if unknown := data.keys() - hints.keys():
        raise UnknownField(min(unknown))
    return kind(**{name: _reader(hints[name])(value) for name, value in data.items()})
