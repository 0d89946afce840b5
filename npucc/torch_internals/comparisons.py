"""Overhears what a model asks about dynamic sizes and about layouts while it is traced.

Tracing takes each size to be 2 or more, so it answers `tokens > 1` without recording a guard. Nor
does an exported graph show that the model asked `x.is_contiguous()`.
"""

import contextlib
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses import FakeTensor

from npucc.torch_internals.dispatcher import without_modes

Relation = Callable[[Any, Any], Any]
Listener = Callable[[Relation, Any, Any], bool | None]
"""Takes a relation and its two sides. It may return an answer for the model to get instead."""

_RELATIONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = _TORCH + "nn" + os.sep
_DYNAMO = _TORCH + "_dynamo" + os.sep


@contextlib.contextmanager
def overheard(listener: Listener) -> Iterator[None]:
    """Only this thread's are heard, and not those inside torch's ops. Hold the tracing lock."""
    thread, a_body_asked = threading.get_ident(), False

    def is_for_model(code: CodeType) -> bool:
        """Dynamo interprets the bodies of branches and loops with symbols of its own. If one asks
        about those, only Dynamo's guard that each size is 2 or more shows which they stand for."""
        nonlocal a_body_asked
        file, name = code.co_filename, code.co_qualname
        if file.startswith(_DYNAMO) and name.partition(".")[0] in ("run_node", "generic_jump"):
            a_body_asked = True
        if name == "___make_guard_fn.<locals>.guard":
            return a_body_asked
        return not file.startswith(_TORCH) or file.startswith(_LAYERS)

    def replacement(original: Callable[..., Any], relation: Relation) -> Callable[..., Any]:
        def compare(number: Any, *other: Any) -> Any:
            is_models = threading.get_ident() == thread and is_for_model(sys._getframe(1).f_code)
            right = other[0] if other else 0
            is_number = isinstance(right, int | float | torch.SymInt | torch.SymFloat)
            is_heard = is_models and is_number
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


class Question(NamedTuple):
    """A call of a tensor's `method`, and the `place` in the model's code that made it."""

    place: tuple[Any, int]
    method: str
    ask: Callable[[torch.Tensor], Any]


@contextlib.contextmanager
def layouts_overheard(listener: Callable[[Question, torch.Tensor], Any]) -> Iterator[None]:
    """As `overheard` does. The model gets the listener's answer unless that is None."""
    thread = threading.get_ident()

    def replacement(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            caller, answer = sys._getframe(1), None
            if is_models(caller):
                place = caller.f_code, caller.f_lasti
                question = Question(place, name, lambda x: original(x, *args, **kwargs))
                answer = listener(question, tensor)
            return original(tensor, *args, **kwargs) if answer is None else answer

        return method

    def contiguous(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
        """The method leaves no op in the graph if it has nothing to do in this layout."""
        is_heard = is_models(sys._getframe(1))
        function: Any = torch.ops.aten.contiguous.default if is_heard else torch.Tensor.contiguous
        return function(tensor, **options)

    def is_models(caller: FrameType) -> bool:
        code = caller.f_code  # a mode only passes on a call that has been heard
        is_torchs = code.co_filename.startswith(_TORCH) or code.co_name == "__torch_function__"
        return not is_torchs and threading.get_ident() == thread

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(FakeTensor, "contiguous", contiguous))
        for name in ("is_contiguous", "stride", "storage_offset", "dim_order"):
            method = replacement(name, getattr(FakeTensor, name))
            stack.enter_context(mock.patch.object(FakeTensor, name, method))
        yield


def make_contiguous(fake: torch.Tensor) -> None:
    """Change a traced tensor's strides without leaving an op in the graph."""
    with without_modes(), torch._C.DisableTorchFunction():
        fake.data = fake.new_empty(fake.shape)
