"""The quick path from a call's arrays to its results, shared by every interface."""

import functools
import weakref
from collections.abc import Callable
from operator import call
from typing import Any

from npucc.runtime.arrays import Arrays, Form
from npucc.runtime.executors import Executor
from npucc.runtime.memory import release_idle

Call = Callable[..., tuple[Any, ...]]
"""Takes one array for each of a plan's inputs, and returns a fresh one for each output."""

by_size = functools.lru_cache(maxsize=128)
"""Remembers what a function of the free sizes gave for the most recent ones."""


def calls_by_size(executor: Executor, arrays: Arrays) -> Callable[[tuple[int, ...]], Call]:
    """A function from the values of a plan's free sizes to its call at those sizes."""
    weakref.finalize(executor, release_idle).atexit = False
    return by_size(functools.partial(_call, executor, arrays))


def _call(executor: Executor, arrays: Arrays, free_sizes: tuple[int, ...]) -> Call:
    plan = executor.plan
    layout = plan.layout(free_sizes)
    forms = [Form.of(plan, layout, buffer) for buffer in plan.inputs]
    allocators = [arrays.allocator(Form.of(plan, layout, buffer)) for buffer in plan.outputs]
    run = executor.bind(layout, arrays.address_of)
    accepts: Callable[..., bool] = _accept_nothing

    def conformed(given: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal accepts
        inputs = tuple(arrays.conformed(*pair) for pair in zip(given, forms, strict=True))
        accepts = arrays.guard(inputs)
        return inputs

    def npucc_call(*inputs: Any) -> tuple[Any, ...]:
        if not accepts(*inputs):
            inputs = conformed(inputs)
        outputs = (*map(call, allocators),)
        run(*inputs + outputs)
        return outputs

    return npucc_call


def _accept_nothing(*inputs: Any) -> bool:
    return False
