"""Compile one region of a graph to a function."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from npucc.capture import Captured
from npucc.compiler.driver import compile_to_plan
from npucc.dialects.targets import Target
from npucc.runtime.calls import calls_by_size
from npucc.runtime.executors import executor_for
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
    plan, constants = compile_to_plan(captured, target)
    call_at = calls_by_size(executor_for(plan, constants), Tensors())
    if not plan.free_sizes:
        return call_at(())
    tensors = len(plan.inputs)
    return lambda *arguments: call_at(arguments[tensors:])(*arguments[:tensors])
