"""Puts back whatever running a model changes in it."""

import contextlib
import functools
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from npucc.runtime.errors import InputError
from npucc.tensors import Tensors


@contextlib.contextmanager
def preserved(model: Any) -> Iterator[None]:
    """Restore the model's tensors, attributes and containers, and the random generators.

    A copy of the model would not do: a function may close over a module, and not all can be copied.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for part in _parts(model):
            if restore := _restorer(part):
                stack.callback(restore)
        yield


def _parts(model: Any) -> Iterator[Any]:
    """Every object that the model holds, but for the insides of Python's own, such as loggers."""
    seen, pending = {}, [model]
    while pending:
        part = pending.pop()
        if id(part) in seen or isinstance(part, type | ModuleType):
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, dict | list | tuple | set | deque):
            pending += part.values() if isinstance(part, dict) else part
        elif isinstance(part, MethodType):
            pending += [part.__self__, part.__func__]
        elif isinstance(part, functools.partial):
            pending += [part.func, part.args, part.keywords]
        elif isinstance(part, FunctionType):
            pending += _named_by(part)
        elif not isinstance(part, torch.Tensor) and _is_users(part):
            pending.append(getattr(part, "__dict__", None))


def _is_users(part: Any) -> bool:
    package = str(type(part).__module__).partition(".")[0]
    if package == "torch":
        return isinstance(part, torch.nn.Module)
    return package not in sys.stdlib_module_names or isinstance(part, SimpleNamespace)


def _named_by(function: FunctionType) -> Iterator[Any]:
    """What it closes over, and the modules and tensors among the globals that it names."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            yield cell.cell_contents
    yield function.__defaults__
    for value in map(function.__globals__.get, function.__code__.co_names):
        is_helper = isinstance(value, FunctionType) and value.__globals__ is function.__globals__
        if is_helper or isinstance(value, torch.nn.Module | torch.Tensor):
            yield value


def _restorer(part: Any) -> Callable[[], object] | None:
    if isinstance(part, torch.Generator):
        return functools.partial(part.set_state, part.get_state())
    if isinstance(part, dict | list | set | deque):
        return functools.partial(_refill, part, _contents(part))
    if isinstance(part, torch.Tensor):
        with contextlib.suppress(InputError):  # it has no memory of its own
            Tensors().dtype_of("", part)
            return functools.partial(_rewrite, part, part.data, part.detach().clone())
    return None


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, before: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(before, before[len(before) // 2 :]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(before)


def _rewrite(tensor: torch.Tensor, memory: torch.Tensor, before: torch.Tensor) -> None:
    """Writes only what changed, since weights may lie in a read-only mapping."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if not tensor.is_set_to(memory):
            tensor.data = memory
        if not torch.equal(memory, before):
            memory.copy_(before)
