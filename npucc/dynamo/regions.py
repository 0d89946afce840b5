"""Compile one region of a graph to a function."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from npucc.capture import Captured
from npucc.compiler.cache.pickles import made_by
from npucc.compiler.driver import compile_to_plan
from npucc.dialects.targets import Target
from npucc.runtime.calls import calls_by_size
from npucc.runtime.executors import executor_for
from npucc.runtime.plan import Plan
from npucc.tensors import Tensors


def parse_target(text: str) -> Target:
    """A CPU has as many cores as torch has threads, unless the text sets them."""
    target = Target.parse(text)
    if target.architecture and ",cores=" not in text:
        return _with_cores(target, torch.get_num_threads())
    return target


@functools.cache  # the npu device asks for each op
def _with_cores(target: Target, cores: int) -> Target:
    return target.set(cores=cores)


def compile_region(captured: Captured, target: Target) -> Callable[..., tuple[Any, ...]]:
    """A `Call` that takes the graph's tensors, and then its free sizes."""
    plan, _ = compile_to_plan(captured, target)
    return _function(plan)


def _function(plan: Plan) -> Callable[..., tuple[Any, ...]]:
    call_at, tensors = calls_by_size(executor_for(plan, {}), Tensors()), len(plan.inputs)

    def call_at_sizes(*arguments: Any) -> tuple[Any, ...]:
        return call_at(arguments[tensors:])(*arguments[:tensors])

    return made_by(call_at_sizes if plan.free_sizes else call_at(()), _function, plan)
