"""Compares a program with eager torch, and finds the first kernel that differs."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter, Node
from torch.utils._pytree import tree_leaves

from npucc.aot import exporting, provenance
from npucc.program import Program
from npucc.runtime.plan import Origin
from npucc.runtime.progress import Progress, silently
from npucc.runtime.signature import Signature
from npucc.tensors import Tensors
from npucc.tools.comparison import Comparison, KernelComparison, Report, compare
from npucc.tools.stepping import Stepper

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def check(
    program: Program,
    model: exporting.Model,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    progress: Progress = silently,
) -> Report:
    """Run `program` and `model` on the same arguments, and change none of the three.

    The report passes if the results, mutated inputs and mutated buffers all match, each element
    to within `tolerance * (|eager's| + mean |eager's|)`. The default tolerance goes by dtype.
    """
    arguments = _as_exported(program.signature, exporting.as_tuple(args), kwargs or {})
    eager = model.module() if isinstance(model, ExportedProgram) else model
    state = {name: operator.attrgetter(name)(eager) for name in program.signature.state}
    twin = Program(program.artifact, program.device)
    for name, buffer in twin.buffers.items():
        np.copyto(buffer, Tensors().as_numpy(state[name]))
    with torch.no_grad():
        stepper = Stepper(twin, *arguments)
        if not isinstance(model, ExportedProgram):
            model = exporting.export(model, *arguments)
        expected = _eager_values(program, exporting.functional(model), arguments)
        kernels = tuple(_kernels(twin, stepper, expected, tolerance, progress))
        outputs = tuple(_outputs(twin, eager, state, arguments, tolerance))
    return Report(outputs, kernels)


def _as_exported(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """As tensors, and by position or by name just as when the model was exported."""
    given = exporting.as_tensors(signature.by_name(args, kwargs))
    names = signature.parameters.keys
    by_position, by_name = names[: signature.positional], names[signature.positional :]
    return tuple(given[name] for name in by_position), {name: given[name] for name in by_name}


def _outputs(
    program: Program,
    eager: Callable[..., Any],
    state: Mapping[str, torch.Tensor],
    arguments: Arguments,
    tolerance: float | None,
) -> Iterator[Comparison]:
    signature, plan = program.signature, program.plan
    ours, theirs = exporting.copied(arguments), exporting.copied(arguments)
    got = signature.result.values(program(*ours[0], **ours[1]))
    before = exporting.copied(dict(state))
    try:
        expected = exporting.copied(tree_leaves(eager(*theirs[0], **theirs[1])))
        their_inputs = [*signature.flatten(*theirs)[0], *exporting.copied(list(state.values()))]
    finally:
        for name, buffer in state.items():
            buffer.copy_(before[name])
    if len(got) != len(expected):
        yield compare("number of results", len(got), len(expected), tolerance)
    for (name, _), our, their in zip(signature.result_names(), got, expected):
        yield compare(name, our, their, tolerance)
    our_inputs = [*signature.flatten(*ours)[0], *program.buffers.values()]
    mutated = {position for position, _ in signature.mutations}
    for position, (our, their) in enumerate(zip(our_inputs, their_inputs)):
        comparison = compare(plan.buffers[plan.inputs[position]].name, our, their, tolerance)
        if position in mutated or not comparison.passed:
            yield comparison


def _eager_values(
    program: Program, exported: ExportedProgram, arguments: Arguments
) -> dict[str, tuple[Origin, torch.Tensor]]:
    """Eager's value for each tensor that the program keeps in memory, by its key."""
    wanted = {buffer.value for buffer in program.plan.buffers}
    keys = provenance.value_keys(exported.graph)
    values = {}

    class Recorder(Interpreter):
        def run_node(self, node: Node) -> Any:
            value = super().run_node(node)
            if keys.get(node) in wanted:
                values[keys[node]] = provenance.origin(node), value
            return value

    given = iter(program.signature.parameters.values(program.signature.by_name(*arguments)))
    inputs = [
        next(given) if spec.kind == InputKind.USER_INPUT else exporting.weight(exported, spec)
        for spec in exported.graph_signature.input_specs
    ]
    Recorder(exported.graph_module).run(*inputs)
    return values


def _kernels(
    program: Program,
    stepper: Stepper,
    expected: Mapping[str, tuple[Origin, torch.Tensor]],
    tolerance: float | None,
    progress: Progress,
) -> Iterator[KernelComparison]:
    plan = program.plan
    for launch in progress(plan.launches, "checking"):
        program.executor.launch(launch.kernel, stepper.buffers(launch), stepper.layout.sizes)
        name, rows = plan.kernels[launch.kernel].name, []
        for buffer in launch.results:
            got, key = stepper.array(buffer), plan.buffers[buffer].value
            if key in expected and got.size == expected[key][1].numel():
                origin, value = expected[key]
                comparison = compare(name, got.reshape(value.shape), value, tolerance)
                rows.append(KernelComparison(name, origin, comparison))
        last = launch.origins[-1] if launch.origins else Origin("", "", "")
        yield from rows or [KernelComparison(name, last, None)]
