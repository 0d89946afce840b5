"""How long work reports its progress."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Progress(Protocol):
    def __call__(self, items: Sequence[Item], activity: str) -> Iterable[Item]: ...


def silently(items: Sequence[Item], activity: str) -> Iterable[Item]:
    return items
