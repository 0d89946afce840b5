"""Overhears the comparisons that a model makes of its dynamic sizes while it is traced.

Tracing takes each size to be 2 or more, so it answers `tokens > 1` without recording a guard.
"""

import contextlib
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

Relation = Callable[[Any, Any], Any]
Listener = Callable[[Relation, Any, Any], bool | None]
"""Takes a relation and its two sides. It may return an answer for the model to get instead."""

_RELATIONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = _TORCH + "nn" + os.sep


@contextlib.contextmanager
def overheard(listener: Listener) -> Iterator[None]:
    """Only this thread's are heard, and not those inside torch's ops. Hold the tracing lock."""
    thread = threading.get_ident()

    def replacement(original: Callable[..., Any], relation: Relation) -> Callable[..., Any]:
        def compare(number: Any, *other: Any) -> Any:
            file = sys._getframe(1).f_code.co_filename
            is_models = not file.startswith(_TORCH) or file.startswith(_LAYERS)
            right = other[0] if other else 0
            is_number = isinstance(right, int | float | torch.SymInt | torch.SymFloat)
            is_heard = is_models and is_number and threading.get_ident() == thread
            answer = listener(relation, number, right) if is_heard else None
            return original(number, *other) if answer is None else answer

        return compare

    methods = {f"__{each.__name__}__": each for each in _RELATIONS} | {"__bool__": operator.ne}
    with contextlib.ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat):
            for name, relation in methods.items():
                method = replacement(getattr(kind, name), relation)
                stack.enter_context(mock.patch.object(kind, name, method))
        yield
