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
"""Takes one array for each of a plan's inputs, and returns one for each output.

That is a fresh array, or else the very input that was written in place. Either all such inputs are
written, or all are left as they were and the caller gets copies with the new values.
"""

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
    positions = {buffer: position for position, buffer in enumerate(plan.inputs)}
    sources = [positions.get(buffer) for buffer in plan.outputs]
    written = [position for position in sources if position is not None]
    run = executor.bind(layout, arrays.address_of)
    accepts: Callable[..., bool] = _accept_nothing
    is_profiled, note_writes = arrays.is_profiled, arrays.note_writes
    profiled = functools.cache(lambda: executor.bind(layout, arrays.address_of, arrays.span))

    def conformed(given: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal accepts
        for position in written:
            arrays.require_writable(forms[position].name or "an input", given[position])
        inputs = [arrays.conformed(*pair) for pair in zip(given, forms, strict=True)]
        if any(inputs[position] is not given[position] for position in written):
            for position in (each for each in written if inputs[each] is given[each]):
                inputs[position] = arrays.copied(given[position], forms[position])
        accepts = arrays.guard(inputs, written)
        return tuple(inputs)

    def npucc_call(*inputs: Any) -> tuple[Any, ...]:
        if not accepts(*inputs):
            inputs = conformed(inputs)
        outputs = (*map(call, allocators),)
        (profiled() if is_profiled() else run)(*inputs + outputs)
        return outputs

    def npucc_call_in_place(*inputs: Any) -> tuple[Any, ...]:
        if not accepts(*inputs):
            inputs = conformed(inputs)
        outputs = [fresh() if n is None else inputs[n] for n, fresh in zip(sources, allocators)]
        note_writes(map(inputs.__getitem__, written))
        (profiled() if is_profiled() else run)(*inputs, *outputs)
        return tuple(outputs)

    return npucc_call_in_place if written else npucc_call


def _accept_nothing(*inputs: Any) -> bool:
    return False
