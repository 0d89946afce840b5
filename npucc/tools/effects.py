"""What a call returns and leaves in its arguments and buffers, in a program and in eager."""

import contextlib
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx import Node

from npucc.aot import exporting
from npucc.method import Method
from npucc.runtime.errors import InputError
from npucc.runtime.signature import GENERATOR, Signature
from npucc.tensors import Tensors
from npucc.tools.comparison import Comparison, compare
from npucc.tools.kernel_results import Comparing
from npucc.torch_internals.pytree import tree_map_only

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class CallEffects(NamedTuple):
    """What one call returned, and what its array arguments and buffers held afterwards."""

    result: Any
    inputs: list[torch.Tensor]
    buffers: Mapping[str, Any]


def with_buffers_of(model: Callable[..., Any], method: Method) -> Method:
    """A copy that starts where the model is, however often either has been called."""
    twin = method.on(method.state.copy())
    twin.state.seed(0)  # as the generator of an exported program starts
    for name, ours in twin.buffers.items():
        theirs = _attribute(model, name)
        if not isinstance(theirs, torch.Tensor):
            raise InputError(f"the program has a buffer {name}, but the model has none")
        found = Tensors().dtype_of(name, theirs), tuple(theirs.shape)
        if found != (expected := (ours.dtype.name, ours.shape)):
            raise InputError(f"{name} is {expected} in the program, but {found} in the model")
        np.copyto(ours, Tensors().as_numpy(theirs))
    return twin


def _attribute(model: Any, name: str) -> Any:
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(name)(model)


def eager_effects(
    model: Callable[..., Any], signature: Signature, arguments: Arguments
) -> CallEffects:
    """Its buffers are the program's, and any other that the call changed."""
    before = exporting.copied(
        dict(model.named_buffers()) if isinstance(model, torch.nn.Module) else {}
    )
    result = model(*arguments[0], **arguments[1])
    result = tree_map_only(deque, list, result, is_leaf=lambda part: isinstance(part, deque))
    changed = [
        name
        for name in before
        if not compare(name, _attribute(model, name), before[name], 0).passed
    ]
    buffers = {name: _attribute(model, name) for name in (*signature.state, *changed)}
    shared = {id(buffers[name]) for name in signature.state}  # one buffer may have several names
    buffers = {
        name: each
        for name, each in buffers.items()
        if name != GENERATOR and (name in signature.state or id(each) not in shared)
    }
    return CallEffects(
        exporting.copied(result), signature.flatten(*arguments)[0], exporting.copied(buffers)
    )


def noise_in_effects(
    exported: ExportedProgram, noises: Mapping[Node, torch.Tensor]
) -> tuple[list[Any], dict[Any, Any]]:
    """Eager's rounding in each leaf of the result, and in what it mutates: by position or name."""
    signature = exported.graph_signature
    user = [
        spec.arg.name
        for spec in signature.input_specs
        if spec.kind == InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument)
    ]
    results, mutated = [], {}
    values: Any = exported.graph.output_node().args[0]
    for value, spec in zip(values, signature.output_specs):
        noise = noises.get(value)
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(noise)
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            mutated[user.index(str(spec.target))] = noise
        else:
            mutated[spec.target] = noise
    return results, mutated


def compare_effects(
    method: Method,
    ours: CallEffects,
    theirs: CallEffects,
    result_noise: Sequence[Any],
    mutation_noise: Mapping[int | str, Any],
    comparing: Comparing,
) -> Iterator[Comparison]:
    signature, plan = method.signature, method.plan
    try:
        expected = signature.result.values(theirs.result, "the model's result")
    except InputError as error:
        yield Comparison.mismatch(str(error))
    else:
        noises = itertools.chain(result_noise, itertools.repeat(None))
        pairs = zip(signature.result.values(ours.result), expected, noises)
        for (name, _), (our, their, noise) in zip(signature.result_names(), pairs):
            yield comparing(name, our, their, noise)
    mutated = {position for position, _ in signature.mutations}
    for position, (our, their) in enumerate(zip(ours.inputs, theirs.inputs)):
        name = plan.buffers[plan.inputs[position]].name
        comparison = comparing(name, our, their, mutation_noise.get(position))
        if position in mutated or not comparison.passed:
            yield comparison
    for name, their in theirs.buffers.items():
        if name in ours.buffers:
            yield comparing(name, ours.buffers[name], their, mutation_noise.get(name))
        else:
            yield Comparison.mismatch(f"{name}, which only the model mutates")
