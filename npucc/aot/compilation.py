"""`npucc.compile`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from npucc.aot import exporting, misuse, provenance
from npucc.aot.boundary import Boundary, plan_results
from npucc.aot.branches import Branches
from npucc.aot.written_strides import keep_written_strides
from npucc.capture import capture, nodes
from npucc.compiler.driver import compile_to_plan
from npucc.compiler.options import chosen_target
from npucc.compiler.progress import Progress, silently
from npucc.program import Program
from npucc.runtime.artifact import Artifact
from npucc.tensors.weights import bytes_of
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
    chosen = chosen_target(target, cpu)
    with tracing_lock:
        if isinstance(model, ExportedProgram):
            branches, example = None, model.example_inputs
        else:
            example = args, dict(kwargs or {})
            export = functools.partial(exporting.export, model, args, kwargs or {}, dynamic_shapes)
            branches = Branches(export)
            model = branches.exported
        exported = exporting.functional(model)
        keep_written_strides(model, exported, example)
        _return_assertions(exported.graph)
        captured = capture(exported.graph, chosen, plan_results(exported))
        boundary = Boundary(model, exported, captured)
        conditions = boundary.conditions(branches)
    weight = functools.partial(exporting.weight, exported)
    position = {spec.arg.name: at for at, spec in enumerate(boundary.tensors)}
    weights = {position[spec.arg.name]: weight(spec) for spec in boundary.weights}
    plan, constants = compile_to_plan(captured, chosen, weights, progress)
    plan = provenance.with_value_keys(plan, exported.graph)
    plan, signature = boundary.attach(plan, conditions)
    buffers = [plan.buffers[at] for at in plan.inputs[len(plan.inputs) - len(boundary.state) :]]
    state = tuple(map(bytes_of, map(weight, boundary.state), buffers))
    artifact = Artifact(plan, signature, constants, state)
    return Program(artifact, result_spec=exported.call_spec.out_spec)


def _return_assertions(graph: torch.fx.Graph) -> None:
    """Make each assertion about data an extra result, since only those are computed."""
    assertions = graph.find_nodes(op="call_function", target=ASSERT_WITH_MESSAGE)
    for node in assertions:
        node.target = torch.ops.aten._functional_assert_async.msg
        node.args, node.meta["val"] = (*node.args, None), nodes.value(nodes.parent(node))
    results: Any = graph.output_node().args[0]
    graph.output_node().args = ((*results, *assertions),)
