"""Has kernels write an argument where its example lies, gaps and all, and not in a dense copy."""

from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from npucc.aot import layouts
from npucc.capture import nodes
from npucc.runtime.overlap import may_repeat
from npucc.torch_internals.symbols import statically_known_true


def keep_written_strides(
    original: ExportedProgram, exported: ExportedProgram, example: Any
) -> None:
    """`exported` is `original` as a functional graph, traced on dense arguments.

    Its ops mean the same for any strides, so only its placeholders need to know.
    `example` has the positional and the keyword arguments of a call, if there is one.
    """
    specs = exported.graph_signature
    mutations = (x for x in specs.output_specs if x.kind == OutputKind.USER_INPUT_MUTATION)
    if not (written := {spec.target for spec in mutations}) or example is None:
        return
    inputs = zip(exported.graph.find_nodes(op="placeholder"), specs.input_specs)
    arguments = [node for node, spec in inputs if spec.kind == InputKind.USER_INPUT]
    pinned = layouts.pinned(original, list(map(nodes.value, arguments)))
    examples = exported.call_spec.in_spec.flatten_up_to(example)
    for position, (node, value) in enumerate(zip(arguments, examples, strict=True)):
        if node.name in written and position not in pinned and (strides := _strides_of(value)):
            node.meta[nodes.STRIDES] = _at_any_size(nodes.value(node).shape, value.shape, strides)


def _strides_of(array: torch.Tensor | np.ndarray) -> list[int] | None:
    """In elements, if kernels can write it through them."""
    if isinstance(array, torch.Tensor):
        strides, is_dense = list(array.stride()), array.is_contiguous()
    elif any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return None
    else:
        strides = [stride // array.itemsize for stride in array.strides]
        is_dense = array.flags.c_contiguous
    return None if is_dense or may_repeat(array.shape, strides) else strides


def _at_any_size(sizes: Any, example_sizes: Any, example_strides: list[int]) -> list[Any]:
    """Strides that are the example's at its sizes, and repeat no element at any other.

    One that leaves room for the largest sizes stays as it is, as in the start of a longer cache.
    The others grow with the axes inside them.
    """
    strides: list[Any] = list(example_strides)
    reach, step, example_step = 1, 1, 1
    for stride, axis in sorted((stride, axis) for axis, stride in enumerate(example_strides)):
        if example_sizes[axis] == 1:
            continue
        if stride == example_step or not statically_known_true(reach <= stride):
            times, gap = divmod(max(stride, example_step), example_step)
            strides[axis] = step * times + gap
        reach += strides[axis] * (sizes[axis] - 1)
        step, example_step = strides[axis] * sizes[axis], stride * example_sizes[axis]
    return strides
