"""`npucc.compile`."""

import functools
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec

from npucc import compiler
from npucc.aot import exporting, misuse, provenance
from npucc.aot.boundary import Boundary, plan_results
from npucc.aot.branches import Branches
from npucc.capture import Captured, capture, nodes
from npucc.dialects.graph import Graph
from npucc.dialects.targets import TARGETS, Target, host
from npucc.dialects.tensor import Tensor
from npucc.passes.backend import backend_of
from npucc.passes.memory.constants import split_constants
from npucc.program import Program
from npucc.runtime.arrays import Form
from npucc.runtime.artifact import Artifact
from npucc.runtime.errors import OptionError
from npucc.runtime.executors import executor_for
from npucc.runtime.expressions import Evaluator
from npucc.runtime.memory import aligned_bytes, aligned_copy, bytes_at
from npucc.runtime.plan import Plan
from npucc.runtime.progress import Progress, silently
from npucc.tensors import Tensors
from npucc.torch_internals.exported_programs import tracing_lock
from npucc.torch_internals.operators import ASSERT_WITH_MESSAGE


def compile(
    model: exporting.Model,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    target: str = "cpu",
    dynamic_shapes: Any = None,
    *,
    cpu: str | None = None,
    progress: Progress = silently,
) -> Program:
    """Compile a module or function for arguments like these, or compile an exported program.

    The program has its own copy of the weights. `dynamic_shapes` is as for `torch.export.export`.
    `cpu` builds for other machines than this, such as "x86-64-v3". An op that has no lowering
    raises `UnsupportedError`, which lists every such op with its source line.
    """
    args = exporting.as_tuple(args)
    misuse.check_call(model, args, kwargs, dynamic_shapes, progress)
    chosen = _target(target, cpu)
    with tracing_lock:
        branches = None
        if not isinstance(model, ExportedProgram):
            export = functools.partial(exporting.export, model, args, kwargs or {}, dynamic_shapes)
            branches = Branches(export)
            model = branches.exported
        exported = exporting.functional(model)
        _return_assertions(exported.graph)
        captured = capture(exported.graph, chosen, plan_results(exported))
        boundary = Boundary(model, exported, captured)
        conditions = boundary.conditions(branches)
    imported = compiler.import_graph(captured)
    position = {spec.arg.name: at for at, spec in enumerate(boundary.tensors)}

    def data_of(spec: InputSpec) -> np.ndarray:
        return _bytes_of(exporting.weight(exported, spec), imported.inputs[position[spec.arg.name]])

    weights = {position[spec.arg.name]: data_of(spec) for spec in boundary.weights}
    plan, constants = _compile_with_weights(captured, imported, weights, chosen, progress)
    plan = provenance.with_value_keys(plan, exported.graph)
    plan, signature = boundary.attach(plan, conditions)
    if packager := backend_of(chosen).packager:
        plan = pkgutil.resolve_name(packager)(plan)
    artifact = Artifact(plan, signature, constants, tuple(map(data_of, boundary.state)))
    return Program(artifact, result_spec=exported.call_spec.out_spec)


def _return_assertions(graph: torch.fx.Graph) -> None:
    """Make each assertion about data an extra result, since only those are computed."""
    assertions = graph.find_nodes(op="call_function", target=ASSERT_WITH_MESSAGE)
    for node in assertions:
        node.target = torch.ops.aten._functional_assert_async.msg
        node.args, node.meta["val"] = (*node.args, None), nodes.value(nodes.parent(node))
    results: Any = graph.output_node().args[0]
    graph.output_node().args = ((*results, *assertions),)


def _target(name: str, cpu: str | None) -> Target:
    if not isinstance(name, str):
        raise OptionError(f"the target is a name such as 'cpu' or 'ascend910b', not {name!r}")
    cpus = [name for name, each in TARGETS.items() if each.architecture == host().architecture]
    if cpu is not None and name != "cpu":
        raise OptionError(f"a CPU can be chosen only for the cpu target, not for {name}")
    try:
        target = Target.parse(cpu if cpu in cpus else name)
    except ValueError as error:
        raise OptionError(str(error)) from None
    if cpu not in (None, *cpus) or target.architecture not in ("", host().architecture):
        raise OptionError(f"this machine can build for {', '.join(cpus)}, not for {cpu or name}")
    return target


def _bytes_of(weight: torch.Tensor, traced: Tensor) -> np.ndarray:
    """A view of a weight's memory, which keeps it alive, laid out as it was traced."""
    buffer, values = compiler.buffer_of(traced), Evaluator(())
    shape, strides = values.each(buffer.shape), values.each(buffer.strides)
    form = Form(buffer.name, buffer.dtype, shape, strides, values[buffer.nbytes])
    weight = Tensors().conformed(weight, form)
    return bytes_at(weight.data_ptr(), form.nbytes, owner=weight)


def _compile_with_weights(
    captured: Captured,
    imported: Graph,
    weights: Mapping[int, np.ndarray],
    target: Target,
    progress: Progress,
) -> tuple[Plan, dict[int, np.ndarray]]:
    """The plan takes only the inputs whose positions are not in `weights`."""
    graph = compiler.optimize(imported, target, tuple(weights))
    data = {graph.inputs[position]: each for position, each in weights.items()}
    split = split_constants(graph, data)
    folded = _evaluate(split.once, data, progress)
    plan = compiler.compile_graph(split.calls, target, compiler.sizes_of(captured), progress)
    variables = tuple(each for at, each in enumerate(imported.inputs) if at not in weights)
    plan = replace(
        plan, inputs=plan.inputs[: len(variables)], constants=plan.inputs[len(variables) :]
    )
    constants = {
        buffer: folded[tensor] if tensor in folded else aligned_copy(data[tensor])
        for buffer, tensor in zip(plan.constants, split.constants, strict=True)
    }
    return compiler.with_shapes_of(replace(imported, inputs=variables), plan), constants


def _evaluate(
    graph: Graph, data: Mapping[Tensor, np.ndarray], progress: Progress
) -> dict[Tensor, np.ndarray]:
    """Run a graph of static shapes on this machine."""
    if not graph.outputs:
        return {}
    # The number of cores decides how sums are split, and so how they round.
    plan = compiler.compile_graph(graph, host().set(cores=1), progress=progress)
    layout = plan.layout()
    results = [aligned_bytes(layout.nbytes[buffer]) for buffer in plan.outputs]
    for result in results:
        result.fill(0)  # gaps between elements would otherwise carry old memory into the file
    executor_for(plan, {}).run(layout, [*(data[tensor] for tensor in graph.inputs), *results])
    return dict(zip(graph.outputs, results))
