"""Compile one region of a graph to a function."""

from collections.abc import Callable
from typing import Any

import torch

from npucc import compiler
from npucc.capture import Captured
from npucc.dialects.context import context
from npucc.dialects.targets import Target
from npucc.runtime.calls import calls_by_size
from npucc.runtime.executors import executor_for
from npucc.tensors import Tensors


def compile_region(captured: Captured, target: Target) -> Callable[..., tuple[Any, ...]]:
    """A `Call` that takes the graph's tensors, and then its free sizes."""
    if target.architecture:
        target = target.set(cores=torch.get_num_threads())
    with captured.module.context, context():  # loading the dialects takes 8 ms, so do it once
        imported = compiler.import_graph(captured)
        graph = compiler.optimize(imported, target)
        plan = compiler.compile_graph(graph, target, compiler.sizes_of(captured))
    call_at = calls_by_size(executor_for(compiler.with_shapes_of(imported, plan), {}), Tensors())
    if not plan.free_sizes:
        return call_at(())
    tensors = len(plan.inputs)
    return lambda *arguments: call_at(arguments[tensors:])(*arguments[:tensors])
