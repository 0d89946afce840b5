"""Caches that last for one compile. They hold its shapes, which the next one seldom has."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Cached = TypeVar("Cached", bound=Callable[..., Any])

_clearers: list[Callable[[], None]] = []


def cached_for_a_compile(function: Cached) -> Cached:
    cached = functools.lru_cache(maxsize=1 << 15)(function)
    _clearers.append(cached.cache_clear)
    return cast(Cached, cached)


def end_compile() -> None:
    """One that is still running on another thread only computes some values again."""
    for clear in _clearers:
        clear()
